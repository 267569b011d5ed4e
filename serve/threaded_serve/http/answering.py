"""Runs one exchange against the engine, and stops the work if the client hangs up."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from threaded_engine import AsyncEngine, EngineError, RequestOutput

from .errors import ApiError, json_response
from .exchange import Exchange, server_sent

KEEP_ALIVE_SECONDS = 2.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

Outputs = AsyncGenerator[tuple[int, RequestOutput], None]


class Answer(Response):
    def __init__(self, engine: AsyncEngine, exchange: Exchange) -> None:
        self._engine, self._exchange = engine, exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(self._answer(scope, receive, send))
        hanging_up = asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hanging_up.cancel()
            answering.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await answering

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, job = self._exchange, self._exchange.job
        try:
            async with contextlib.aclosing(
                await self._engine.submit(job.prompts, **job.generation)
            ) as outputs:
                if job.stream:
                    return await self._stream(outputs, send)
                async for index, output in outputs:
                    list(exchange.feed(index, self._vetted(output)))
            response = await asyncio.to_thread(lambda: json_response(exchange.result()))
        except (EngineError, ApiError) as error:
            response = ApiError.of(error).response(scope["path"])
        return await response(scope, receive, send)

    async def _stream(self, outputs: Outputs, send: Send) -> None:
        """While `send` waits for a slow reader, the engine merges its outputs."""
        exchange, quiet = self._exchange, True

        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            nonlocal quiet
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if quiet:
                    await write(b": keep-alive\n\n")
                quiet = True

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeping_alive = asyncio.ensure_future(keep_alive())
        try:
            async for index, output in outputs:
                if body := b"".join(map(server_sent, exchange.feed(index, self._vetted(output)))):
                    quiet = False
                    await write(body)
            last = b"".join(map(server_sent, exchange.end()))
        except (EngineError, ApiError) as error:
            last = server_sent(exchange.failure(ApiError.of(error)))
        finally:
            keeping_alive.cancel()
        await write(last, more=False)

    def _vetted(self, output: RequestOutput) -> RequestOutput:
        if output.finish_reason == "abort":
            raise ApiError(503, "the request was aborted by an unload, a reset or a shutdown", code="aborted")
        if self._exchange.job.one_call and len(output.tool_calls) > 1:
            first_is_new = len(output.new_tool_calls) == len(output.tool_calls)
            first = output.tool_calls[:1]
            return dataclasses.replace(output, tool_calls=first, new_tool_calls=first if first_is_new else [])
        return output


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
