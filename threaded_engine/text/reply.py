"""Turns a choice's tokens into text, reasoning and tool calls, as they come."""

import codecs
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..contracts.backend import ToolFormat
from ..contracts.output import ToolCall, ToolCallDelta
from .tools import Toolset


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in a request's output."""

    stop_strs: Sequence[str] = ()
    end_token_ids: frozenset[int] = frozenset()  # beside the model's own
    think_markers: tuple[str, str] | None = None
    starts_thinking: bool = False  # the template has opened the thinking
    toolset: Toolset | None = None
    tool_format: ToolFormat | None = None


class Phase(Enum):
    OPENING = auto()  # nothing yet but what could begin the thinking
    THINKING = auto()
    TEXT = auto()
    CALL = auto()


def scan(text: str, markers: Sequence[str]) -> tuple[str, str | None, str]:
    """Splits at the first marker: (before, marker, after). With none, what could still become one
    is held back: (safe, None, held)."""
    found = [(at, -len(marker), marker) for marker in markers if (at := text.find(marker)) >= 0]
    if found:
        at, _, marker = min(found)
        return text[:at], marker, text[at + len(marker) :]
    for at in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[at:]) for marker in markers):
            return text[:at], None, text[at:]
    return text, None, ""


class Reply:
    """`text`, `reasoning` and `tool_calls` only ever grow. Stop strings apply to the text alone."""

    def __init__(self, form: ReplyFormat) -> None:
        self.form = form
        self.text = self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.reasoning_tokens = 0
        self.stop_str: str | None = None
        self.phase = (
            Phase.THINKING if form.starts_thinking else Phase.OPENING if form.think_markers else Phase.TEXT
        )
        self.pending = ""  # not yet known to be markup or not; in a call, the call so far
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._near_stop = ""
        self._deltas: list[ToolCallDelta] = []
        self._after_markup = False  # the white space that follows markup belongs to it

    def push(self, token_bytes: bytes) -> None:
        self.reasoning_tokens += self.phase is Phase.THINKING
        self.pending += self._decoder.decode(token_bytes)
        while self.stop_str is None and self._advance():
            pass

    def close(self, *, complete: bool) -> None:
        """Give up what was held back. A call that was cut short is dropped, as it cannot be made."""
        if self.stop_str is not None:
            return
        rest, self.pending = self.pending + self._decoder.decode(b"", final=True), ""
        if self.phase is Phase.THINKING:
            self.reasoning += rest
        elif self.phase is not Phase.CALL:
            self._write(rest)
        elif complete:
            self._finish_call(rest, "")
        self.text += self._near_stop
        self._near_stop = ""

    def take_deltas(self) -> list[ToolCallDelta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def _advance(self) -> bool:
        """Consume `pending` up to the next change of phase. Returns whether there was one."""
        think_start, think_end = self.form.think_markers or ("", "")
        calls = self.form.tool_format
        if self.phase is Phase.OPENING:
            opening = self.pending.lstrip()
            if opening.startswith(think_start):
                self.phase, self.pending = Phase.THINKING, opening[len(think_start) :]
            elif not think_start.startswith(opening):
                self.phase = Phase.TEXT
            return self.phase is not Phase.OPENING
        if self.phase is Phase.THINKING:
            thought, marker, self.pending = scan(self.pending, [think_end])
            self.reasoning += thought if self.reasoning else thought.lstrip()
            if marker:
                self.phase, self._after_markup = Phase.TEXT, True
            return marker is not None
        if self.phase is Phase.TEXT:
            text, marker, self.pending = scan(self.pending, [calls.start] if calls else [])
            self._write(text)
            if marker:
                self.phase = Phase.CALL
            return marker is not None
        assert calls
        end = _find_call_end(self.pending, calls.end)
        if end >= 0:
            body, self.pending = self.pending[:end], self.pending[end + len(calls.end) :]
            self.phase = Phase.TEXT
            self._finish_call(body, calls.end)
        return end >= 0

    def _write(self, text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
            self._after_markup = not text
        safe, self.stop_str, rest = scan(self._near_stop + text, self.form.stop_strs)
        self.text += safe
        self._near_stop = rest if self.stop_str is None else ""

    def _finish_call(self, body: str, end: str) -> None:
        assert self.form.tool_format and self.form.toolset
        if calls := _parse_calls(body, self.form.tool_format, self.form.toolset):
            self._deltas += [
                ToolCallDelta(index, call["id"], **call["function"])
                for index, call in enumerate(calls, len(self.tool_calls))
            ]
            self.tool_calls += calls
            self._after_markup = True
        else:  # no call after all, so it is text
            self._write(self.form.tool_format.start + body + end)


def _find_call_end(text: str, marker: str) -> int:
    """The first end marker that is not inside a string of a JSON call, or -1."""
    at = text.find(marker) if marker else -1
    while at >= 0 and text.lstrip().startswith("{"):
        if text[:at].replace("\\\\", "").replace('\\"', "").count('"') % 2 == 0:
            break
        at = text.find(marker, at + 1)
    return at


def _parse_calls(body: str, form: ToolFormat, toolset: Toolset) -> list[ToolCall]:
    parsed: Any
    try:
        parsed = json.loads(body)  # what a grammar enforces, whatever the model's own format
    except (ValueError, RecursionError):
        try:
            parsed = form.parse(body, toolset.tools)
        except (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError):
            return []
    calls: list[ToolCall] = []
    for call in parsed if isinstance(parsed, list) else [parsed]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return []
        try:
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            text = (
                json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()
            )
        except (ValueError, TypeError):
            return []
        if not isinstance(arguments, dict):
            return []
        function: Any = {"name": call["name"], "arguments": text}
        calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
    return calls
