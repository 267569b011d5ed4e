"""Ways to say the same to a template that cannot take a conversation as it is. None loses any of it."""

import datetime
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

from .conversation import Conversation
from .messages import THOUGHT_KEYS, Message, Part

Repair: TypeAlias = Callable[[Conversation], Conversation]

_Messages: TypeAlias = list[Message]


def _of_messages(change: Callable[[_Messages], _Messages | Iterator[Message]]) -> Repair:
    return lambda chat: replace(chat, messages=list(change(chat.messages)))


def _merged(messages: _Messages) -> Message:
    """One message, in the role of the last."""
    parts: list[Part] = []
    extra = {}
    for message in messages:
        if any(message.parts):
            parts += ["\n\n", *message.parts] if parts else message.parts
        extra.update(message.extra)
    return Message(messages[-1].role, parts, [call for message in messages for call in message.calls], extra)


def _runs(messages: _Messages) -> Iterator[tuple[str, _Messages]]:
    return ((role, list(run)) for role, run in itertools.groupby(messages, lambda message: message.role))


def _merging(merged_role: str) -> Repair:
    return _of_messages(
        lambda messages: (
            message
            for role, run in _runs(messages)
            for message in ([_merged(run)] if role == merged_role else run)
        )
    )


def _listing(role: str) -> Repair:
    return lambda chat: replace(chat, listed_roles=chat.listed_roles | {role})


def _opening(messages: _Messages) -> int:
    """How many system messages begin the chat."""
    return next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))


merge_systems, merge_users, merge_assistants = map(_merging, ("system", "user", "assistant"))
list_system, list_user, list_assistant, list_result = map(_listing, ("system", "user", "assistant", "tool"))


# Tools.


def describe_tools(chat: Conversation) -> Conversation:
    if not chat.tools:
        return chat
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
    example = chat.chat_format.write([("<function name>", {"<parameter>": "<value>"})])
    note = Message(
        "system", [f"You can call these functions:\n{listing}\n\nTo call one, reply with:\n{example}"]
    )
    first, *rest = chat.messages
    opening = [_merged([first, note])] if first.role == "system" else [note, first]
    return replace(chat, messages=opening + rest, tools=None)


def complete_tools(chat: Conversation) -> Conversation:
    """Gives a function the keys that it may leave out."""
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = []
    for tool in chat.tools or ():
        missing = {key: value for key, value in blank.items() if not tool["function"].get(key)}
        tools.append({"type": "function", **tool, "function": tool["function"] | missing})
    return replace(chat, tools=tools or chat.tools)


def list_no_tools(chat: Conversation) -> Conversation:
    return replace(chat, tools=chat.tools or [])


def give_older_variables(chat: Conversation) -> Conversation:
    """From before transformers had `tools` and `strftime_now`."""
    functions = json.dumps([tool["function"] for tool in chat.tools or ()], ensure_ascii=False)
    return replace(chat, variables={"functions": functions, "datetime": str(datetime.date.today())})


# Calls and results.


def arguments_as_text(chat: Conversation) -> Conversation:
    return replace(chat, arguments_as_text=True)


def calls_as_text(chat: Conversation) -> Conversation:
    def written(message: Message) -> Message:
        calls = chat.chat_format.write([(call.name, call.arguments) for call in message.calls])
        return replace(message, parts=[*message.parts, calls], calls=[])

    return replace(chat, messages=[written(each) if each.calls else each for each in chat.messages])


def _as_user(results: _Messages) -> Message:
    return Message(
        "user", [p for each in results for p in ("<tool_response>\n", *each.parts, "\n</tool_response>")]
    )


@_of_messages
def results_as_text(messages: _Messages) -> Iterator[Message]:
    for role, run in _runs(messages):
        yield from [_as_user(run)] if role == "tool" else run


@_of_messages
def stray_results_as_text(messages: _Messages) -> Iterator[Message]:
    """A client that trims its history may keep a result and drop the call."""
    called = False
    for role, run in _runs(messages):
        yield from [_as_user(run)] if role == "tool" and not called else run
        called = bool(run[-1].calls)


@_of_messages
def name_results(messages: _Messages) -> Iterator[Message]:
    names: dict[str, str] = {}
    for message in messages:
        names |= {call.id: call.name for call in message.calls}
        name = names.get(str(message.extra.get("tool_call_id")))
        yield replace(message, extra={"name": name, **message.extra}) if name else message


@_of_messages
def shorten_ids(messages: _Messages) -> Iterator[Message]:
    """To Mistral's nine letters and digits, alike in every turn, so that the prefix stays cached."""

    def short(given: str) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", given)
        return given if fits else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    for message in messages:
        answers = (
            {"tool_call_id": short(str(message.extra.get("tool_call_id")))} if message.role == "tool" else {}
        )
        calls = [replace(call, id=short(call.id)) for call in message.calls]
        yield replace(message, calls=calls, extra=message.extra | answers)


