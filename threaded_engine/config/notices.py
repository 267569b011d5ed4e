"""Asks the system to say when anything on the way to a file is touched."""

import contextlib
import os
import select
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from watchdog import events
from watchdog.observers import Observer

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


class FolderNotices(events.FileSystemEventHandler):
    """Watches folders, since a save may replace the file or any link on the way to it."""

    def __init__(self, path: Path, on_touch: Callable[[], None]) -> None:
        self._path, self._on_touch = path, on_touch
        self._entries: set[str] = set()
        self._observer = Observer()
        self._observer.start()

    def follow_links(self) -> None:
        self._entries = _entries_leading_to(self._path)
        self._observer.unschedule_all()  # a folder of the same name may be a new one
        for folder in {os.path.dirname(entry) for entry in self._entries}:
            if os.access(folder, os.R_OK):
                with contextlib.suppress(FileNotFoundError):  # it has just gone
                    self._observer.schedule(self, folder, event_filter=_CHANGES)

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if self._entries & {os.fsdecode(event.src_path), os.fsdecode(event.dest_path)}:
            self._on_touch()

    def close(self) -> None:
        self._observer.stop()
        self._observer.join()


class KqueueNotices:
    """For macOS, where watchdog hears of every file below a folder, or else opens them all and polls.
    This opens the file and its folder, and the folder above an entry only if that is a link or missing."""

    def __init__(self, path: Path, on_touch: Callable[[], None]) -> None:
        self._path, self._on_touch = path, on_touch
        self._closed, self._closer = os.pipe()
        self._thread = threading.Thread(target=self._run, name="threaded-engine-kqueue", daemon=True)
        self._thread.start()

    def follow_links(self) -> None:
        """It does so by itself, after every event."""

    def close(self) -> None:
        os.close(self._closer)
        self._thread.join()
        os.close(self._closed)

    def _run(self) -> None:
        seen = None
        while True:
            with contextlib.ExitStack() as opened:
                entries = _entries_leading_to(self._path)
                queue = self._listen(entries, opened)
                if entries != _entries_leading_to(self._path):
                    continue
                # Other names come and go in the same folders, and must not put off a save.
                if seen != (seen := {entry: _version(entry) for entry in entries}):
                    self._on_touch()
                if any(event.ident == self._closed for event in queue.control(None, 8)):
                    return

    def _listen(self, entries: set[str], opened: contextlib.ExitStack) -> Any:
        bsd: Any = select
        queue = opened.enter_context(contextlib.closing(bsd.kqueue()))
        notes = bsd.KQ_NOTE_WRITE | bsd.KQ_NOTE_ATTRIB | bsd.KQ_NOTE_DELETE | bsd.KQ_NOTE_RENAME
        wanted = [bsd.kevent(self._closed, bsd.KQ_FILTER_READ)]
        for entry in entries:
            is_real = os.path.exists(entry) and not os.path.islink(entry)
            with contextlib.suppress(OSError):  # it has just gone, or may not be read
                flags = getattr(os, "O_EVTONLY", os.O_RDONLY) | os.O_NONBLOCK
                opened.callback(
                    os.close, file := os.open(entry if is_real else os.path.dirname(entry), flags)
                )
                wanted.append(bsd.kevent(file, bsd.KQ_FILTER_VNODE, bsd.KQ_EV_ADD | bsd.KQ_EV_CLEAR, notes))
        queue.control(wanted, 0)
        return queue


def notices(path: Path, on_touch: Callable[[], None]) -> FolderNotices | KqueueNotices:
    return (KqueueNotices if hasattr(select, "kqueue") else FolderNotices)(path, on_touch)


def _version(entry: str) -> tuple[int, ...] | None:
    try:
        status = os.lstat(entry)
    except OSError:
        return None
    return (status.st_ino,) if os.path.isdir(entry) else (status.st_ino, status.st_ctime_ns, status.st_size)


def _entries_leading_to(path: Path) -> set[str]:
    """The real paths of the file, of its folder, and of each link that is followed to reach it."""
    entries, here, ahead = set(), Path(path.anchor), list(path.parts[1:])
    for _ in range(_MOST_LINKS * len(path.parts)):
        if not ahead:
            break
        entry = Path(os.path.normpath(here / ahead.pop(0)))
        try:  # asking first whether it is a link would race with a save
            ahead[:0] = entry.readlink().parts
            entries.add(str(entry))
        except OSError:
            here = entry
            if not os.path.exists(entry):
                break
    return entries | {str(here), str(here.parent)}
