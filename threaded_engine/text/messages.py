"""Puts OpenAI-shaped messages into the one form that the rest of text/ works on."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..contracts.request import ImageData
from ..errors import RequestError
from .images import data_url_bytes
from .tools import write_call

Part = str | ImageData


@dataclass
class Message:
    role: str
    parts: list[Part]
    extra: dict[str, Any] = field(default_factory=dict)  # tool_calls, name and so on, for the template


def read_messages(messages: Sequence[Mapping[str, Any]], disguise: Callable[[str], str]) -> list[Message]:
    return [_read_message(message, f"messages[{index}]", disguise) for index, message in enumerate(messages)]


def _read_message(message: Mapping[str, Any], where: str, disguise: Callable[[str], str]) -> Message:
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in ("system", "user", "assistant", "tool"):
        raise RequestError(f"{where}.role must be system, developer, user, assistant or tool, not {role!r}")
    content = message.get("content")
    if not isinstance(content, str | list | tuple | None):
        raise RequestError(f"{where}.content must be a string, a list of parts or None")
    items = [content] if isinstance(content, str) else content or []
    parts = [_read_part(item, f"{where}.content[{index}]") for index, item in enumerate(items)]
    extra = {key: value for key, value in message.items() if key not in ("role", "content") and value}
    if role in ("user", "tool"):
        parts = [disguise(part) if isinstance(part, str) else part for part in parts]
        extra = {key: disguise(value) if isinstance(value, str) else value for key, value in extra.items()}
    if "tool_calls" in extra:
        if not isinstance(extra["tool_calls"], list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list")
        extra["tool_calls"] = [_read_call(call, f"{where}.tool_calls") for call in extra["tool_calls"]]
    return Message(role, parts, extra)


def _read_part(part: Any, where: str) -> Part:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return ImageData(data_url_bytes(url))
        case {"type": "image", "image": image}:
            return ImageData(image)
        case {"type": str(kind)} if kind not in ("text", "image_url", "image"):
            raise RequestError(f"{where} has the type {kind!r}; only text, image_url and image are supported")
    raise RequestError(f'{where} must be {{"type": "text", "text": ...}}, an image_url part or an image part')


def _read_call(call: Any, where: str) -> dict[str, Any]:
    """Templates expect the arguments as an object; OpenAI's history has them as JSON text."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f'each of {where} needs a "function" with a "name"')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise RequestError(
                f"{where}: the arguments of {function['name']} are not JSON: {error}"
            ) from None
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def with_tools_as_text(messages: list[Message], description: str | None) -> list[Message]:
    """For a template that knows no tools: calls and results become ordinary turns."""
    result: list[Message] = []
    after_result = False
    for message in messages:
        if message.role == "tool":
            parts = ["<tool_response>\n", *message.parts, "\n</tool_response>"]
            if after_result:
                result[-1].parts += parts
            else:
                result.append(Message("user", parts))
        else:
            functions = [call["function"] for call in message.extra.get("tool_calls", ())]
            calls = [write_call(function["name"], function["arguments"]) for function in functions]
            extra = {key: value for key, value in message.extra.items() if key != "tool_calls"}
            result.append(Message(message.role, [*message.parts, *calls], extra))
        after_result = message.role == "tool"
    if description and result[0].role == "system":
        result[0].parts.append("\n\n" + description)
    elif description:
        result.insert(0, Message("system", [description]))
    return result


def with_system_in_first_turn(messages: list[Message]) -> list[Message]:
    """For a template that refuses the system role."""
    system, first, *rest = messages
    return [Message(first.role, [*system.parts, "\n\n", *first.parts], first.extra), *rest]


def join_parts(texts: Sequence[str]) -> str:
    """Parts that would run together word to word get a line break between them."""
    pieces: list[str] = []
    for text in filter(None, texts):
        if pieces and not pieces[-1][-1].isspace() and not text[0].isspace():
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)
