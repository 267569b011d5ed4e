"""Gives sequences their caches, reusing what other sequences have computed."""

import math
import weakref

from ...config.settings import Settings
from ...contracts.backend import CacheId, Runner
from ..scheduling.sequence import Sequence
from .prefix_cache import PrefixCache, common_length

# A shared prefix shorter than this is not worth a wait or a snapshot.
_WORTHWHILE = 16


class CacheKeeper:
    def __init__(self, runner: Runner, settings: Settings) -> None:
        self._runner, self._trimmable = runner, runner.traits.trimmable
        self.prefixes = PrefixCache(self._trimmable, runner.release)
        self._newest: weakref.ref[Sequence] | None = None
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        entries = settings.prefix_cache_max_num_recycling_seqs
        self._max_bytes = settings.prefix_cache_max_bytes if settings.prefix_cache_mode == "radix" else 0
        self._max_entries = math.inf if entries < 0 else entries
        self._enabled = bool(self._max_bytes and entries)
        self._whole_images = settings.disable_chunked_mm_input or self._runner.traits.whole_images
        self.shrink(math.inf)

    def shrink(self, max_tokens: float) -> None:
        self.prefixes.shrink(max_bytes=self._max_bytes, max_tokens=max_tokens, max_entries=self._max_entries)

    def expect(self, sequence: Sequence, running: list[Sequence]) -> None:
        """Snapshots must be planned before the shared prefix is passed, which may be before this
        sequence's turn. Those that it may share with are running, or came just before it."""
        if self._enabled and not self._trimmable:
            previous = self._newest() if self._newest else None
            for other in [*running, previous] if previous else running:
                if (shared := self._shared_length(sequence, other)) >= _WORTHWHILE:
                    other.pauses.add(shared)
            self._newest = weakref.ref(sequence)

    def attach(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Give it a cache, unless a running sequence is about to compute a prefix that it shares."""
        source, length, seen = self._best_source(sequence)
        for other in running:
            shared = self._shared_length(sequence, other)
            worthwhile = 1 if other.request is sequence.request else _WORTHWHILE
            if other.computed < shared >= length + worthwhile:
                if not self._trimmable:
                    other.pauses.add(shared)
                return False
        if source is not None and length:
            sequence.cache = self._runner.fork(source, length)
            self.prefixes.touch(sequence.keys(length))
        else:
            sequence.cache = self._runner.new_cache()
        sequence.computed = length
        if sequence.request.cached_tokens is None:
            sequence.request.cached_tokens = length
        self._plan_pauses(sequence, seen)
        return True

    def _best_source(self, sequence: Sequence) -> tuple[CacheId | None, int, int]:
        source, length, seen = self.prefixes.match(sequence.keys(sequence.reusable))
        if (usable := self._outside_images(sequence, length)) < length:
            source, length, _ = self.prefixes.match(sequence.keys(usable))
            length = length if self._outside_images(sequence, length) == length else 0
        fork_at = self._outside_images(sequence, sequence.prompt_length - 1)
        for sibling in sequence.request.sequences:
            reaches = sibling.computed >= fork_at if self._trimmable else sibling.computed == fork_at
            if sibling.cache is not None and reaches and fork_at > length:
                return sibling.cache, fork_at, seen
        return source, length, seen

    def _shared_length(self, sequence: Sequence, other: Sequence) -> int:
        if other.computed >= other.prompt_length or not (self._enabled or other.request is sequence.request):
            return 0
        shared = common_length(sequence.request.keys[:-1], other.request.keys)
        if other.request is not sequence.request:
            shared = min(shared, sequence.reusable)
        return self._outside_images(sequence, shared)

    def _outside_images(self, sequence: Sequence, position: int) -> int:
        image = sequence.image_around(position) if self._whole_images else None
        return image[0] if image else position

    def _plan_pauses(self, sequence: Sequence, seen: int) -> None:
        """A cache that cannot be trimmed is reusable only from where a chunk ended."""
        last = self._outside_images(sequence, sequence.prompt_length - 1)
        if any(sibling.cache is None for sibling in sequence.request.sequences):
            sequence.pauses.add(last)  # the other choices fork here, before this one can finish
        if self._enabled and not self._trimmable:
            ends = sequence.prepared.turn_ends
            sequence.pauses.update(ends[:1], ends[-1:], [last])
            if seen >= sequence.computed + _WORTHWHILE:
                sequence.pauses.add(seen)  # earlier prompts part ways here, so later ones may too

    def after_chunk(self, sequence: Sequence) -> None:
        if self._trimmable or sequence.computed in sequence.pauses:
            self._remember(sequence)

    def detach(self, sequence: Sequence, *, reusable: bool) -> None:
        if sequence.cache is None:
            return
        if reusable:
            self._remember(sequence)
        self._runner.release(sequence.cache)
        sequence.cache = None

    def _remember(self, sequence: Sequence) -> None:
        if not self._enabled or sequence.cache is None or not sequence.computed:
            return
        keys, size = sequence.keys(sequence.computed), self._runner.cache_bytes(sequence.cache)
        if size <= self._max_bytes and not self.prefixes.touch(keys):
            self.prefixes.insert(keys, self._runner.fork(sequence.cache, sequence.computed), size)
            self.shrink(math.inf)
