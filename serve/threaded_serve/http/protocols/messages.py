"""Anthropic's messages."""

from collections.abc import Iterator
from typing import Any

import orjson

from threaded_engine import ChatData, RequestOutput

from ..errors import ApiError
from ..exchange import Block, Blocks, Exchange, Job, Json, function_tool, new_id
from ..fields import Fields

# A client's bookkeeping, new in every request: left in, it would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Message(Exchange):
    def __init__(self, body: Fields, *, counting: bool = False) -> None:
        super().__init__()
        job = self.job
        job.read_common(body)
        job.read_max_tokens(body, "max_tokens")
        if "max_tokens" not in job.generation and not counting:
            body.refuse("max_tokens", "is required")
        job.generation |= {"n": 1, "stop_strs": body.take("stop_sequences", list)}
        body.let_pass("cache_control")
        _read_output_settings(body, job)
        messages = _read_system(body)
        for turn in body.children("messages", body.take("messages", list, required=True)):
            messages += _read_turn(turn, job)
        if not messages or messages[-1]["role"] == "system":
            body.refuse("messages", "must have at least one message")
        if messages[-1]["role"] == "assistant" and messages[-1]["content"]:
            job.template_kwargs["continue_final_message"] = True
        tools = [_read_tool(tool) for tool in body.children("tools", body.take("tools", list))]
        choice = _read_tool_choice(body.child("tool_choice"), job)
        job.prompts = [
            ChatData(messages, tools=tools, tool_choice=choice, template_kwargs=job.template_kwargs)
        ]
        body.finish()
        self._id, self._blocks = new_id("msg_"), Blocks()
        self._latest: RequestOutput | None = None

    def feed(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        first, self._latest = self._latest is None, output
        if first:
            opening: Json = self.result() | {"stop_reason": None, "stop_sequence": None}
            opening["usage"]["output_tokens"] = 0
            yield {"type": "message_start", "message": opening}
        for what, block, text in self._blocks.feed(output):
            if what == "open":
                yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
            elif what == "delta":
                kind, key = _DELTAS[block.kind]
                yield {
                    "type": "content_block_delta",
                    "index": block.index,
                    "delta": {"type": kind, key: text},
                }
            else:
                yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> Iterator[Json | str]:
        message = self.result()
        delta = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def result(self) -> Json:
        output = self._latest
        assert output
        by_sequence = output.finish_reason == "stop" and output.stop_str
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": output.model,
            "content": list(map(_content, self._blocks.all)),
            "stop_reason": "stop_sequence" if by_sequence else _STOP_REASONS.get(str(output.finish_reason)),
            "stop_sequence": by_sequence or None,
            "usage": {
                # In this protocol, input_tokens leaves out what was read from the cache.
                "input_tokens": output.prompt_tokens - output.cached_tokens,
                "cache_read_input_tokens": output.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": output.completion_tokens,
            },
        }

    def failure(self, error: ApiError) -> Json:
        return error.for_anthropic()


def _content(block: Block) -> Json:
    if block.call:
        name, arguments = block.call["function"]["name"], orjson.Fragment(block.text or "{}")
        return {"type": "tool_use", "id": block.call["id"], "name": name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _read_output_settings(body: Fields, job: Job) -> None:
    thinking, output = body.child("thinking"), body.child("output_config")
    kind = thinking.one_of("type", "enabled", "adaptive", "disabled")
    if kind in ("enabled", "disabled"):
        job.limit_thinking(thinking.take("budget_tokens", int, required=True) if kind == "enabled" else 0)
    thinking.one_of("display", "summarized")
    job.read_effort(output, "effort")
    form = output.child("format")
    if form.one_of("type", "json_schema"):
        schema = form.take("schema", dict, required=True)
        job.generation["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    for fields in (thinking, output, form):
        fields.finish()


def _read_system(body: Fields) -> list[Json]:
    texts = []
    for block in _blocks(body, "system"):
        block.one_of("type", "text", required=True)
        texts.append(block.take("text", str, required=True))
    if texts and texts[0].startswith(_BILLING_HEADER):
        texts[0] = texts[0].partition("\n")[2]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}] if any(texts) else []


def _blocks(parent: Fields, key: str, *, required: bool = False) -> Iterator[Fields]:
    content = parent.take(key, str, list, required=required)
    for block in parent.children(
        key, [{"type": "text", "text": content}] if isinstance(content, str) else content
    ):
        block.let_pass("cache_control")
        yield block


def _read_turn(turn: Fields, job: Job) -> list[Json]:
    """Tool results are blocks of a user's turn here, and messages of their own for a template."""
    role = turn.one_of("role", "user", "assistant", "system", required=True)
    message: Json = {"role": role, "content": [], "tool_calls": []}
    results = []
    for block in _blocks(turn, "content", required=True):
        kind = block.one_of("type", "text", "image", "thinking", "tool_use", "tool_result", required=True)
        if kind == "thinking":
            message["reasoning_content"] = block.take("thinking", str, required=True)
            block.let_pass("signature")
        elif kind == "tool_use":
            function = {
                "name": block.take("name", str, required=True),
                "arguments": block.take("input", dict),
            }
            message["tool_calls"].append({"id": block.take("id", str), "function": function})
            block.let_pass("caller")
        elif kind == "tool_result":
            parts = [{"type": "text", "text": "Error: "}] if block.take("is_error", bool) else []
            for part in _blocks(block, "content"):
                parts.append(_read_part(part, part.one_of("type", "text", "image", required=True), job))
            results.append({"role": "tool", "tool_call_id": block.take("tool_use_id", str), "content": parts})
        else:
            message["content"].append(_read_part(block, kind, job))
    return results if results and not message["content"] else [*results, message]


def _read_part(block: Fields, kind: str, job: Job) -> Json:
    if kind == "text":
        block.let_pass("citations", "parsed_output")
        return {"type": "text", "text": block.take("text", str, required=True)}
    source = block.child("source", required=True)
    if source.one_of("type", "base64", "url", required=True) == "url":
        url = source.take("url", str, required=True)
    else:
        source.let_pass("media_type")  # the bytes say what they are
        url = "data:;base64," + source.take("data", str, required=True)
    source.finish()
    return job.image(url)


def _read_tool(tool: Fields) -> Json:
    tool.one_of("type", "custom")
    tool.let_pass("cache_control", "eager_input_streaming")
    return function_tool(tool, "input_schema")


def _read_tool_choice(choice: Fields, job: Job) -> Any:
    kind = choice.one_of("type", "auto", "any", "tool", "none")
    job.one_call = bool(choice.take("disable_parallel_tool_use", bool))
    name = choice.take("name", str, required=True) if kind == "tool" else None
    choice.finish()
    return (
        {"type": "function", "function": {"name": name}}
        if name is not None
        else "required"
        if kind == "any"
        else kind
    )
