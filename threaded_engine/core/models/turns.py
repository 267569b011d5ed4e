"""Which model takes the next step: busy ones get equal time, once there is room for them."""

import time
import weakref
from collections.abc import Callable

from ...contracts.backend import Sliced
from .budget import Budget
from .served_model import ServedModel

# Once a model has waited this long for room, the others start no more requests until it has it.
PATIENCE_SECONDS = 5.0


class Turns:
    """The model that has had the least time goes next. One that was not busy has saved none up."""

    def __init__(self) -> None:
        self._spent: weakref.WeakKeyDictionary[ServedModel, float] = weakref.WeakKeyDictionary()
        self._clock = 0.0  # what the last model to step had spent before
        self._waiting_since: dict[ServedModel | None, float] = {}  # for room; None is a reload

    def step(self, models: list[ServedModel], budget: Budget) -> None:
        busy = sorted((model for model in models if model.busy), key=lambda each: self._spent.get(each, 0))
        self._waiting_since = {who: at for who, at in self._waiting_since.items() if not who or who in busy}
        if not self._is_overtaking(None):
            for model in busy:
                model.admit()
        for model in busy:
            if self._is_ready(model, [other for other in models if other is not model], budget):
                self._clock, began = max(self._clock, self._spent.get(model, 0)), time.perf_counter()
                model.advance()
                self._spent[model] = self._clock + time.perf_counter() - began
                return

    def wait_for(self, room: Callable[[], bool]) -> Sliced[None]:
        """For a reload, which waits in the same line as requests."""
        try:
            while not room():
                self._waiting_since.setdefault(None, time.monotonic())
                yield
        finally:
            self._waiting_since.pop(None, None)

    def _is_overtaking(self, model: ServedModel | None) -> bool:
        """Whether another than this has waited longest, and too long."""
        for who, since in self._waiting_since.items():
            return not (model and who is model) and time.monotonic() - since >= PATIENCE_SECONDS
        return False

    def _is_ready(self, model: ServedModel, others: list[ServedModel], budget: Budget) -> bool:
        if model.waking:
            return True
        if not (model.working if model.batcher else model.can_wake):
            self._waiting_since.pop(model, None)
            return False
        if model.batcher:
            ready = self._share_memory(model, [other for other in others if other.resident], budget)
        else:
            ready = not self._is_overtaking(model) and budget.make_room(model.wanted_bytes, others)
        if ready:
            self._waiting_since.pop(model, None)
        else:
            self._waiting_since.setdefault(model, time.monotonic())
        return ready

    @staticmethod
    def _share_memory(model: ServedModel, others: list[ServedModel], budget: Budget) -> bool:
        """Without room, it starts no first sequence while another model runs. What has started goes on."""
        if others and not budget.make_room(model.wanted_bytes, others):
            if not model.running and any(other.running for other in others):
                return False
            budget.make_room(model.held_bytes, others)
        model.cede(sum(other.resident_bytes for other in others if other.resident))
        return True
