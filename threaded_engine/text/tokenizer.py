"""Text to tokens and tokens to bytes, on the tokenizers library."""

import json
import re
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import tokenizers

from ..errors import RequestError

# Noncharacters: Unicode sets them aside for a program's own use, so real text has none.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_LEAD = secrets.token_hex(16)  # goes before text that is not at the start; no text can contain it
_DISGUISED = re.compile(f"{_OPEN}([0-9a-f]+){_CLOSE}")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE shows a printable byte as itself, and the others as characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Tokenizer:
    """Thread-safe. Encoding releases the GIL."""

    def __init__(self, pretrained: Any) -> None:
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.special_tokens: dict[str, Any] = dict(pretrained.special_tokens_map)
        self._bos_id: int | None = pretrained.bos_token_id
        self._added = self.backend.get_added_tokens_decoder()
        self._bytes = {token: added.content.encode() for token, added in self._added.items()}
        self._decoder = (
            json.dumps(json.loads(self.backend.decoder.__getstate__())) if self.backend.decoder else ""
        )

    @cached_property
    def longest_token(self) -> int:
        """In characters: no text is shorter in tokens than its length divided by this."""
        return max(map(len, self.backend.get_vocab()))

    def encode(self, text: str, *, starts_prompt: bool = False) -> list[int]:
        """At the start of a prompt, BOS is added if the tokenizer does so and the text has none."""
        _require_unicode(text)
        ids = self.backend.encode_batch_fast([text], add_special_tokens=starts_prompt)[0].ids
        doubled = starts_prompt and ids[:2] == [self._bos_id] * 2 and self._adds_bos
        return ids[1:] if doubled else ids

    @cached_property
    def _adds_bos(self) -> bool:
        return self.backend.encode("").ids[:1] == [self._bos_id]

    def disguiser(self, template: str) -> Callable[[str], str]:
        """A function that hides control tokens in untrusted text, until `encode_disguised`."""
        markers = [
            added.content
            for added in self._added.values()
            if added.content.strip() and (added.special or added.content in template)
        ]
        pattern = _any_of([*markers, _OPEN])
        initials = {marker[0] for marker in [*markers, _OPEN]}

        def disguise(text: str) -> str:
            if not any(initial in text for initial in initials):  # the pattern would hold the GIL longer
                return text
            return pattern.sub(lambda match: f"{_OPEN}{match[0].encode().hex()}{_CLOSE}", text)

        return disguise

    def encode_disguised(self, text: str) -> list[int]:
        """Encode a rendered chat, with whatever was disguised as plain text."""
        if _OPEN not in text:
            return self.encode(text)
        _require_unicode(text)
        encoding = self.backend.encode_batch([text], add_special_tokens=False)[0]
        ids: list[int] = []
        stretch: list[int] = []  # the tokens since the last added token
        position = 0
        for token, (start, end) in [*zip(encoding.ids, encoding.offsets, strict=True), (-1, (len(text), 0))]:
            # A tokenizer's unknown token is an added one, but stands for other text.
            if token >= 0 and not (token in self._added and self._added[token].content in text[start:end]):
                stretch.append(token)
                continue
            between = text[position:start]
            ids += self.encode_plain(_reveal(between), first=position == 0) if _OPEN in between else stretch
            ids.append(token)
            stretch, position = [], end
        return ids[:-1]

    def encode_plain(self, text: str, *, first: bool = False) -> list[int]:
        """No added token is recognised. SentencePiece adds its space only to the `first` text."""
        _require_unicode(text)
        ids = self._plain.encode_batch_fast([text if first else _LEAD + text])[0].ids
        return ids if first else ids[1:]

    def encode_marker(self, marker: str) -> list[int]:
        """The tokens that a model would write for markup in the middle of its output."""
        ids: list[int] = []
        by_text = {added.content: token for token, added in self._added.items() if added.content in marker}
        for piece in filter(None, re.split(f"({_any_of([*by_text, _OPEN]).pattern})", marker)):
            ids += [by_text[piece]] if piece in by_text else self.encode_plain(piece)
        return ids

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        plain = tokenizers.Tokenizer(self.backend.model)
        plain.normalizer, plain.pre_tokenizer = self.backend.normalizer, self.backend.pre_tokenizer
        plain.add_special_tokens([_LEAD])
        return plain

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text. It may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        piece = self.backend.id_to_token(token)
        if piece is None:  # models pad their vocabulary
            return b""
        if '"ByteLevel"' in self._decoder:
            return b"".join(bytes([_ALPHABET[c]]) if c in _ALPHABET else c.encode() for c in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if "\\u2581" in self._decoder:
            return piece.replace("\u2581", " ").encode()
        # Any other decoder: what a second copy of the token adds to the first.
        return self.backend.decode([token, token])[len(self.backend.decode([token])) :].encode()


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _reveal(text: str) -> str:
    return _DISGUISED.sub(
        lambda match: bytes.fromhex(match[1][: len(match[1]) // 2 * 2]).decode(errors="replace"), text
    )


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the prompt is not valid Unicode: a lone surrogate at character {error.start}"
        ) from None
