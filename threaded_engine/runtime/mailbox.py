"""Carries work to the owner thread, and the engine's status back."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..contracts.backend import Sliced
from ..core.models.core import Status
from ..core.models.served_model import ServedModel
from ..errors import EngineError
from ..text.frontend import Prepared


@dataclass(frozen=True)
class Add:
    model: ServedModel
    prepared: Prepared


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class Call:
    """Runs before the next step."""

    run: Callable[[], Any]
    done: Future[Any] = field(default_factory=Future)


@dataclass(frozen=True)
class Change:
    """Runs in slices between steps, after the changes before it."""

    slices: Sliced[None]
    done: Future[Any] = field(default_factory=Future)


Message: TypeAlias = Add | Abort | Call | Change


class Mailbox:
    def __init__(self, lock: threading.RLock) -> None:
        self.lock = threading.Condition(lock)  # hold it to make a check of `status` and a `put` one step
        self.status = Status()
        self.closed: str | None = None  # why
        self._messages: list[Message] = []

    @property
    def waiting_requests(self) -> int:
        return sum(isinstance(message, Add) for message in list(self._messages))

    def put(self, message: Message) -> None:
        with self.lock:
            if self.closed:
                raise EngineError(self.closed)
            self._messages.append(message)
            self.lock.notify()

    def take(self, timeout: float | None) -> tuple[list[Message], bool]:
        """Wait for messages. The flag says that no more will come."""
        with self.lock:
            if timeout != 0 and not self._messages and not self.closed:
                self.lock.wait(timeout and min(timeout, threading.TIMEOUT_MAX))
            messages, self._messages = self._messages, []
            return messages, self.closed is not None

    def publish(self, status: Status) -> None:
        with self.lock:
            if not self.closed:
                self.status = status

    def close(self, *, failure: str | None = None) -> None:
        with self.lock:
            if not self.closed:
                self.closed = f"the engine has failed: {failure}" if failure else "the engine has exited"
                self.status = Status("failed", failure=failure) if failure else Status()
                self.lock.notify()
