"""OpenAI's Responses, stateless."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from threaded_engine import ChatData, RequestOutput

from ..errors import ApiError
from ..exchange import Block, Blocks, BlockStep, Exchange, Job, Json, function_tool, logprob_entry, new_id
from ..fields import Fields

_LOGPROBS = "message.output_text.logprobs"
_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}


class ModelResponse(Exchange):
    def __init__(self, body: Fields) -> None:
        super().__init__()
        job = self.job
        metadata = body.take("metadata", dict)
        job.read_common(body)
        job.read_max_tokens(body, "max_output_tokens")
        job.one_call = body.take("parallel_tool_calls", bool) is False
        for key in ("previous_response_id", "conversation"):
            if body.take(key):
                body.refuse(
                    key, "is not supported: this server stores nothing, so send the whole conversation"
                )
        body.one_of("background", False)
        body.one_of("truncation", "disabled")
        body.let_pass("stream_options")
        _read_output_settings(body, job)
        instructions, choice = body.take("instructions", str), body.take("tool_choice", str, dict)
        tools = [_read_tool(tool) for tool in body.children("tools", body.take("tools", list))]
        messages = [{"role": "system", "content": instructions}] if instructions else []
        named = (
            {"type": "function", "function": choice}
            if isinstance(choice, dict) and "name" in choice
            else choice
        )
        messages += _read_input(body, job)
        job.prompts = [
            ChatData(messages, tools=tools, tool_choice=named, template_kwargs=job.template_kwargs)
        ]
        body.finish()

        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "instructions": instructions,
            "metadata": metadata or {},
            "tools": [{"type": "function", **tool["function"]} for tool in tools],
            "tool_choice": choice or "auto",
            "parallel_tool_calls": not job.one_call,
            "temperature": job.generation.get("temperature"),
            "top_p": job.generation.get("top_p"),
            "max_output_tokens": job.generation.get("max_tokens"),
            "error": None,
        }
        self._blocks, self._numbers = Blocks(), itertools.count()
        self._latest: RequestOutput | None = None
        self._unplaced: list[Json] = []  # logprobs of tokens whose text is still held back
        self._logprobs: dict[int, list[Json]] = defaultdict(list)

    def feed(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        if self._latest is None:
            self._head["model"] = output.model
            for name in ("created", "in_progress"):
                yield self._event(name, response={**self._head, "status": "in_progress", "output": []})
        self._latest = output
        self._unplaced += map(logprob_entry, output.logprobs or ())
        for step in self._blocks.feed(output):
            yield from self._block_events(step)

    def _block_events(self, step: BlockStep) -> Iterator[Json]:
        what, block, text = step
        at: Json = {"output_index": block.index, "item_id": _ID_PREFIXES[block.kind] + block.id}
        inside = at | {"content_index": 0}
        channel = "output_text" if block.kind == "text" else "reasoning_text"
        if what == "open":
            yield self._event(
                "output_item.added", output_index=block.index, item=self._item(block, done=False)
            )
            if not block.call:
                yield self._event("content_part.added", **inside, part=self._part(block))
        elif what == "delta":
            logprobs, self._unplaced = self._unplaced, []
            self._logprobs[block.index] += logprobs
            if block.call:
                yield self._event("function_call_arguments.delta", **at, delta=text)
            else:
                yield self._event(f"{channel}.delta", **inside, delta=text, logprobs=logprobs)
        else:
            if block.call:
                name = block.call["function"]["name"]
                yield self._event("function_call_arguments.done", **at, name=name, arguments=block.text)
            else:
                yield self._event(
                    f"{channel}.done", **inside, text=block.text, logprobs=self._logprobs[block.index]
                )
                yield self._event("content_part.done", **inside, part=self._part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block, done=True))

    def end(self) -> Iterator[Json | str]:
        response = self.result()
        yield self._event(response["status"], response=response)

    def result(self) -> Json:
        output = self._latest
        assert output
        return {
            **self._head,
            "status": "incomplete" if self._cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_short else None,
            "output": [self._item(block, done=True) for block in self._blocks.all],
            "usage": {
                "input_tokens": output.prompt_tokens,
                "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": output.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
                "total_tokens": output.prompt_tokens + output.completion_tokens,
            },
        }

    def failure(self, error: ApiError) -> Json:
        # With `error` as well, since that is what makes the SDK raise.
        event = {"type": "error", "sequence_number": next(self._numbers)} | error.for_openai()
        return event | {"message": error.message, "code": error.code, "param": error.param}

    @property
    def _cut_short(self) -> bool:
        return bool(self._latest and self._latest.finish_reason == "length")

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = list(self._logprobs[block.index])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block, *, done: bool) -> Json:
        cut = self._cut_short and block is self._blocks.all[-1] and not block.call
        status = "in_progress" if not done else "incomplete" if cut else "completed"
        item = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
        if block.call:
            name = block.call["function"]["name"]
            return item | {
                "type": "function_call",
                "call_id": block.call["id"],
                "name": name,
                "arguments": block.text,
            }
        kind: Json = (
            {"type": "message", "role": "assistant"}
            if block.kind == "text"
            else {"type": "reasoning", "summary": []}
        )
        return item | kind | {"content": [self._part(block)] if done else []}


def _read_output_settings(body: Fields, job: Job) -> None:
    include = body.take("include", list) or []
    for name in include:
        if name not in (_LOGPROBS, "reasoning.encrypted_content"):  # reasoning comes in the clear
            body.refuse("include", f"has {str(name)[:60]!r}, which is not supported")
    job.generation |= body.take_all("top_logprobs") | ({"logprobs": True} if _LOGPROBS in include else {})
    reasoning, text = body.child("reasoning"), body.child("text")
    job.read_effort(reasoning, "effort")
    reasoning.one_of("summary", "auto")
    text.one_of("verbosity", "medium")
    if form := text.take("format", dict):
        schema = {key: value for key, value in form.items() if key != "type"}
        job.generation["response_format"] = {"type": form.get("type"), "json_schema": schema or None}
    reasoning.finish()
    text.finish()


def _read_tool(tool: Fields) -> Json:
    tool.one_of("type", "function", required=True)
    return function_tool(tool, "parameters")


def _read_input(body: Fields, job: Job) -> list[Json]:
    items = body.take("input", str, list, required=True)
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []

    def assistant_turn() -> Json:
        """Reasoning, text and calls are separate items here, but one message for a template."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for item in body.children("input", items):
        kind = item.one_of("type", "message", "reasoning", "function_call", "function_call_output")
        item.let_pass("id", "status", "phase")
        if kind == "function_call":
            function = {key: item.take(key, str, required=True) for key in ("name", "arguments")}
            assistant_turn()["tool_calls"].append({"id": item.take("call_id", str), "function": function})
            item.let_pass("parsed_arguments")
        elif kind == "function_call_output":
            content = _read_content(item, "output", job)
            messages.append({"role": "tool", "tool_call_id": item.take("call_id", str), "content": content})
        elif kind == "reasoning":
            parts = _read_content(item, "content", job, required=False)
            assistant_turn()["reasoning_content"] = "".join(part.get("text", "") for part in parts)
            item.let_pass("summary", "encrypted_content")
        elif (role := item.take("role", str, required=True)) == "assistant":
            assistant_turn()["content"] += _read_content(item, "content", job)
        else:
            messages.append({"role": role, "content": _read_content(item, "content", job)})
    return messages


def _read_content(item: Fields, key: str, job: Job, *, required: bool = True) -> list[Json]:
    content = item.take(key, str, list, required=required)
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    parts = []
    for part in item.children(key, content):
        kind = part.one_of(
            "type", "input_text", "output_text", "reasoning_text", "input_image", required=True
        )
        if kind == "input_image":
            part.one_of("detail", "auto", "high", "original")
            parts.append(job.image(part.take("image_url", str, required=True)))
        else:
            parts.append({"type": "text", "text": part.take("text", str, required=True)})
            part.let_pass("annotations", "logprobs", "parsed")
    return parts
