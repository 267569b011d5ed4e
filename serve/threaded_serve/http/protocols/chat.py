"""OpenAI's chat completions."""

from collections.abc import Iterator

from threaded_engine import ChatData, RequestOutput, TokenLogprob

from ..exchange import Job, Json, function_tool, logprob_entry
from ..fields import Fields
from .choices import ChoicesExchange


class ChatCompletion(ChoicesExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Fields) -> None:
        super().__init__(body)
        job = self.job
        job.read_max_tokens(body, "max_completion_tokens", "max_tokens")
        job.generation |= body.take_all("logprobs", "top_logprobs", "response_format", "thinking_budget")
        job.one_call = body.take("parallel_tool_calls", bool) is False
        job.prompts = [read_chat(body, job)]
        body.one_of("modalities", ["text"])
        body.one_of("verbosity", "medium")
        body.let_pass("prediction")  # a hint for speed
        body.finish()

    def delta_choices(self, prompt_index: int, output: RequestOutput, first: bool) -> Iterator[Json]:
        delta: Json = {"role": "assistant", "content": ""} if first else {}
        if output.new_text:
            delta["content"] = output.new_text
        if output.new_reasoning:
            delta |= _reasoning(output.new_reasoning)
        if calls := output.new_tool_calls:
            earlier = len(output.tool_calls) - len(calls)
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls, earlier)]
        if delta or output.logprobs:
            yield {"delta": delta, "logprobs": _logprobs(output.logprobs), "finish_reason": None}
        if output.finish_reason:
            yield {"delta": {}, "logprobs": None, "finish_reason": output.finish_reason}

    def whole_choice(
        self, prompt_index: int, output: RequestOutput, logprobs: list[TokenLogprob] | None
    ) -> Json:
        message: Json = {"role": "assistant", "content": output.output_text, "refusal": None}
        if output.tool_calls:
            message |= {"content": output.output_text or None, "tool_calls": output.tool_calls}
        if output.reasoning:
            message |= _reasoning(output.reasoning)
        return {"message": message, "logprobs": _logprobs(logprobs), "finish_reason": output.finish_reason}


def _reasoning(text: str) -> Json:
    """Clients are split between the two names."""
    return {"reasoning_content": text, "reasoning": text}


def _logprobs(entries: list[TokenLogprob] | None) -> Json | None:
    return None if entries is None else {"content": list(map(logprob_entry, entries)), "refusal": None}


def read_chat(body: Fields, job: Job) -> ChatData:
    job.template_kwargs |= body.take("chat_template_kwargs", dict) or {}
    for key in ("add_generation_prompt", "continue_final_message"):
        if (flag := body.take(key, bool)) is not None:
            job.template_kwargs[key] = flag
    job.read_effort(body, "reasoning_effort")
    items = body.take("messages", list, required=True)
    messages = [_read_message(message, job) for message in body.children("messages", items)]
    tools = [_read_tool(tool) for tool in body.children("tools", body.take("tools", list))]
    choice = body.take("tool_choice", str, dict)
    return ChatData(messages, tools=tools, tool_choice=choice, template_kwargs=job.template_kwargs)


def _read_tool(tool: Fields) -> Json:
    tool.one_of("type", "function")
    result = function_tool(function := tool.child("function", required=True), "parameters")
    function.finish()
    return result


def _read_message(message: Fields, job: Job) -> Json:
    content = message.take("content", str, list)
    if isinstance(content, list):
        content = [_read_part(part, job) for part in message.children("content", content)]
    refusal, reasoning = message.take("refusal", str), message.take("reasoning", str)
    message.let_pass("annotations", "parsed")
    return {
        "role": message.take("role", str, required=True),
        "content": content or refusal,
        "name": message.take("name", str),
        "tool_calls": message.take("tool_calls", list),
        "tool_call_id": message.take("tool_call_id", str),
        "reasoning_content": message.take("reasoning_content", str) or reasoning,
    }


def _read_part(part: Fields, job: Job) -> Json:
    kind = part.one_of("type", "text", "refusal", "image_url", required=True)
    part.let_pass("cache_control")
    if kind != "image_url":
        return {"type": "text", "text": part.take(kind, str, required=True)}
    source = part.take("image_url", str, dict, required=True)
    image = Fields({"url": source} if isinstance(source, str) else source, part.path("image_url"))
    url = image.take("url", str, required=True)
    image.one_of("detail", "auto", "high", "original")
    image.finish()
    return job.image(url)
