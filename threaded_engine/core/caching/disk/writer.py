"""The thread that changes the folder."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ....errors import describe

logger = logging.getLogger("threaded_engine")

T = TypeVar("T")


class Writer:
    """Does jobs in the order given, so a model that wakes finds what it saved before it slept. Unlike an
    executor, it takes them while Python exits, which is when many hosts close their engine."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._reported: set[str] = set()

    def submit(self, job: Callable[[], T]) -> Future[T | None]:
        """The result is None if the job fails."""
        if not self._thread:
            self._thread = threading.Thread(target=self._work, name="threaded-engine-disk", daemon=True)
            self._thread.start()
        done: Future[T | None] = Future()
        self._jobs.put((job, done))
        return done

    def finish(self) -> None:
        """Waits for the jobs so far, and ends the thread."""
        if self._thread:
            self._jobs.put(None)
            self._thread.join()
            self._thread = None

    def _work(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        """A function of its own, so that a job's cache is let go before the wait for the next."""
        if not (taken := self._jobs.get()):
            return False
        job, done = taken
        try:
            done.set_result(job())
        except Exception as error:  # noqa: BLE001 - the thread's boundary
            kind = getattr(error, "strerror", None) or type(error).__name__
            level = logging.DEBUG if kind in self._reported else logging.WARNING
            logger.log(level, "the prefix cache could not be saved: %s", describe(error))
            self._reported.add(kind)
            done.set_result(None)
        return True
