"""Renders a chat through a model's Jinja template."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import jinja2

from ..errors import ConfigError, RequestError, describe
from .messages import Message, join_parts, with_system_in_first_turn

_RESERVED = {"messages", "conversations", "tools", "chat_template", "return_assistant_tokens_mask"}


class ChatTemplate:
    """`image_placeholder` is given for a vision model."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any], image_placeholder: str | None) -> None:
        self.source, self._special_tokens, self._placeholder = source, special_tokens, image_placeholder
        self._takes_parts = image_placeholder is not None and bool(re.search(r"""["']image["']""", source))

    def check_syntax(self) -> None:
        try:
            self._run([])
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"chat_template is not valid Jinja: line {error.lineno}: {error.message}"
            ) from None

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, options: Mapping[str, Any]
    ) -> str:
        for key in _RESERVED & options.keys():
            raise RequestError(f"template_kwargs cannot set {key!r}")
        variables = {
            **self._special_tokens,
            "add_generation_prompt": not options.get("continue_final_message"),
        }
        try:
            conversation = [self._for_template(message) for message in messages]
            return self._run([conversation], tools=tools, **variables | dict(options))[0]
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            if "system" in str(error).lower() and [m.role for m in messages[:2]] == ["system", "user"]:
                return self.render(with_system_in_first_turn(messages), tools, options)
            raise RequestError(f"the chat template refused the messages: {describe(error)}") from None

    def _run(self, conversations: list[list[dict[str, Any]]], **variables: Any) -> list[str]:
        # Imported late: it takes a second, which belongs to a load and not to create().
        from transformers.utils.chat_template_utils import render_jinja_template

        return render_jinja_template(conversations, chat_template=self.source, **variables)[0]

    def _for_template(self, message: Message) -> dict[str, Any]:
        parts: list[dict[str, Any]] = []
        for is_text, run in itertools.groupby(message.parts or [""], lambda part: isinstance(part, str)):
            if is_text:
                parts.append({"type": "text", "text": join_parts(list(map(str, run)))})
            else:
                parts += [{"type": "image"} for _ in run]
        content = (
            parts
            if self._takes_parts
            else "".join(part.get("text", self._placeholder or "") for part in parts)
        )
        return {**message.extra, "role": message.role, "content": content}
