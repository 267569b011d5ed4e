"""The models of one engine, and the changes between them: reload, unload, reset and sleep."""

import logging
import time
from collections.abc import Callable
from typing import Any

from ...config.engine import EngineConfig, Entry, naming
from ...contracts.backend import Backend, Sliced
from ...errors import ConfigError
from ...text.retrieval import AnyPrepared
from ..caching.disk.writer import Writer
from ..reporter import Reporter
from .budget import Budget
from .fetched import FetchedConfig, FetchedModel
from .loads import Loads
from .served_model import ServedModel
from .status import ModelInForce, ModelStatus, State, Status
from .turns import Turns

logger = logging.getLogger("threaded_engine")

NO_GAUGES: dict[str, Any] = {
    **dict.fromkeys(["running", "waiting", "kv_bytes", "prefix_cache_bytes", "weight_bytes"], 0),
    "batching": None,
}


class Core:
    """Lifecycle changes are generators, run one at a time between steps.

    Requests that were accepted before a `publish` may still be in the mailbox. They have all
    arrived after the next `yield`, so a model is let go only then.
    """

    def __init__(
        self, backend: Backend, reporter: Reporter, loads: Loads, publish: Callable[[Status], None]
    ) -> None:
        self._backend, self._loads, self._publish_status = backend, loads, publish
        self._reporter = reporter  # the default model's, whose counters outlive every config
        self._config: EngineConfig | None = None
        self._budget, self._turns, self._writer = Budget(), Turns(), Writer()
        self._current: dict[Entry, ServedModel] = {}
        self._arriving: list[ServedModel] = []  # with the reload that is under way
        self._retiring: list[ServedModel] = []
        self._closed: dict[ServedModel, State] = {}  # current ones that take no requests
        self._published: list[tuple[State, str | None]] = []
        self._needs_tidying = False

    @property
    def _models(self) -> list[ServedModel]:
        return [*self._retiring, *self._current.values(), *self._arriving]

    @property
    def busy(self) -> bool:
        return any(model.busy for model in self._models)

    def add(self, model: ServedModel, prepared: AnyPrepared) -> None:
        model.add(prepared)

    def abort(self, request_id: str) -> None:
        for model in self._models:
            model.end(request_id, "abort")

    def step(self) -> None:
        if self.busy:
            self._needs_tidying = True
            self._turns.step(self._models, self._budget)
        self._publish_if_changed()

    def rest(self) -> float | None:
        """Between lifecycle changes: free what is no longer needed. Returns the seconds until a
        model should fall asleep, if one ever should."""
        self._free_drained()
        waits = []
        for model in self._current.values():
            if model.batcher and not model.busy and (seconds := model.settings.idle_unload_seconds):
                if (remaining := model.last_used + seconds - time.monotonic()) > 0:
                    waits.append(remaining)
                else:
                    model.free()
        if self._needs_tidying and not self.busy:
            self._needs_tidying = False
            self._budget.trim(self._models)
            self._backend.release_memory()
        self._publish_if_changed()
        return min(waits, default=None)

    # Reload

    def reload(self, fetched: FetchedConfig) -> Sliced[None]:
        """Everything that can fail is staged first, and then all of it is put in force at once."""
        began, budget = time.perf_counter(), Budget.of(fetched.config, self._backend.machine())
        self._free_drained()
        self._needs_tidying = True
        kept = {
            entry: old
            for entry, new in fetched.models.items()
            if (old := self._current.get(entry))
            and old not in self._closed
            and new.has_weights_of(old.fetched)
        }
        leaving = [model for model in self._models if model not in kept.values()]
        closed_before, displaced, models = dict(self._closed), list[ServedModel](), dict(kept)
        try:
            # The default loads last, so that it is the one to stay awake if not all can.
            for entry in reversed([entry for entry in fetched.models if entry not in kept]):
                with naming(entry):
                    models[entry] = new = self._new_model(entry, fetched.models[entry])
                    if new.must_load:
                        yield from self._make_way(new, leaving, displaced, budget)
                        yield from new.load(new.fetched.adapters)
            for entry, model in reversed(kept.items()):
                with naming(entry):
                    yield from self._stage(model, fetched.models[entry], budget)
        except ConfigError:
            yield from self._roll_back(displaced, closed_before)
            raise
        else:
            for model in kept.values():
                model.commit()
            self._retiring, self._arriving, self._closed = leaving, [], {}
            self._current = {entry: models[entry] for entry in fetched.models}
            self._config, self._budget = fetched.config, budget
            self._publish()
            if leaving:
                yield
            self._free_drained()
            budget.trim(self._models)
            self._publish_if_changed()
        finally:
            self._reporter.span("engine", "reload", began, model=fetched.config.model)

    def _new_model(self, entry: Entry, fetched: FetchedModel) -> ServedModel:
        old = self._current.get(entry)
        reporter = old.reporter if old else self._reporter.another() if entry else self._reporter
        model = ServedModel(self._backend, self._loads, self._writer, entry, fetched, reporter)
        if not any(other.resident for other in self._models):
            self._backend.set_threads(model.settings.num_threads)
        self._arriving.append(model)
        return model

    def _make_way(
        self, new: ServedModel, leaving: list[ServedModel], displaced: list[ServedModel], budget: Budget
    ) -> Sliced[None]:
        """The models that are leaving serve while it loads, if they fit. If not, they go to `displaced`."""
        size = new.wanted_bytes
        staying = [model for model in self._models if model not in leaving]
        yield from self._turns.wait_for(lambda: budget.make_room(size, staying))
        if budget.make_room(size, self._models, keep=leaving):
            return
        logger.warning(
            "both models do not fit in memory: new requests are refused until the new one is loaded"
        )
        self._closed.update(dict.fromkeys(leaving, "loading"))
        self._publish()
        yield
        while any(model.busy for model in leaving):
            yield
        displaced += [model for model in leaving if model.batcher and model not in self._retiring]
        for model in leaving:
            model.free()
        yield from self._await_room(new, size, budget)

    def _stage(self, model: ServedModel, fetched: FetchedModel, budget: Budget) -> Sliced[None]:
        while model.waking:
            yield
        if not model.stage_asleep(fetched):
            if model.lacks_weights_for(fetched):
                yield from self._await_room(model, fetched.estimate.weight_bytes, budget)
            yield from model.stage_loaded(fetched, fetched.adapters)

    def _await_room(self, model: ServedModel, size: int, budget: Budget) -> Sliced[None]:
        others = [other for other in self._models if other is not model]
        return self._turns.wait_for(lambda: not model.waking and budget.make_room(size, others))

    def _roll_back(self, displaced: list[ServedModel], closed: dict[ServedModel, State]) -> Sliced[None]:
        for model in self._current.values():
            model.discard()
        while self._arriving:
            self._arriving.pop().free()
        for model in displaced:
            try:
                yield from self._await_room(model, model.wanted_bytes, self._budget)
                yield from model.load({})
            except ConfigError as error:
                model.load_error, closed[model] = str(error), "failed"
        self._closed = closed
        self._publish()

    # Other changes

    def unload(self) -> Sliced[None]:
        self._retiring, self._current, self._config, self._closed = self._models, {}, None, {}
        self._publish()
        yield
        self.close()

    def reset(self) -> None:
        for model in self._models:
            model.end_all("abort")
            model.clear_caches()
        for reporter in {self._reporter, *(model.reporter for model in self._models)}:
            reporter.metrics.reset()
        self._needs_tidying = True

    def close(self) -> None:
        for model in self._models:
            model.end_all("abort")
            model.free()
        self._retiring, self._current, self._arriving, self._closed = [], {}, [], {}
        self._writer.finish()

    def _free_drained(self) -> None:
        for model in [model for model in self._retiring if not model.busy]:
            model.free()
            self._retiring.remove(model)

    # For other threads

    def _states(self) -> list[tuple[State, str | None]]:
        return [
            (self._closed.get(model) or ("ready" if model.batcher else "sleeping"), model.load_error)
            for model in self._current.values()
        ]

    def _publish_if_changed(self) -> None:
        if self._states() != self._published:
            self._publish()

    def _publish(self) -> None:
        self._published, statuses = self._states(), {}
        for model, (state, failure) in zip(self._current.values(), self._published, strict=True):
            model.reporter.verbose = model.settings.verbose
            in_force = ModelInForce(model.fetched, model.settings, model.version.measured is not None, model)
            statuses[model.entry] = ModelStatus(state, in_force, failure)
        if statuses:
            self._backend.set_threads(self._current[None].settings.num_threads)
        self._publish_status(Status(self._config, statuses) if statuses else Status())

    def gauges(self, entry: Entry) -> dict[str, Any]:
        """The one method that other threads may call: it only reads. Retiring versions count too."""
        totals = dict(NO_GAUGES)
        for model in [*self._retiring, self._current.get(entry)]:
            if model and model.entry == entry:
                totals |= {name: totals[name] + value for name, value in model.gauges().items()}
                if batcher := model.batcher:
                    totals["batching"] = batcher.runner.traits.batching
        return totals
