"""Carries outputs to the callback's thread, and keeps the one rule whatever the owner thread does."""

import dataclasses
import threading
from dataclasses import dataclass, field

from ..contracts.output import FinishReason, RequestOutput, RequestStreamCallback, Unread
from ..errors import RequestError
from ..text.frontend import Prepared


@dataclass
class _Promise:
    """An accepted request that is still owed its `finished` output."""

    blank: RequestOutput
    choices: int
    latest: dict[int, RequestOutput] = field(default_factory=dict)


class Outbox:
    def __init__(self, lock: threading.RLock) -> None:
        self._changed = threading.Condition(lock)
        self._callback: RequestStreamCallback | None = None
        self._unread = Unread()
        self._owed: dict[str, _Promise] = {}
        self._open_ids: set[str] = set()  # until the `finished` output is handed to the callback
        self._closed = False

    @property
    def unfinished(self) -> int:
        return len(self._owed)

    def is_owed(self, request_id: str) -> bool:
        return request_id in self._owed

    def set_callback(self, callback: RequestStreamCallback | None) -> None:
        with self._changed:
            self._callback = callback
            self._changed.notify()

    def promise(self, prepared: Prepared) -> None:
        request_id = prepared.request_id
        blank = RequestOutput(request_id, model=prepared.model, prompt_tokens=len(prepared.prompt.token_ids))
        with self._changed:
            if request_id in self._open_ids:
                raise RequestError(
                    f"the request id {request_id!r} is still open; wait for its end, or use another"
                )
            self._open_ids.add(request_id)
            self._owed[request_id] = _Promise(blank, prepared.choices)

    def put(self, outputs: list[RequestOutput]) -> None:
        with self._changed:
            for output in outputs:
                if promise := self._owed.get(output.request_id):
                    promise.latest[output.index] = output
                    self._unread.put(output)
                    if output.finished:
                        del self._owed[output.request_id]
            self._changed.notify()

    def take(self) -> tuple[RequestStreamCallback, list[RequestOutput]] | None:
        """Wait for outputs and a callback to give them to. None once closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._unread and self._callback is not None))
            if not self._unread or self._callback is None:
                return None
            outputs = self._unread.take_all()
            self._open_ids.difference_update(output.request_id for output in outputs if output.finished)
            return self._callback, outputs

    def close(self, reason: FinishReason, error: str | None = None) -> None:
        """End whatever the owner thread left unfinished."""
        with self._changed:
            for promise in list(self._owed.values()):
                latest = [
                    promise.latest.get(index) or dataclasses.replace(promise.blank, index=index)
                    for index in range(promise.choices)
                ]
                unended = [output for output in latest if not output.finish_reason]
                self.put([_ending(output, reason, error, output is unended[-1]) for output in unended])
            self._closed = True
            self._changed.notify()


def _ending(latest: RequestOutput, reason: FinishReason, error: str | None, finished: bool) -> RequestOutput:
    return dataclasses.replace(
        latest,
        new_token_ids=[],
        new_text="",
        new_reasoning="",
        new_tool_calls=[],
        logprobs=None if latest.logprobs is None else [],
        finish_reason=reason,
        error=error,
        finished=finished,
    )
