"""A reply as a row of blocks, for protocols that stream one kind of content at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from threaded_engine import RequestOutput

from ..exchange import new_id
from ..job import Job
from .calls import Call, CallNews, Calls

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: Call | None = None
    text: str = ""  # for a call, its arguments or its input
    id: str = field(default_factory=lambda: new_id(""))


BlockStep = tuple[Literal["open", "delta", "close"], Block, str]


class Blocks:
    def __init__(self, job: Job) -> None:
        self.all: list[Block] = []
        self._calls, self._prompt_only = Calls(job), job.prompt_only
        self._current: Block | None = None

    def feed(self, output: RequestOutput) -> Iterator[BlockStep]:
        # Outputs merge for a slow reader, so text may come with the end of a call that went before it.
        calls = list(self._calls.feed(output))
        yield from self._write_calls([news for news in calls if not news.opens])
        if output.new_reasoning:
            yield from self._write("reasoning", output.new_reasoning)
        if output.new_text:
            yield from self._write("text", output.new_text)
        yield from self._write_calls([news for news in calls if news.opens])
        if output.finished and not self.all and not self._prompt_only:
            yield from self._write("text", "")
        if output.finished:
            yield from self._close()

    def _write_calls(self, calls: list[CallNews]) -> Iterator[BlockStep]:
        for news in calls:
            yield from self._write("call", news.text, news.call)
            if news.call.complete:
                yield from self._close()

    def _write(self, kind: Kind, text: str, call: Call | None = None) -> Iterator[BlockStep]:
        if not self._current or self._current.kind != kind or self._current.call is not call:
            yield from self._close()
            self._current = Block(len(self.all), kind, call)
            self.all.append(self._current)
            yield "open", self._current, ""
        if text:
            self._current.text += text
            yield "delta", self._current, text

    def _close(self) -> Iterator[BlockStep]:
        if self._current:
            yield "close", self._current, ""
        self._current = None
