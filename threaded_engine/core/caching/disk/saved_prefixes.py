"""Which prefixes a loaded model has on disk. The writer saves them, and the owner reads them in slices."""

import concurrent.futures
import functools
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from ....contracts.backend import Block, CacheId, Runner, Sliced
from ..ledger import Ledger
from ..prefix_cache import Entry, Keys, Match, PrefixCache
from .folder import Shelf
from .store import Store, Tip
from .writer import Writer

logger = logging.getLogger("threaded_engine")

_MOST_ENTRIES = 4096
# Caches that wait for the disk hold memory. Past this much, more are not saved.
_MOST_UNWRITTEN_BYTES = 2 << 30
# How long a request waits for the writer, before it computes its prompt after all.
_PATIENCE_SECONDS = 10.0


class _File(NamedTuple):
    path: Path
    written: Future[Any]


class SavedPrefixes:
    """Its index is a radix tree like the one in memory, with files for caches. A file is in it from when it
    is ordered until it is found to be gone."""

    def __init__(self, runner: Runner, shelf: Shelf, writer: Writer) -> None:
        self.shelf, self._runner, self._writer = shelf, runner, writer
        self._store = Store(shelf, runner.layout())
        self._index, self._files = PrefixCache(self._discard), dict[CacheId, _File]()
        self._ids = itertools.count()
        self._listing: Future[list[Tip] | None] | None = writer.submit(self._store.list_tips)
        self._unwritten: deque[tuple[Future[Any], Sequence[Block]]] = deque()
        self._held = Ledger()

    def touch(self, keys: Keys) -> bool:
        """Whether all of `keys` is saved. If so, it now counts as recently used."""
        entry, length, _ = self._index.match(keys)
        if entry is None or length < len(keys):
            return False
        path, written = self._files[entry.cache]
        if written.done() and not os.path.exists(path):
            self._index.remove(entry)
            return self.touch(keys)
        self._writer.submit(functools.partial(self._store.refresh, path))
        return self._index.touch(keys)

    def save(self, keys: Keys, cache: CacheId) -> None:
        while self._unwritten and self._unwritten[0][0].done():
            self._held.remove(self._unwritten.popleft()[1])
        if self._held.total > _MOST_UNWRITTEN_BYTES or self.touch(keys):
            return
        runner = self._runner
        earliest, blocks = runner.earliest(snapshot := runner.fork(cache, len(keys))), runner.blocks(snapshot)
        if sum(size for _, size in blocks) <= self.shelf.max_bytes:
            job = functools.partial(self._store.write, keys, earliest, runner.export(snapshot))
            self._unwritten.append((written := self._writer.submit(job), blocks))
            self._held.add(blocks)
            self._note(keys, earliest, _File(self._store.tip_path(keys), written))
        runner.release(snapshot)

    def remove_matches(self, keys: Keys, floor: int) -> None:
        """Their pages go too, or the next cache that begins with these keys would count on them."""
        self._index.remove_matches(keys, floor)
        self._writer.submit(functools.partial(self._store.discard_pages, keys))

    def restore(self, find: Callable[[PrefixCache], Match | None]) -> Sliced[tuple[CacheId, int] | None]:
        """A cache and its length, for the first match that can be read."""
        yield from self._take_listing()
        while (match := find(self._index)) and match.entry:
            path, written = self._files[match.entry.cache]
            if not (yield from _await(written)):
                return None
            try:
                with self._store.reading(path) as saved:
                    return (yield from self._runner.restore(saved, match.length)), match.length
            except (OSError, ValueError) as error:
                logger.debug("a saved prefix is passed over: %s", error)
                self._writer.submit(self._store.doubt_pages)
                self._index.remove(match.entry)
        return None

    def _take_listing(self) -> Sliced[None]:
        if (listing := self._listing) and (yield from _await(listing)):
            tips = listing.result() or []
            while tips:  # requests that come meanwhile share the work
                path, keys, earliest, _ = tips.pop(0)
                if not self._index.touch(keys):
                    self._note(keys, earliest, _File(path, listing))
                yield
            self._listing = None

    def _note(self, keys: Keys, earliest: int, file: _File) -> None:
        self._files[number := next(self._ids)] = file
        self._index.insert(keys, Entry(number, earliest))
        self._index.shrink(max_bytes=0, max_entries=_MOST_ENTRIES)

    def _discard(self, number: CacheId) -> None:
        self._writer.submit(functools.partial(self._store.discard, self._files.pop(number).path))


def _await(job: Future[Any]) -> Sliced[bool]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not job.done() and time.monotonic() < deadline:
        concurrent.futures.wait([job], timeout=0.002)
        yield
    return job.done()
