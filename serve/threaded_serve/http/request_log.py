"""One line in the log for each request, and the id by which its client can find it."""

import json
import logging
import re
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from threaded_engine import RequestOutput

from .exchange import new_id

logger = logging.getLogger("threaded_engine.serve")

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's and Anthropic's
_HUNG_UP = 499  # nginx's status for a client that left before any was sent
_LONGEST_TEXT = 300
_PLAIN = re.compile(r"[\w./:,@+-]+", re.ASCII)


class _Tokens(NamedTuple):
    prompt: int
    cached: int
    generated: int


@dataclass
class Record:
    """What is known of a request. Its route fills in what the reply's status does not say."""

    id: str = field(default_factory=lambda: new_id("req_"))
    status: int = _HUNG_UP
    model: str | None = None
    error: str | None = None
    began: float = field(default_factory=time.perf_counter)
    _first_token: float | None = None
    _tokens: dict[tuple[int, int], _Tokens] = field(default_factory=dict)  # by prompt and choice
    _finishes: set[str] = field(default_factory=set)

    @staticmethod
    def of(scope: Scope) -> "Record":
        return scope.setdefault("record", Record())

    def note(self, prompt_index: int, output: RequestOutput) -> None:
        self.model = self.model or output.model
        tokens = _Tokens(output.prompt_tokens, output.cached_tokens, output.completion_tokens)
        self._tokens[prompt_index, output.index] = tokens
        if output.completion_tokens and self._first_token is None:
            self._first_token = time.perf_counter()
        if output.finish_reason:
            self._finishes.add(output.finish_reason)

    def line(self, scope: Scope) -> str:
        prompts = {prompt: tokens for (prompt, _), tokens in self._tokens.items()}.values()
        fields = {
            "id": self.id,
            "client": scope["client"][0] if scope.get("client") else None,
            "model": self.model,
            "prompt_tokens": sum(tokens.prompt for tokens in prompts),
            "cached_tokens": sum(tokens.cached for tokens in prompts),
            "completion_tokens": sum(tokens.generated for tokens in self._tokens.values()),
            "finish": ",".join(sorted(self._finishes)) or None,
            "first_token": self._first_token and f"{self._first_token - self.began:.3f}s",
            "total": f"{time.perf_counter() - self.began:.3f}s",
            "error": self.error,
        }
        pairs = [
            f"{key}={_as_word(str(value))}"
            for key, value in fields.items()
            if value is not None and (self._tokens or not key.endswith("_tokens"))
        ]
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        return " ".join([now, _as_word(scope["method"]), _as_word(scope["path"]), str(self.status), *pairs])


def _as_word(text: str) -> str:
    """No text of a client's can end the line, pass for another field, or command a terminal."""
    text = text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."
    return text if _PLAIN.fullmatch(text) else json.dumps(text)


class RequestLog:
    """Goes around everything else, so that it sees each refusal and each 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, ended = Record.of(scope), False

        async def recording(message: Message) -> None:
            nonlocal ended
            if message["type"] == "http.response.start":
                record.status, headers = message["status"], MutableHeaders(raw=list(message["headers"]))
                headers.update(dict.fromkeys(ID_HEADERS, record.id))
                message = {**message, "headers": headers.raw}
            elif not message.get("more_body"):
                ended = True
                if record.status >= 400:
                    record.error = _error_in(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, receive, recording)
        finally:
            if not ended:
                record.error = "the client hung up"
            polled = record.status < 400 and _is_from_page(scope)
            logger.log(logging.DEBUG if polled else logging.INFO, "%s", record.line(scope))


def _error_in(body: bytes) -> str | None:
    try:
        return json.loads(body)["error"]["message"]
    except (ValueError, KeyError):  # from CORS, or /health
        return None


def _is_from_page(scope: Scope) -> bool:
    """The server's own page, which polls every second."""
    headers = Headers(scope=scope)
    referrer = headers.get("referer", "").partition("://")[2]
    return scope["method"] == "GET" and referrer.startswith(f"{headers.get('host')}/")
