"""The loop of the thread that owns the backend: take messages, advance a change, step, rest."""

import contextlib
import logging
from collections import deque
from concurrent.futures import Future, InvalidStateError
from typing import Any

from ..contracts.backend import Backend
from ..core.models.core import Core
from ..errors import EngineError, describe
from .mailbox import Abort, Add, Call, Change, Mailbox, Message
from .outbox import Outbox

logger = logging.getLogger("threaded_engine")


class Owner:
    def __init__(self, backend: Backend, core: Core, mailbox: Mailbox, outbox: Outbox) -> None:
        self._backend, self._core, self._mailbox, self._outbox = backend, core, mailbox, outbox
        self._changes: deque[Change] = deque()
        self._unanswered: set[Future[Any]] = set()
        self.lost = False  # the thread is stuck for good, and nobody should wait for it

    def run(self) -> None:
        try:
            self._backend.claim(self._abandon)
            if self._backend.is_follower():
                self._backend.follow()
            else:
                self._serve()
        except BaseException as error:
            logger.exception("the engine's loop failed")
            self._fail(describe(error))
            if not isinstance(error, Exception):
                raise
        finally:
            self._shut_down()

    def _serve(self) -> None:
        while True:
            messages, last = self._mailbox.take(self._patience())
            self._receive(messages, obey=not last)
            del messages  # they would keep their prompts alive while the engine idles
            if last:
                return
            if self._changes:
                self._advance_change()
            self._core.step()

    def _patience(self) -> float | None:
        """How long the loop may sleep; None is until a message comes."""
        if self._changes:
            return 0
        until_sleep = self._core.rest()
        if self._core.busy:
            return 0
        return min(
            (wait for wait in (until_sleep, self._backend.heartbeat()) if wait is not None), default=None
        )

    def _receive(self, messages: list[Message], *, obey: bool) -> None:
        self._unanswered.update(message.done for message in messages if isinstance(message, Call | Change))
        for message in messages:
            match message:
                case Add(model, prepared):
                    self._core.add(model, prepared)
                case Abort(request_id):
                    self._core.abort(request_id)
                case Change() if obey:
                    self._changes.append(message)
                case Call(run, done) if obey:
                    try:
                        self._answer(done, run())
                    except Exception as error:  # noqa: BLE001 - raised again in the caller
                        self._answer(done, error=error)

    def _advance_change(self) -> None:
        try:
            next(self._changes[0].slices)
        except StopIteration:
            self._answer(self._changes.popleft().done)
        except EngineError as error:
            self._answer(self._changes.popleft().done, error=error.with_traceback(None))

    def _answer(self, done: Future[Any], result: Any = None, error: Exception | None = None) -> None:
        self._unanswered.discard(done)
        with contextlib.suppress(InvalidStateError):  # a watchdog has answered already
            done.set_exception(error) if error else done.set_result(result)

    def _refuse_commands(self) -> None:
        messages, _ = self._mailbox.take(0)
        late = [message.done for message in messages if isinstance(message, Call | Change)]
        for done in [*self._unanswered.copy(), *late]:
            self._answer(done, error=EngineError(self._mailbox.closed))

    def _fail(self, problem: str) -> None:
        self._mailbox.close(failure=problem)
        self._outbox.close("error", problem)
        self._refuse_commands()

    def _abandon(self, problem: str) -> None:
        logger.error("%s", problem)
        self.lost = True
        self._fail(problem)

    def _shut_down(self) -> None:
        self._mailbox.close()
        with contextlib.ExitStack() as steps:  # in reverse order, and each even if another fails
            steps.callback(self._outbox.close, "abort")
            steps.callback(self._refuse_commands)
            steps.callback(self._backend.close)
            steps.callback(self._core.close)
            while self._changes:
                steps.callback(self._changes.pop().slices.close)
