"""The routes."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any

import orjson
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from threaded_engine import AsyncEngine, ConfigError, EngineConfig, EngineError

from .answering import Answer
from .errors import ApiError, json_response
from .exchange import Exchange, Job
from .fields import Fields
from .guards import BrowserGuard, KeyGuard, Policy
from .monitoring import CountReplies, Monitor
from .protocols.chat import ChatCompletion, read_chat
from .protocols.completions import Completion
from .protocols.messages import Message
from .protocols.responses import ModelResponse
from .remote_images import fetch_images

MAX_BODY_BYTES = 64 << 20
_PROTOCOLS: dict[str, Callable[[Fields], Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": ModelResponse,
    "/v1/messages": Message,
}


class Service:
    def __init__(self, engine: AsyncEngine, policy: Policy) -> None:
        self._engine, self._policy, self._monitor = engine, policy, Monitor()
        self._created = int(time.time())
        self.started = False  # the first load has ended

    def app(self) -> Starlette:
        routes = [
            *(Route(path, self._generate, methods=["POST"]) for path in _PROTOCOLS),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/health", self._health),
            Route("/metrics", self._prometheus),
            Route("/admin/config", self._config, methods=["GET", "PUT"]),
            Route("/admin/unload", self._unload, methods=["POST"]),
            Route("/admin/reset", self._reset, methods=["POST"]),
            Route("/admin/metrics", self._metrics),
        ]
        middleware = [
            Middleware(CountReplies, self._monitor, frozenset(route.path for route in routes)),
            Middleware(BrowserGuard, self._policy),
            Middleware(CORSMiddleware, self._policy.origins, allow_methods=["*"], allow_headers=["*"]),
            Middleware(KeyGuard, self._policy),
        ]
        expected = (ApiError, EngineError, HTTPException, ClientDisconnect, Exception)
        return Starlette(
            routes=routes, middleware=middleware, exception_handlers=dict.fromkeys(expected, _on_error)
        )

    async def _read(self, request: Request, protocol: Callable[[Fields], Exchange]) -> Exchange:
        body = await _read_body(request)
        exchange = await asyncio.to_thread(lambda: protocol(Fields.parse(body)))
        await self._complete(exchange.job)
        return exchange

    async def _complete(self, job: Job) -> None:
        if not self.started:
            raise ApiError(503, "the model is loading; try again when /health says ready", code="not_ready")
        if job.remote_images:
            await fetch_images(job.remote_images, self._policy.image_hosts)

    async def _generate(self, request: Request) -> Response:
        return Answer(self._engine, await self._read(request, _PROTOCOLS[request.scope["path"]]))

    async def _count_tokens(self, request: Request) -> Response:
        exchange = await self._read(request, functools.partial(Message, counting=True))
        return json_response({"input_tokens": len(await self._engine.tokenize(exchange.job.prompts[0]))})

    async def _tokenize(self, request: Request) -> Response:
        job = await asyncio.to_thread(_read_tokenize, await _read_body(request))
        await self._complete(job)
        tokens = await self._engine.tokenize(job.prompts[0])
        context = (await self._engine.get_complete_engine_config()).max_single_sequence_length
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": context})

    async def _models(self, request: Request) -> Response:
        try:
            config = await self._engine.get_complete_engine_config()
        except EngineError:
            if request.path_params:
                raise ApiError(404, "no model is loaded", code="model_not_found") from None
            return json_response({"object": "list", "data": []})
        model = {
            "id": config.model,
            "object": "model",
            "created": self._created,
            "owned_by": "threaded-engine",
        }
        model["max_model_len"] = config.max_single_sequence_length
        return json_response(model if request.path_params else {"object": "list", "data": [model]})

    async def _engine_metrics(self) -> dict[str, Any]:
        return await self._engine.metrics() | ({} if self.started else {"state": "loading"})

    async def _health(self, request: Request) -> Response:
        state = (await self._engine_metrics())["state"]
        return json_response({"status": state}, 200 if state in ("ready", "sleeping") else 503)

    async def _prometheus(self, request: Request) -> Response:
        return Response(self._monitor.render(await self._engine_metrics()), media_type=CONTENT_TYPE_LATEST)

    async def _metrics(self, request: Request) -> Response:
        return json_response(await self._engine_metrics())

    async def _config(self, request: Request) -> Response:
        complete = request.query_params.get("complete", "false").lower()
        if complete not in ("true", "false", "1", "0"):
            raise ApiError(400, "complete must be true or false", param="complete")
        if request.method == "PUT":
            await self._engine.reload(
                await asyncio.to_thread(EngineConfig.from_json, await _read_body(request))
            )
        read = (
            self._engine.get_complete_engine_config
            if complete in ("true", "1")
            else self._engine.get_engine_config
        )
        try:
            return json_response(orjson.Fragment((await read()).asjson()))
        except ConfigError:
            raise ApiError(503, "no config is in force; PUT one to /admin/config", code="not_ready") from None

    async def _unload(self, request: Request) -> Response:
        await self._engine.unload()
        return json_response({"status": "unloaded"})

    async def _reset(self, request: Request) -> Response:
        await self._engine.reset()
        return json_response({"status": (await self._engine_metrics())["state"]})


def _read_tokenize(data: bytes) -> Job:
    body, job = Fields.parse(data), Job()
    body.take("model", str)
    prompt = body.take("prompt", str)
    job.prompts = [read_chat(body, job) if prompt is None else prompt]
    body.one_of("add_special_tokens", prompt is not None)  # a chat's come from its template
    body.one_of("return_token_strs", False)
    body.finish()
    return job


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, "the body is larger than the limit of 64 MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError | EngineError):
        problem = ApiError.of(error)
    elif isinstance(error, HTTPException):
        problem = ApiError(error.status_code, error.detail)
    elif isinstance(error, ClientDisconnect):
        problem = ApiError(400, "the client hung up")
    else:
        problem = ApiError(500, "the server met an error; its log has the details")
    return problem.response(request.scope["path"])