@_of_messages
def one_call_a_turn(messages: _Messages) -> Iterator[Message]:
    """Each later call moves to just before its result."""
    waiting: dict[object, Message] = {}
    for at, message in enumerate(messages):
        if message.role != "tool":
            yield from waiting.values()
            waiting = {}
        elif call := waiting.pop(str(message.extra.get("tool_call_id")), None):
            yield call
        elif waiting and not messages[at - 1].calls:  # by its id it answers none of them, so go by order
            yield waiting.pop(next(iter(waiting)))
        if len(message.calls) > 1:
            following = messages[at + 1].extra.get("tool_call_id") if at + 1 < len(messages) else None
            first, *later = sorted(message.calls, key=lambda call: call.id != following)
            for index, each in enumerate(later):
                waiting[index if each.id in waiting else each.id] = Message("assistant", [], [each])
            message = replace(message, calls=[first])
        yield message
    yield from waiting.values()


def _text_before_calls(*between: Message) -> Repair:
    def split(messages: _Messages) -> Iterator[Message]:
        for message in messages:
            if message.calls and any(str(part).strip() for part in message.parts):
                yield from (Message("assistant", message.parts), *between)
            yield replace(message, parts=[]) if message.calls else message

    return _of_messages(split)


text_before_calls = _text_before_calls()
text_a_turn_before_calls = _text_before_calls(Message("user", []))


# Roles, and their order.


@_of_messages
def later_systems_as_user(messages: _Messages) -> Iterator[Message]:
    """Each stays where it is, but for one among calls and their results, which waits until after them."""
    opening = _opening(messages)
    yield from messages[:opening]
    held: _Messages = []
    for message in messages[opening:]:
        if message.role == "system":
            held.append(replace(message, role="user"))
            continue
        if message.role != "tool":
            yield from held
            held = []
        yield message
    yield from held


@_of_messages
def system_in_first_turn(messages: _Messages) -> _Messages:
    opening = _opening(messages)
    end = opening + (opening < len(messages) and messages[opening].role == "user")
    return [replace(_merged(messages[:end]), role="user"), *messages[end:]] if opening else messages


@_of_messages
def system_in_last_question(messages: _Messages) -> _Messages:
    """For a template that puts it there itself, but only if that ends the chat."""
    opening, asked = _opening(messages), [at for at, message in enumerate(messages) if message.role == "user"]
    if not opening or not asked or messages[-1].role == "user":
        return messages
    question = _merged([*messages[:opening], messages[asked[-1]]])
    return [*messages[opening : asked[-1]], question, *messages[asked[-1] + 1 :]]


@_of_messages
def begin_with_user(messages: _Messages) -> _Messages:
    opening = _opening(messages)
    if opening < len(messages) and messages[opening].role == "user":
        return messages
    return [*messages[:opening], Message("user", []), *messages[opening:]]


def have_a_user(chat: Conversation) -> Conversation:
    return chat if any(message.role == "user" for message in chat.messages) else begin_with_user(chat)


@_of_messages
def answer_results(messages: _Messages) -> Iterator[Message]:
    """An empty turn of the assistant between a result and the user."""
    for before, message in zip([None, *messages], messages, strict=False):
        if before and (before.role, message.role) == ("tool", "user"):
            yield Message("assistant", [])
        yield message


@_of_messages
def fill_empty_answers(messages: _Messages) -> Iterator[Message]:
    for message in messages:
        empty = message.role == "assistant" and not message.calls and not any(message.parts)
        yield replace(message, parts=[" "]) if empty else message


@_of_messages
def give_empty_thoughts(messages: _Messages) -> Iterator[Message]:
    for message in messages:
        lacks = message.role == "assistant" and not message.extra.keys() & THOUGHT_KEYS
        yield replace(message, extra={**message.extra, "reasoning_content": ""}) if lacks else message


@_of_messages
def images_in_user_turns(messages: _Messages) -> Iterator[Message]:
    """Those of other roles are shown by the user, as soon after as the user can speak."""
    held: list[Part] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message.role == "user":
            yield replace(message, parts=held + message.parts)
            held = []
            continue
        held += [part for part in message.parts if not isinstance(part, str)]
        yield replace(message, parts=[part for part in message.parts if isinstance(part, str)])
        if held and not (following and following.role != "assistant"):
            yield Message("user", held)
            held = []


# An earlier one may make work for a later one, and never the other way round.
IN_ORDER: list[Repair] = [
    *(describe_tools, complete_tools, list_no_tools, give_older_variables),
    *(later_systems_as_user, images_in_user_turns, merge_assistants, stray_results_as_text),
    *(text_before_calls, text_a_turn_before_calls, one_call_a_turn, name_results, shorten_ids),
    *(arguments_as_text, calls_as_text, results_as_text),
    *(
        merge_systems,
        system_in_first_turn,
        begin_with_user,
        have_a_user,
        merge_users,
        system_in_last_question,
    ),
    *(
        answer_results,
        fill_empty_answers,
        give_empty_thoughts,
        list_system,
        list_user,
        list_assistant,
        list_result,
    ),
]
