"""One version of a model through its life: asleep, waking, or batching."""

import contextlib
import dataclasses
import logging
import time
import traceback
from dataclasses import dataclass

from ...config.engine import EngineConfig
from ...config.settings import Footprint, Settings, infer_settings
from ...contracts.backend import Backend, Checkpoint, Runner, Sliced, Traits
from ...contracts.output import FinishReason
from ...errors import ConfigError, describe
from ...text.frontend import Frontend
from ..batcher import Batcher
from ..reporter import Reporter
from ..scheduling.sequence import OpenRequest
from ..speculation.drafters import Drafter, ModelDrafter, NgramDrafter

logger = logging.getLogger("threaded_engine")


@dataclass(frozen=True)
class FetchedConfig:
    """A config with all that could be fetched and checked off the owner thread."""

    config: EngineConfig
    frontend: Frontend
    draft: Checkpoint | None
    estimate: Footprint  # of the model and its draft

    @property
    def checkpoint(self) -> Checkpoint:
        return self.frontend.checkpoint

    def has_weights_of(self, other: "FetchedConfig") -> bool:
        return self.checkpoint is other.checkpoint and self.config.quantization == other.config.quantization


class ServedModel:
    def __init__(self, backend: Backend, fetched: FetchedConfig, reporter: Reporter) -> None:
        self._backend, self._reporter = backend, reporter
        self.fetched = fetched
        self.settings, sure = self._foresee(fetched, None)
        self.must_load = not (sure and self.settings.lazy_load)  # before it can be put in force
        self.measured: list[Traits] | None = None  # of the model and its draft, when last loaded
        self.batcher: Batcher | None = None
        self.sleepers: dict[str, OpenRequest] = {}  # requests that wait for the weights
        self.load_error: str | None = None  # why it last failed to wake
        self.last_used = time.monotonic()
        self._draft_runner: Runner | None = None
        self._drafter: Drafter | None = None
        self._loading = False  # for a request or for a reload
        self._waking: Sliced[None] | None = None  # a load for a request

    @property
    def busy(self) -> bool:
        return bool(self._waking or self.sleepers or (self.batcher and self.batcher.requests))

    @property
    def resident_bytes(self) -> int:
        if not self.batcher:
            return self.fetched.estimate.weight_bytes if self._loading or self.sleepers else 0
        footprint = _footprint(_traits(self.batcher.runner, self._draft_runner))
        running = sum(footprint.kv_bytes(sequence.length) for sequence in self.batcher.scheduler.running)
        return footprint.weight_bytes + running + self.batcher.caches.prefixes.bytes

    def add(self, request: OpenRequest) -> None:
        if self.batcher:
            self.batcher.add(request)
        else:
            self.sleepers[request.prepared.request_id] = request

    def end(self, request_id: str, reason: FinishReason, error: str | None = None) -> None:
        if request := self.sleepers.pop(request_id, None):
            self._reporter.outputs(request.end(reason, error))
        elif self.batcher:
            self.batcher.end(request_id, reason, error)

    def end_all(self, reason: FinishReason, error: str | None = None) -> None:
        for request_id in [*self.sleepers, *(self.batcher.requests if self.batcher else ())]:
            self.end(request_id, reason, error)

    def advance(self) -> None:
        """One step, or one slice of waking."""
        if self.batcher:
            self.batcher.step()
        elif self._waking or not self._loading:
            self._waking = self._waking or self.load()
            try:
                next(self._waking)
            except StopIteration:
                self._waking = None
            except ConfigError as error:  # it sleeps on, and the next request tries again
                logger.error("%s", error)
                self._waking, self.load_error = None, str(error)
                self.end_all("error", self.load_error)
        self.last_used = time.monotonic()

    def load(self, fetched: FetchedConfig | None = None) -> Sliced[None]:
        """Under its own config, or a new one. Raises ConfigError with nothing loaded or changed."""
        fetched, self._loading = fetched or self.fetched, True
        with contextlib.ExitStack() as on_failure:
            try:
                runner = yield from self._load_runner(fetched, fetched.checkpoint)
                on_failure.callback(runner.close)
                on_failure.callback(self._drop_draft)
                if fetched.draft:
                    self._draft_runner = yield from self._load_runner(fetched, fetched.draft, draft=True)
            finally:
                self._loading = False
            measured = _traits(runner, self._draft_runner)
            settings = self._infer(fetched, measured)
            on_failure.pop_all()
        self.batcher, self.load_error = Batcher(runner, settings, self._reporter), None
        self._apply(fetched, settings, measured)
        for request in self.sleepers.values():
            self.batcher.add(request)
        self.sleepers = {}
        self.last_used = time.monotonic()

    def reconfigure(self, fetched: FetchedConfig) -> Sliced[None]:
        """New settings on the same weights, all at once or not at all."""
        while self._waking:
            yield
        if self.batcher:
            return (yield from self._reconfigure_awake(fetched, self.batcher.runner))
        measured = self.measured if fetched.draft is self.fetched.draft else None
        settings, sure = self._foresee(fetched, measured)
        if sure and (settings.lazy_load or settings.idle_unload_seconds):
            return self._apply(fetched, settings, measured)
        return (yield from self.load(fetched))

    def _reconfigure_awake(self, fetched: FetchedConfig, runner: Runner) -> Sliced[None]:
        draft_runner = self._draft_runner if fetched.draft is self.fetched.draft else None
        with contextlib.ExitStack() as on_failure:
            if fetched.draft and not draft_runner:
                draft_runner = yield from self._load_runner(fetched, fetched.draft, draft=True)
                on_failure.callback(draft_runner.close)
            measured = _traits(runner, draft_runner)
            settings = self._infer(fetched, measured)
            on_failure.pop_all()
        old_runner, self._draft_runner = self._draft_runner, draft_runner
        if old_runner is not draft_runner or settings.speculative_mode != self.settings.speculative_mode:
            self._drafter = None
        self._apply(fetched, settings, measured)
        if old_runner and old_runner is not draft_runner:
            old_runner.close()

    def _apply(self, fetched: FetchedConfig, settings: Settings, measured: list[Traits] | None) -> None:
        self.fetched, self.settings, self.measured = fetched, settings, measured
        if not self.batcher:
            return
        if settings.speculative_mode == "ngram":
            self._drafter = self._drafter or NgramDrafter()
        elif settings.speculative_mode == "small_draft" and self._draft_runner and fetched.draft:
            vocab_size = min(fetched.draft.vocab_size, fetched.checkpoint.vocab_size)
            self._drafter = self._drafter or ModelDrafter(self._draft_runner, vocab_size)
        self.batcher.configure(settings, self._drafter)

    def _foresee(self, fetched: FetchedConfig, measured: list[Traits] | None) -> tuple[Settings, bool]:
        """The settings without a load, and whether they hold. An estimate of the memory can be far too
        high, so only the loaded model may refuse the limits that a config asks for."""
        try:
            return self._infer(fetched, measured), True
        except ConfigError:
            if measured:
                raise
        unlimited = dataclasses.replace(fetched.config, max_total_sequence_length=None, max_num_sequence=None)
        return self._infer(dataclasses.replace(fetched, config=unlimited), None), False

    def _infer(self, fetched: FetchedConfig, measured: list[Traits] | None) -> Settings:
        footprint = _footprint(measured) if measured else fetched.estimate
        config, checkpoint = fetched.config, fetched.checkpoint
        settings = infer_settings(config, self._backend.machine(), footprint, checkpoint.context_length)
        if config.speculative_mode is None and measured and measured[0].batching == "fused":
            # There it is measured to cost nothing, and cannot change even a near tie.
            return dataclasses.replace(settings, speculative_mode="ngram")
        return settings

    def _load_runner(
        self, fetched: FetchedConfig, checkpoint: Checkpoint, *, draft: bool = False
    ) -> Sliced[Runner]:
        # A draft keeps its stored width: it may well be quantised already, in another way.
        quantization = None if draft else fetched.config.quantization
        try:
            return (yield from self._backend.load(checkpoint, quantization, draft=draft))
        except Exception as error:
            logger.debug("loading %s failed", checkpoint.name, exc_info=True)
            traceback.clear_frames(error.__traceback__)  # they hold the weights
            problem = describe(error)
        raise ConfigError(f"cannot load {checkpoint.name}: {problem}")

    def clear_caches(self) -> None:
        if self.batcher:
            self.batcher.caches.clear()
            self.batcher.runner.forget_images()

    def free(self) -> None:
        """Drop the weights. Open requests must have ended."""
        if self._waking:
            self._waking.close()
        batcher, self.batcher, self._waking = self.batcher, None, None
        if batcher:
            batcher.runner.close()
        self._drop_draft()

    def _drop_draft(self) -> None:
        if self._draft_runner:
            self._draft_runner.close()
        self._draft_runner = self._drafter = None


def _traits(*runners: Runner | None) -> list[Traits]:
    return [runner.traits for runner in runners if runner]


def _footprint(measured: list[Traits]) -> Footprint:
    return sum((traits.footprint for traits in measured), Footprint(0, 0))
