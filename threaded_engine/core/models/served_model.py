"""One version of a model through its life: asleep, waking, or batching."""

import dataclasses
import logging
import time
import traceback
from dataclasses import dataclass

from ...config.engine import EngineConfig
from ...config.settings import Footprint, Settings, infer_settings
from ...contracts.backend import Backend, Checkpoint, Runner, Sliced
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
        self.settings = self._infer(fetched, None, None)
        self.batcher: Batcher | None = None
        self.sleepers: dict[str, OpenRequest] = {}  # requests that wait for the weights
        self.failure: str | None = None
        self.last_used = time.monotonic()
        self._draft_runner: Runner | None = None
        self._drafter: Drafter | None = None
        self._waking: Sliced[None] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waking or (self.batcher and self.batcher.requests))

    @property
    def resident_bytes(self) -> int:
        if not self.batcher:
            return self.fetched.estimate.weight_bytes if self._waking else 0
        footprint = _footprint(self.batcher.runner, self._draft_runner)
        tokens = sum(sequence.length for sequence in self.batcher.scheduler.running)
        return (
            footprint.weight_bytes + tokens * footprint.bytes_per_token + self.batcher.caches.prefixes.bytes
        )

    def add(self, request: OpenRequest) -> None:
        if self.batcher:
            self.batcher.add(request)
        elif self.failure:
            self._reporter.outputs(request.end("error", self.failure))
        else:
            self.sleepers[request.prepared.request_id] = request
            self._waking = self._waking or self.load()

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
        if self._waking:
            try:
                next(self._waking)
            except StopIteration:
                self._waking = None
            except ConfigError as error:
                self._waking, self.failure = None, str(error)
                logger.error("%s", error)
        elif self.batcher:
            self.batcher.step()
        self.last_used = time.monotonic()

    def load(self) -> Sliced[None]:
        """Raises ConfigError with nothing left loaded."""
        runner = yield from self._load_runner(self.fetched, self.fetched.checkpoint)
        try:
            if self.fetched.draft:
                self._draft_runner = yield from self._load_runner(
                    self.fetched, self.fetched.draft, draft=True
                )
            settings = self._infer(self.fetched, runner, self._draft_runner)
        except BaseException:
            runner.close()
            self._drop_draft()
            raise
        self.batcher = Batcher(runner, settings, self._reporter)
        self._apply(self.fetched, settings)
        for request in self.sleepers.values():
            self.batcher.add(request)
        self.sleepers = {}
        self.last_used = time.monotonic()

    def reconfigure(self, fetched: FetchedConfig) -> Sliced[None]:
        """New settings on the same weights, all at once or not at all."""
        while self._waking:
            yield
        draft_runner = self._draft_runner if fetched.draft is self.fetched.draft else None
        if self.batcher and fetched.draft and not draft_runner:
            draft_runner = yield from self._load_runner(fetched, fetched.draft, draft=True)
        try:
            settings = self._infer(fetched, self.batcher.runner if self.batcher else None, draft_runner)
        except ConfigError:
            if draft_runner and draft_runner is not self._draft_runner:
                draft_runner.close()
            raise
        old_runner, self._draft_runner = self._draft_runner, draft_runner
        if old_runner is not draft_runner or settings.speculative_mode != self.settings.speculative_mode:
            self._drafter = None
        self._apply(fetched, settings)
        if old_runner and old_runner is not draft_runner:
            old_runner.close()
        if not (self.batcher or settings.lazy_load or settings.idle_unload_seconds):
            self._waking = self.load()
        while self._waking:
            yield

    def _apply(self, fetched: FetchedConfig, settings: Settings) -> None:
        self.fetched, self.settings = fetched, settings
        if not self.batcher:
            return
        if settings.speculative_mode == "ngram":
            self._drafter = self._drafter or NgramDrafter()
        elif settings.speculative_mode == "small_draft" and self._draft_runner and fetched.draft:
            vocab_size = min(fetched.draft.vocab_size, fetched.checkpoint.vocab_size)
            self._drafter = self._drafter or ModelDrafter(self._draft_runner, vocab_size)
        self.batcher.configure(settings, self._drafter)

    def _infer(self, fetched: FetchedConfig, runner: Runner | None, draft_runner: Runner | None) -> Settings:
        footprint = _footprint(runner, draft_runner) if runner else fetched.estimate
        config, checkpoint = fetched.config, fetched.checkpoint
        settings = infer_settings(config, self._backend.machine(), footprint, checkpoint.context_length)
        if config.speculative_mode is None and runner and runner.traits.batching == "fused":
            # There it is measured to cost nothing, and cannot change even a near tie.
            return dataclasses.replace(settings, speculative_mode="ngram")
        if all(each.traits.trimmable for each in (runner, draft_runner) if each):
            return settings
        if config.speculative_mode not in (None, "disable"):
            logger.warning(
                "%s runs without speculation: its caches, or its draft's, cannot roll back", config.model
            )
        return dataclasses.replace(settings, speculative_mode="disable")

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
            self.batcher.caches.shrink(-1)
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


def _footprint(runner: Runner, draft_runner: Runner | None) -> Footprint:
    return (
        runner.traits.footprint + draft_runner.traits.footprint if draft_runner else runner.traits.footprint
    )
