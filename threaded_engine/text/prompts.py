"""Builds the token ids and image spans of a request's inputs."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..contracts.backend import (
    Checkpoint,
    ImageProcessor,
    ImageSpan,
    ProcessedImage,
    TokenizedPrompt,
    ToolFormat,
)
from ..contracts.request import ChatData, Data, ImageData, TextData, TokenData
from ..errors import RequestError
from .fill_in import fill_in
from .images import decode_image
from .messages import read_messages, with_tools_as_text
from .reply import ReplyFormat
from .template import ChatTemplate
from .tokenizer import Tokenizer
from .tools import JSON_FORMAT, describe_tools, read_toolset

_THINK_MARKERS = [
    ("<think>", "</think>"),
    ("<longcat_think>", "</longcat_think>"),
    ("<|think:start|>", "<|think:end|>"),
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
]
_QUICK_CHARACTERS = 200_000  # text up to this long is counted exactly, even if it cannot fit


def too_long(length: int | str, context: int) -> RequestError:
    return RequestError(
        f"the prompt has {length} tokens, but the context is {context} tokens, answer included; shorten it",
        code="context_length_exceeded",
    )


@dataclass(frozen=True)
class _Dialect:
    """One chat template, and what follows from it."""

    template: ChatTemplate
    disguise: Callable[[str], str]
    placeholder: str | None
    tool_format: ToolFormat | None  # None if the template knows no tools


class PromptBuilder:
    """Thread-safe."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        templates: Mapping[str, str],
        find_tool_format: Callable[[str], ToolFormat | None],
        processor: ImageProcessor | None,
    ) -> None:
        self._checkpoint, self._tokenizer, self._processor = checkpoint, tokenizer, processor
        self._dialects = {}
        for name, source in templates.items():
            known = processor.placeholders if processor else ()
            placeholder = next((text for text in known if text in source), known[0] if known else None)
            template = ChatTemplate(source, tokenizer.special_tokens, placeholder)
            template.check_syntax()
            tool_format = find_tool_format(source) if re.search(r"\btools\b", source) else None
            self._dialects[name] = _Dialect(template, tokenizer.disguiser(source), placeholder, tool_format)
        known_markers = [
            markers
            for markers in _THINK_MARKERS
            if tokenizer.backend.token_to_id(markers[1]) is not None
            or any(marker in source for source in templates.values() for marker in markers)
        ]
        self.thinks = bool(known_markers)
        self._think_markers = (known_markers or _THINK_MARKERS)[0]

    def build(self, inputs: Sequence[Data], context: int | None) -> tuple[TokenizedPrompt, ReplyFormat]:
        """With a `context`, a prompt that leaves no room in it is refused."""
        if isinstance(inputs[0], ChatData):
            ids, images, form = self._chat(inputs[0], context)
        elif isinstance(inputs[0], TextData) and inputs[0].suffix:
            self._refuse_if_hopeless(inputs[0].text + inputs[0].suffix, context)
            ids, ends = fill_in(self._tokenizer, inputs[0].text, inputs[0].suffix)
            images, form = [], ReplyFormat(end_token_ids=ends)
        else:
            (ids, images), form = self._raw(inputs, context), ReplyFormat()
        if context is not None and len(ids) >= context:
            raise too_long(len(ids), context)
        if max(ids, default=0) >= self._checkpoint.vocab_size:
            raise RequestError(
                f"token id {max(ids)} is outside the vocabulary of {self._checkpoint.vocab_size}"
            )
        return TokenizedPrompt(ids, self._locate(images, ids)), form

    def _raw(self, inputs: Sequence[Data], context: int | None) -> tuple[list[int], list[ProcessedImage]]:
        ids: list[int] = []
        images = self._process([item for item in inputs if isinstance(item, ImageData)], context)
        opener, closer = (self._processor.opener, self._processor.closer) if self._processor else ("", "")
        image_texts = (opener + image.text + closer for image in images)
        for are_ids, run in itertools.groupby(inputs, lambda item: isinstance(item, TokenData)):
            if are_ids:
                ids += [token for item in run if isinstance(item, TokenData) for token in item.token_ids]
            elif text := "".join(
                item.text if isinstance(item, TextData) else next(image_texts) for item in run
            ):
                self._refuse_if_hopeless(text, context)
                ids += self._tokenizer.encode(text, starts_prompt=not ids)
        return ids, images

    def _chat(
        self, chat: ChatData, context: int | None
    ) -> tuple[list[int], list[ProcessedImage], ReplyFormat]:
        toolset = read_toolset(chat.tools, chat.tool_choice)
        dialect = (toolset and self._dialects.get("tool_use")) or self._dialects.get("default")
        if dialect is None:
            raise RequestError(
                f"{self._checkpoint.name} has no chat template; send raw text, or set chat_template"
            )
        messages = read_messages(chat.messages, dialect.disguise)
        tools: list[dict[str, Any]] | None = toolset.tools if toolset else None
        if dialect.tool_format is None:
            messages, tools = with_tools_as_text(messages, describe_tools(tools) if tools else None), None
        parts = [part for message in messages for part in message.parts]
        images = self._process([part for part in parts if isinstance(part, ImageData)], context)
        text = dialect.template.render(messages, tools, chat.template_kwargs or {})
        if images:
            text = _put_images(text, str(dialect.placeholder), images)
        self._refuse_if_hopeless(text, context)
        form = ReplyFormat(
            think_markers=self._think_markers,
            starts_thinking=text.rstrip().endswith(self._think_markers[0]),
            toolset=toolset,
            tool_format=(dialect.tool_format or JSON_FORMAT) if toolset else None,
        )
        return self._tokenizer.encode_disguised(text), images, form

    def _refuse_if_hopeless(self, text: str, context: int | None) -> None:
        """Tokenising megabytes takes seconds, and their length alone can settle it."""
        if context is not None and len(text) > _QUICK_CHARACTERS:
            least = len(text) // self._tokenizer.longest_token
            if least >= context:
                raise too_long(f"{len(text)} characters, so at least {least}", context)

    def _process(self, sources: list[ImageData], context: int | None) -> list[ProcessedImage]:
        images: list[ProcessedImage] = []
        for source in sources:
            if self._processor is None:
                raise RequestError(
                    f"{self._checkpoint.name} is a text model and takes no image; load a vision model"
                )
            images.append(self._processor.process(decode_image(source.image)))
            if context is not None and (least := sum(image.token_count for image in images)) >= context:
                raise too_long(f"at least {least}", context)
        return images

    def _locate(self, images: list[ProcessedImage], ids: list[int]) -> tuple[ImageSpan, ...]:
        if not images or not self._processor:
            return ()
        positions = [position for position, token in enumerate(ids) if token == self._processor.token_id]
        if len(positions) != sum(image.token_count for image in images):
            raise RequestError("the prompt has image tokens of its own beside its images; remove them")
        ends = itertools.accumulate(image.token_count for image in images)
        return tuple(
            ImageSpan(positions[end - image.token_count], positions[end - 1] + 1, image)
            for image, end in zip(images, ends, strict=True)
        )


def _put_images(text: str, placeholder: str, images: list[ProcessedImage]) -> str:
    first, *rest = text.split(placeholder)
    if len(rest) != len(images):
        raise RequestError(
            f"the chat has {len(images)} image(s), but its template wrote {placeholder} {len(rest)} time(s); "
            "put images in user messages"
        )
    return first + "".join(image.text + after for image, after in zip(images, rest, strict=True))
