"""The one internal request, and what a protocol must provide to answer it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import orjson

from threaded_engine import RequestOutput, TokenLogprob, ToolCall

from .errors import ApiError
from .fields import Fields

Json = dict[str, Any]

# The same in every protocol; some are extensions to one or another.
SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "ignore_eos",
    "stop_token_ids",
    "priority",
)
_THINKING_BUDGETS = {
    "none": 0,
    "minimal": 128,
    "low": 1024,
    "medium": 4096,
    "high": None,
    "xhigh": None,
    "max": None,
}


@dataclass
class Job:
    prompts: list[Any] = field(default_factory=list)
    generation: Json = field(default_factory=dict)
    template_kwargs: Json = field(default_factory=dict)
    stream: bool = False
    one_call: bool = False  # at most one tool call per choice
    remote_images: list[Json] = field(default_factory=list)  # parts whose "url" is still to be fetched

    def read_common(self, body: Fields) -> None:
        body.take("model", str)
        self.stream = bool(body.take("stream", bool))
        self.generation |= body.take_all(*SAMPLING_KEYS)
        body.let_pass(
            "user", "metadata", "store", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"
        )
        body.one_of("service_tier", "auto", "default", "standard_only")

    def read_max_tokens(self, body: Fields, *keys: str) -> None:
        """The first of `keys` that is set."""
        for key in reversed(keys):
            if (count := body.take(key)) is not None:
                if type(count) not in (int, float) or count < 1 or count % 1:
                    body.refuse(key, "must be a whole number from 1 up")
                self.generation["max_tokens"] = count

    def read_effort(self, fields: Fields, key: str) -> None:
        if effort := fields.one_of(key, *_THINKING_BUDGETS):
            self.limit_thinking(_THINKING_BUDGETS[effort])

    def limit_thinking(self, budget: int | None) -> None:
        self.generation.setdefault("thinking_budget", budget)
        self.template_kwargs.setdefault("enable_thinking", budget != 0)

    def image(self, url: str) -> Json:
        """The only way from a client's text to an image part: it never names a file."""
        if url[:5].lower() == "data:":
            return {"type": "image_url", "image_url": {"url": url}}
        self.remote_images.append(part := {"type": "image", "url": url})
        return part


class Exchange(ABC):
    """One request in one protocol. Every output goes through `feed`, streamed or not."""

    def __init__(self) -> None:
        self.job = Job()

    @abstractmethod
    def feed(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        """The events for an output."""

    @abstractmethod
    def end(self) -> Iterator[Json | str]:
        """The events after the last output."""

    @abstractmethod
    def result(self) -> Json:
        """The whole reply, after `end`."""

    @abstractmethod
    def failure(self, error: ApiError) -> Json:
        """The event for an error in mid-stream."""


def server_sent(event: Json | str) -> bytes:
    """JSON escapes line breaks, so no text can end an event or forge one."""
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return name + b"data: " + orjson.dumps(event) + b"\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def logprob_entry(entry: TokenLogprob, *, with_top: bool = True) -> Json:
    token = entry.token_bytes.decode(errors="replace")
    result = {"token": token, "logprob": max(entry.logprob, -9999.0), "bytes": list(entry.token_bytes)}
    return (
        result | {"top_logprobs": [logprob_entry(top, with_top=False) for top in entry.top]}
        if with_top
        else result
    )


def function_tool(fields: Fields, schema_key: str) -> Json:
    """In the engine's shape, from any protocol's fields for a function."""
    function = {
        "name": fields.take("name", str, required=True),
        "description": fields.take("description", str),
        "parameters": fields.take(schema_key, dict),
        "strict": fields.take("strict", bool),
    }
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


@dataclass
class Block:
    """A stretch of a reply, for protocols that stream one kind of content at a time."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    text: str = ""  # for a call, its arguments
    call: ToolCall | None = None
    id: str = field(default_factory=lambda: new_id(""))


BlockStep = tuple[Literal["open", "delta", "close"], Block, str]


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []

    def feed(self, output: RequestOutput) -> Iterator[BlockStep]:
        if output.new_reasoning:
            yield from self._write("reasoning", output.new_reasoning)
        if output.new_text:
            yield from self._write("text", output.new_text)
        for call in output.new_tool_calls:
            yield from self._write("call", call["function"]["arguments"], call)
        if output.finished and not self.all:
            yield from self._open("text", None)
        if output.finished:
            yield "close", self.all[-1], ""

    def _write(
        self, kind: Literal["reasoning", "text", "call"], text: str, call: ToolCall | None = None
    ) -> Iterator[BlockStep]:
        if call or not self.all or self.all[-1].kind != kind:
            yield from self._open(kind, call)
        self.all[-1].text += text
        yield "delta", self.all[-1], text

    def _open(self, kind: Literal["reasoning", "text", "call"], call: ToolCall | None) -> Iterator[BlockStep]:
        if self.all:
            yield "close", self.all[-1], ""
        self.all.append(Block(len(self.all), kind, call=call))
        yield "open", self.all[-1], ""
