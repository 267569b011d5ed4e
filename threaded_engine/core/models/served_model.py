"""One set of weights through its life: asleep, waking, or batching."""

import itertools
import logging
import time
from collections.abc import Mapping
from typing import Any, cast

from ...config.engine import Entry
from ...config.settings import Settings
from ...contracts.backend import Adapter, Backend, Runner, Sliced
from ...contracts.output import FinishReason
from ...errors import ConfigError
from ...text.retrieval import AnyPrepared
from ..abridging.scorer import Scorer
from ..caching.disk.writer import Writer
from ..reporter import Reporter
from ..speculation.drafters import Drafter, ModelDrafter, NgramDrafter
from ..speculation.head_drafter import HeadDrafter
from .batching import Accepted, Batching, accept, new_batcher
from .fetched import FetchedModel
from .loads import Loads
from .runners import Loader, Runners, Version, attach

logger = logging.getLogger("threaded_engine")


class ServedModel:
    """A new config is staged, which may fail and changes nothing, and then committed, which cannot fail."""

    def __init__(
        self,
        backend: Backend,
        loads: Loads,
        writer: Writer,
        entry: Entry,
        fetched: FetchedModel,
        reporter: Reporter,
    ) -> None:
        self._writer = writer
        self._backend, self._loader = backend, Loader(backend, loads, entry)
        self.entry, self.reporter = entry, reporter
        self.version, sure = self._loader.foresee(fetched, None)
        self.must_load = not (sure and self.settings.lazy_load)  # before it can be put in force
        self.batcher: Batching | None = None
        self.sleepers: dict[str, Accepted] = {}  # requests that the batcher does not have yet
        self.load_error: str | None = None  # why it last failed to wake
        self.last_used = time.monotonic()
        self._runners = Runners()
        self._drafter: Drafter | None = None
        self._scorer: Scorer | None = None
        self._staged: tuple[Version, Runners] | None = None
        self._loading: FetchedModel | None = None  # for a request or for a reload
        self._waking: Sliced[None] | None = None  # a load for a request
        self._attaching: Sliced[None] | None = None  # an adapter, for the sleepers that chose it
        self._ceded_bytes = 0  # of its KV budget, to other models

    @property
    def fetched(self) -> FetchedModel:
        return self.version.fetched

    @property
    def settings(self) -> Settings:
        return self.version.settings

    # Requests

    @property
    def busy(self) -> bool:
        return bool(self.sleepers) or self.working

    @property
    def working(self) -> bool:
        """Whether it has begun work that `advance` goes on with."""
        return bool(self._waking or self._attaching or (self.batcher and self.batcher.requests))

    @property
    def waking(self) -> bool:
        return self._waking is not None

    @property
    def can_wake(self) -> bool:
        """Not while a reload decides what it is to wake as."""
        return not (self._loading or self._staged)

    def add(self, prepared: AnyPrepared) -> None:
        self.sleepers[prepared.request_id] = accept(prepared)

    def admit(self) -> None:
        if not self.batcher:
            return
        runner = cast(Runner, self.batcher.runner)  # an Encoder's requests have no adapter
        for request_id, request in list(self.sleepers.items()):
            adapter = request.prepared.adapter
            if not adapter or adapter in runner.adapters:
                self.batcher.add(self.sleepers.pop(request_id))
            elif not self._attaching:
                self._attaching = self._attach(runner, adapter)

    def _attach(self, runner: Runner, adapter: Adapter) -> Sliced[None]:
        """A model that woke for a request has no adapter yet, so one that does not fit fails no other."""
        try:
            yield from attach(runner, adapter, adapter.source)
        except ConfigError as error:
            for request_id, request in list(self.sleepers.items()):
                if request.prepared.adapter is adapter:
                    self.end(request_id, "error", str(error))
        self._attaching = None

    def end(self, request_id: str, reason: FinishReason, error: str | None = None) -> None:
        if request := self.sleepers.pop(request_id, None):
            self.reporter.outputs(request.end(reason, error))
        elif self.batcher:
            self.batcher.end(request_id, reason, error)

    def end_all(self, reason: FinishReason, error: str | None = None) -> None:
        for request_id in [*self.sleepers, *(self.batcher.requests if self.batcher else ())]:
            self.end(request_id, reason, error)

    def advance(self) -> None:
        """One step, or one slice of waking."""
        if self.batcher:
            if self._attaching:
                next(self._attaching, None)
            self.batcher.step()
        else:
            self._waking = self._waking or self.load({})
            try:
                next(self._waking)
            except StopIteration:
                self._waking = None
            except ConfigError as error:  # it sleeps on, and the next request tries again
                logger.error("%s", error)
                self._waking, self.load_error = None, str(error)
                self.end_all("error", self.load_error)
        self.last_used = time.monotonic()

    # Configs

    def load(self, adapters: Mapping[str, Adapter]) -> Sliced[None]:
        """Under its own config. Raises ConfigError with nothing loaded."""
        yield from self.stage_loaded(self.fetched, adapters)
        self.commit()
        self.admit()

    def stage_asleep(self, fetched: FetchedModel) -> bool:
        """Stages new settings if it is asleep, and they need no load."""
        if self.batcher:
            return False
        measured = self.version.measured if fetched.draft is self.fetched.draft else None
        version, sure = self._loader.foresee(fetched, measured)
        # One that was not allowed to sleep before either has given way to another model.
        if sure and (fetched.may_sleep or (measured and not self.fetched.may_sleep)):
            self._staged = version, Runners()
        return bool(self._staged)

    def lacks_weights_for(self, fetched: FetchedModel) -> bool:
        return not self.batcher or fetched.draft not in (None, self.fetched.draft)

    def stage_loaded(self, fetched: FetchedModel, adapters: Mapping[str, Adapter]) -> Sliced[None]:
        same_draft = fetched.draft is self.fetched.draft
        self._loading = fetched
        try:
            kept = self._runners if same_draft else Runners(self._runners.main)
            self._staged = yield from self._loader.load(fetched, kept, adapters)
        finally:
            self._loading = None

    def commit(self) -> None:
        assert self._staged
        (version, runners), before, self._staged = self._staged, self._runners, None
        mode = version.settings.speculative_mode
        if runners.draft is not before.draft or mode != self.settings.speculative_mode:
            self._drafter = None
        if runners.draft is not before.draft or not version.settings.specprefill_keep:
            self._scorer = None
        self.version, self._runners = version, runners
        if runners.main:
            if not self.batcher:
                self.batcher, self.load_error = new_batcher(runners.main, self.settings, self.reporter), None
                self.last_used = time.monotonic()
            self._drafter = self._drafter or self._new_drafter()
            self._scorer = self._scorer or self._new_scorer()
            self._configure()
        before.close(but=runners)

    def discard(self) -> None:
        if self._staged:
            (_, runners), self._staged = self._staged, None
            runners.close(but=self._runners)

    def _new_drafter(self) -> Drafter | None:
        mode, fetched = self.settings.speculative_mode, self.fetched
        if mode == "small_draft" and self._runners.draft and fetched.draft:
            vocab_size = min(fetched.draft.vocab_size, fetched.checkpoint.vocab_size)
            return ModelDrafter(self._runners.draft, vocab_size)
        if mode == "mtp" and self._runners.main:
            return HeadDrafter(cast(Runner, self._runners.main), fetched.checkpoint)
        return NgramDrafter() if mode == "ngram" else None

    def _new_scorer(self) -> Scorer | None:
        runner, draft = self._runners.draft, self.fetched.draft
        if not (self.settings.specprefill_keep and runner and draft):
            return None
        return Scorer(runner, draft.context_length, self.settings)

    def _configure(self) -> None:
        if self.batcher:
            self.batcher.configure(
                self.version.settings_without(self._ceded_bytes), self._drafter, self._scorer
            )
            self.batcher.save_on(self.fetched.shelf, self._writer)

    # Memory

    @property
    def resident(self) -> bool:
        return bool(self.batcher or self._loading or (self._staged and self._staged[1].main))

    @property
    def idle(self) -> bool:
        """Whether it could sleep now."""
        return not (self.working or self._loading)

    @property
    def running(self) -> bool:
        return bool(self.batcher and self.batcher.running)

    @property
    def held_bytes(self) -> int:
        """Its weights, whether loaded or not, and its running sequences."""
        version = self._staged[0] if self._staged else self.version
        footprint = self._loading.estimate if self._loading else version.footprint
        return footprint.weight_bytes + self._kv_bytes()

    @property
    def resident_bytes(self) -> int:
        return self.held_bytes + (self.batcher.cached_bytes if self.batcher else 0)

    @property
    def wanted_bytes(self) -> int:
        """What it would hold with the longest of its next requests started."""
        requests = self.batcher.requests if self.batcher else self.sleepers
        first = itertools.islice(requests.values(), self.settings.max_num_sequence)
        lengths = [length for request in first for length in request.unstarted_lengths()]
        footprint = self.version.footprint
        start = footprint.bytes_per_sequence + footprint.kv_bytes(max(lengths)) if lengths else 0
        # The scheduler leaves each sequence room for its next tokens.
        return (
            self.held_bytes
            + start
            + 2 * min(len(requests), self.settings.max_num_sequence) * footprint.kv_bytes(1)
        )

    def _kv_bytes(self) -> int:
        """From any thread."""
        return batcher.kv_bytes(self.version.footprint) if (batcher := self.batcher) else 0

    def cede(self, size: int) -> None:
        """Leave this much of the budget to other models."""
        if size != self._ceded_bytes:
            self._ceded_bytes = size
            self._configure()

    def shrink_caches(self, size: int) -> int:
        """By this many bytes, if it can. Returns by how many it did."""
        return self.batcher.shrink_caches(size) if self.batcher else 0

    def clear_caches(self) -> None:
        if self.fetched.shelf:
            self._writer.submit(self.fetched.shelf.clear)
        if self.batcher:
            self.batcher.clear_caches()
            self._configure()

    def free(self) -> None:
        """Drop the weights. The batcher's requests must have ended. What is staged stays so, asleep."""
        for slices in filter(None, (self._waking, self._attaching)):
            slices.close()
        runners, self._runners = self._runners, Runners()
        self.batcher = self._waking = self._attaching = self._drafter = self._scorer = None
        if self._staged:
            self._staged[1].close(but=runners)
            self._staged = self._staged[0], Runners()
        runners.close()
        self._backend.release_memory()

    def gauges(self) -> dict[str, Any]:
        """From any thread."""
        batcher = self.batcher
        return {
            "running": batcher.running if batcher else 0,
            "waiting": len(self.sleepers) + (batcher.waiting if batcher else 0),
            "kv_bytes": self._kv_bytes(),
            "prefix_cache_bytes": batcher.cached_bytes if batcher else 0,
            "weight_bytes": batcher.runner.traits.footprint.weight_bytes if batcher else 0,
        }
