"""Calls back when a file has been saved, however the editor saves it."""

import hashlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer

from ..errors import ConfigError
from .reading import MAX_BYTES

logger = logging.getLogger("threaded_engine")

# A save is several events: it counts as done after this long without one. An empty or missing file
# is most likely half saved, and gets longer before it is reported.
_QUIET_SECONDS = 0.2
_PATIENCE_SECONDS = 2.0
_MOST_LINKS = 40

# Not opens and reads, which the watcher itself causes.
_CHANGES: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
]


class FileWatcher(events.FileSystemEventHandler):
    """Watches folders, since a save may replace the file or any link on the way to it."""

    def __init__(self, path: str | os.PathLike[str], on_save: Callable[[], None]) -> None:
        self._path = Path(path).expanduser().absolute()
        if not self._path.parent.is_dir():
            raise ConfigError(f"cannot watch {self._path}: the folder {self._path.parent} does not exist")
        self._on_save = on_save
        self._touches: queue.SimpleQueue[None] = queue.SimpleQueue()  # Ctrl-C can leave an Event locked
        self._stopped = False
        self._entries: set[str] = set()
        self._observer = Observer()
        self._observer.start()
        try:
            self._follow_links()
        except OSError as error:
            self._observer.stop()
            raise ConfigError(f"cannot watch {self._path}: {error}") from None
        self._seen = self._fingerprint()
        threading.Thread(target=self._run, name="threaded-engine-watch", daemon=True).start()

    def stop(self) -> None:
        """Stop watching. A reload that has begun still finishes."""
        self._stopped = True
        self._touches.put(None)

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if self._entries & {os.fsdecode(event.src_path), os.fsdecode(event.dest_path)}:
            self._touches.put(None)

    def _run(self) -> None:
        while self._await_save():
            try:
                self._follow_links()
                if (fingerprint := self._fingerprint()) != self._seen:
                    self._seen = fingerprint
                    self._on_save()
            except Exception:
                logger.exception("the watcher of %s met an error, and goes on", self._path)
        self._observer.stop()
        self._observer.join()

    def _await_save(self) -> bool:
        self._touched_within(None)
        while not self._stopped:
            busy = self._touched_within(_QUIET_SECONDS)
            if not busy and (self._fingerprint() or not self._touched_within(_PATIENCE_SECONDS)):
                return True
        return False

    def _touched_within(self, seconds: float | None) -> bool:
        try:
            self._touches.get(timeout=seconds)
        except queue.Empty:
            return False
        return True

    def _fingerprint(self) -> tuple[bytes, int] | None:
        """None for a file that is empty or cannot be read."""
        try:
            with self._path.open("rb") as file:
                content, modified = file.read(MAX_BYTES + 1), os.fstat(file.fileno()).st_mtime_ns
        except OSError:
            return None
        return (hashlib.sha256(content).digest(), modified) if content else None

    def _follow_links(self) -> None:
        self._entries = _entries_leading_to(self._path)
        self._observer.unschedule_all()  # a folder of the same name may be a new one
        for folder in {os.path.dirname(entry) for entry in self._entries}:
            if os.access(folder, os.R_OK):
                self._observer.schedule(self, folder, event_filter=_CHANGES)


def _entries_leading_to(path: Path) -> set[str]:
    """The real paths of the file, of its folder, and of each link that is followed to reach it."""
    entries, here, ahead = set(), Path(path.anchor), list(path.parts[1:])
    for _ in range(_MOST_LINKS * len(path.parts)):
        if not ahead:
            break
        entry = Path(os.path.normpath(here / ahead.pop(0)))
        if entry.is_symlink():
            entries.add(str(entry))
            ahead[:0] = entry.readlink().parts
        else:
            here = entry
            if not entry.exists():
                break
    return entries | {str(here), str(here.parent)}
