"""The models of one engine, and the changes between them: reload, unload, reset and sleep."""

import copy
import dataclasses
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ...config.engine import MAX_WAITING_BYTES, EngineConfig
from ...config.settings import Settings, memory_budget
from ...contracts.backend import Backend, Sliced
from ...errors import ConfigError
from ...text.frontend import Prepared
from ..reporter import Reporter
from ..scheduling.sequence import OpenRequest
from .served_model import FetchedConfig, ServedModel

logger = logging.getLogger("threaded_engine")

State: TypeAlias = Literal["unloaded", "loading", "ready", "sleeping", "failed"]


@dataclass(frozen=True)
class ConfigInForce:
    """A config in force. Other threads prepare requests against it."""

    fetched: FetchedConfig
    settings: Settings
    measured: bool  # whether the settings come from the loaded model, and not from an estimate
    model: ServedModel  # only for the owner thread to use

    def complete_config(self) -> EngineConfig:
        """It must load again, and give the same engine: what only the weights can tell is not guessed."""
        config, inferred = copy.deepcopy(self.fetched.config), dataclasses.asdict(self.settings)
        del inferred["kv_bytes"]
        if not self.measured:
            del inferred["max_total_sequence_length"], inferred["speculative_mode"]
        waiting_bytes = config.max_waiting_bytes or MAX_WAITING_BYTES
        return dataclasses.replace(config, max_waiting_bytes=waiting_bytes, **inferred)


@dataclass(frozen=True)
class Status:
    state: State = "unloaded"
    in_force: ConfigInForce | None = None
    failure: str | None = None


class Core:
    """Lifecycle changes are generators, run one at a time between steps.

    Requests that were accepted before a `publish` may still be in the mailbox. They have all
    arrived after the next `yield`, so a model is let go only then.
    """

    def __init__(self, backend: Backend, reporter: Reporter, publish: Callable[[Status], None]) -> None:
        self._backend, self._reporter, self._publish_status = backend, reporter, publish
        self._current: ServedModel | None = None
        self._retiring: list[ServedModel] = []
        self._status = Status()
        self._needs_tidying = False

    @property
    def _models(self) -> list[ServedModel]:
        current = self._current
        return [*self._retiring, current] if current else list(self._retiring)

    @property
    def busy(self) -> bool:
        return any(model.busy for model in self._models)

    def add(self, model: ServedModel, prepared: Prepared) -> None:
        model.add(OpenRequest(prepared))

    def abort(self, request_id: str) -> None:
        for model in self._models:
            model.end(request_id, "abort")

    def step(self) -> None:
        for model in self._models:
            if model.busy:
                self._needs_tidying = True
                model.advance()
        current = self._current
        asleep = self._status.state == "sleeping"
        if current and asleep and (current.batcher or current.load_error != self._status.failure):
            self._publish()

    def rest(self) -> float | None:
        """Between lifecycle changes: free what is no longer needed. Returns the seconds until the
        model should fall asleep, if it ever should."""
        self._free_drained()
        if self.busy:
            return None
        if self._needs_tidying:
            self._needs_tidying = False
            self._backend.release_memory()
        current = self._current
        if not (current and current.batcher and current.settings.idle_unload_seconds):
            return None
        remaining = current.last_used + current.settings.idle_unload_seconds - time.monotonic()
        if remaining > 0:
            return remaining
        self._free(current)
        self._publish()
        return None

    def reload(self, fetched: FetchedConfig) -> Sliced[None]:
        began, old = time.perf_counter(), self._current
        self._free_drained()
        self._needs_tidying = True
        try:
            if old and self._status.state != "failed" and fetched.has_weights_of(old.fetched):
                yield from old.reconfigure(fetched)
                self._publish()
            else:
                yield from self._replace(old, fetched)
        finally:
            self._reporter.span("engine", "reload", began, model=fetched.config.model)

    def _replace(self, old: ServedModel | None, fetched: FetchedConfig) -> Sliced[None]:
        new = ServedModel(self._backend, fetched, self._reporter)
        resident = sum(model.resident_bytes for model in self._models)
        if not resident:
            self._backend.set_threads(new.settings.num_threads)
        room = memory_budget(fetched.config, self._backend.machine()) - resident
        try:
            if new.must_load:
                fits = fetched.estimate.weight_bytes <= room
                yield from new.load() if fits else self._load_in_place_of(old, new)
        except ConfigError:
            self._backend.release_memory()
            if old and not resident:
                self._backend.set_threads(old.settings.num_threads)
            raise
        self._retiring, self._current = self._models, new
        self._publish()
        yield
        self._free_drained()

    def _load_in_place_of(self, old: ServedModel | None, new: ServedModel) -> Sliced[None]:
        logger.warning(
            "both models do not fit in memory: new requests are refused until the new one is loaded"
        )
        before = self._status.state
        self._publish("loading")
        yield
        while self.busy:
            yield
        was_loaded = bool(old and old.batcher)
        for model in self._models:
            self._free(model)
        try:
            yield from new.load()
        except ConfigError:
            self._backend.release_memory()
            lost = before == "failed"
            if old and was_loaded:
                try:
                    yield from old.load()
                except ConfigError as error:
                    old.load_error, lost = str(error), True
            self._publish("failed" if lost else None)
            raise

    def unload(self) -> Sliced[None]:
        self._retiring, self._current = self._models, None
        self._publish()
        yield
        self.close()

    def reset(self) -> None:
        for model in self._models:
            model.end_all("abort")
            model.clear_caches()
        self._reporter.metrics.reset()
        self._needs_tidying = True

    def close(self) -> None:
        for model in self._models:
            model.end_all("abort")
            self._free(model)
        self._retiring, self._current = [], None

    def _free_drained(self) -> None:
        for model in [model for model in self._retiring if not model.busy]:
            self._free(model)
            self._retiring.remove(model)

    def _free(self, model: ServedModel) -> None:
        model.free()
        self._backend.release_memory()

    def _publish(self, state: State | None = None) -> None:
        model = self._current
        if model is None:
            self._status = Status(state or "unloaded")
        else:
            self._backend.set_threads(model.settings.num_threads)
            self._reporter.verbose = model.settings.verbose
            in_force = ConfigInForce(model.fetched, model.settings, model.measured is not None, model)
            state = state or ("ready" if model.batcher else "sleeping")
            self._status = Status(state, in_force, model.load_error)
        self._publish_status(self._status)

    def gauges(self) -> dict[str, Any]:
        """The one method that other threads may call: it only reads."""
        models = self._models
        batchers = [batcher for model in models if (batcher := model.batcher)]
        return {
            "running": sum(len(batcher.scheduler.running) for batcher in batchers),
            "waiting": sum(batcher.scheduler.waiting for batcher in batchers)
            + sum(len(m.sleepers) for m in models),
            "prefix_cache_bytes": sum(batcher.caches.prefixes.bytes for batcher in batchers),
            "weight_bytes": sum(batcher.runner.traits.footprint.weight_bytes for batcher in batchers),
            "batching": batchers[-1].runner.traits.batching if batchers else None,
        }
