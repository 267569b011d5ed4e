"""What a repair is, and what they share."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

from ..conversation import Conversation
from ..messages import Message, Part

Repair: TypeAlias = Callable[[Conversation], Conversation]

Messages: TypeAlias = list[Message]


def of_messages(change: Callable[[Messages], Messages | Iterator[Message]]) -> Repair:
    return lambda chat: replace(chat, messages=list(change(chat.messages)))


def merged(messages: Messages) -> Message:
    """One message, in the role of the last."""
    parts: list[Part] = []
    extra = {}
    for message in messages:
        if any(message.parts):
            parts += ["\n\n", *message.parts] if parts else message.parts
        extra.update(message.extra)
    return Message(messages[-1].role, parts, [call for message in messages for call in message.calls], extra)


def runs(messages: Messages) -> Iterator[tuple[str, Messages]]:
    return ((role, list(run)) for role, run in itertools.groupby(messages, lambda message: message.role))
