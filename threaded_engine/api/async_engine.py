"""The asyncio convenience layer."""

import asyncio
import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from ..config.engine import EngineConfig
from ..contracts.output import RequestOutput
from ..contracts.request import Request
from ..contracts.trace import EventTraceRecorder
from ..errors import EngineError, RequestError
from . import session
from .collector import RequestOutputCollector
from .session import ConfigSource, OnResult, Prompt, Session

T = TypeVar("T")


class AsyncEngine:
    """Engine's methods under `await` and `async for`. Loads in `async with`, or `await start()`."""

    def __init__(
        self,
        config: ConfigSource,
        *,
        device: str = "auto",
        trace_recorder: EventTraceRecorder | None = None,
        **settings: Any,
    ) -> None:
        self._first = session.to_config(config, settings)
        self._device, self._trace_recorder = device, trace_recorder
        self._starting: Future[None] | None = None
        self._opened: Session | None = None
        self._closed = False

    @property
    def _session(self) -> Session:
        if self._opened is None:
            raise RequestError(
                "the engine has not started: use `async with`, or `await start()`", code="not_ready"
            )
        return self._opened

    async def start(self) -> None:
        """Return once the first config is in force."""
        self._starting = self._starting or _on_new_thread(self._open)
        await asyncio.wrap_future(self._starting)

    def _open(self) -> None:
        self._opened = opened = Session(self._device, self._trace_recorder)
        weakref.finalize(self, opened.stop).atexit = False
        opened.engine.start()
        if self._closed:
            opened.close()
        opened.engine.reload(self._first.asjson())

    async def generate(self, prompt: Prompt, **generation: Any) -> RequestOutput:
        return (await self.generate_batch([prompt], **session.one_choice(generation)))[0]

    async def generate_batch(self, prompts: Iterable[Prompt], **generation: Any) -> list[RequestOutput]:
        return session.final_outputs([pair async for pair in await self.submit(prompts, **generation)])

    async def stream(self, prompt: Prompt, **generation: Any) -> AsyncGenerator[RequestOutput, None]:
        """Yield outputs as they come. Leaving early, or cancelling, aborts the request."""
        async with contextlib.aclosing(await self.submit([prompt], **generation)) as pairs:
            async for _, output in pairs:
                yield output

    async def submit(
        self, prompts: Iterable[Prompt], **generation: Any
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Return once all prompts are accepted, for a host that must answer yes or no before it streams.

        The result yields (the prompt's index, an output). Closing it aborts what is still open.
        """
        pairs: Any = self._run(prompts, generation)
        await anext(pairs)
        return pairs

    async def _run(
        self, prompts: Iterable[Prompt], generation: dict[str, Any]
    ) -> AsyncGenerator[tuple[int, RequestOutput] | None, None]:
        opened, collector, left = self._session, RequestOutputCollector(), threading.Event()
        requests: list[Request] = []

        def add() -> None:
            requests.extend(session.to_requests(prompts, generation))
            try:
                opened.add(requests, collector.put)
            finally:
                if left.is_set():  # cancelled while this thread was tokenising
                    opened.leave(requests)

        try:
            await _in_thread(add)
            yield None
            unfinished = {request.request_id: index for index, request in enumerate(requests)}
            while unfinished:
                opened.birthplace.require()
                output = session.raise_if_failed(await collector.get())
                index = (
                    unfinished.pop(output.request_id) if output.finished else unfinished[output.request_id]
                )
                yield index, output
        finally:
            left.set()
            opened.leave(requests)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return await _in_thread(lambda: self._session.engine.tokenize(session.to_request(prompt, {})))

    async def reload(self, config: ConfigSource) -> None:
        await _in_thread(lambda: self._session.reload(config))

    async def watch(
        self, path: str | os.PathLike[str], on_result: OnResult | None = None
    ) -> Callable[[], None]:
        """As Engine.watch, but `on_result` runs on this event loop, and may be a coroutine function."""
        loop = asyncio.get_running_loop()

        async def report(error: EngineError | None) -> None:
            if on_result and inspect.isawaitable(result := on_result(error)):
                await result

        def forward(error: EngineError | None) -> None:
            if not loop.is_closed():
                asyncio.run_coroutine_threadsafe(report(error), loop).result()

        return await asyncio.to_thread(self._session.watch, path, forward)

    async def unload(self) -> None:
        await _in_thread(self._session.engine.unload)

    async def reset(self) -> None:
        await _in_thread(self._session.engine.reset)

    async def metrics(self) -> dict[str, Any]:
        if self._opened is None:
            return {"state": "loading" if self._starting and not self._starting.done() else "unloaded"}
        return self._opened.engine.metrics()

    async def get_engine_config(self) -> EngineConfig:
        return self._session.engine.get_engine_config()

    async def get_complete_engine_config(self) -> EngineConfig:
        return self._session.engine.get_complete_engine_config()

    async def close(self) -> None:
        self._closed = True
        if self._opened:
            await _in_thread(self._opened.close)

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(self.close)
            await self.start()
            on_failure.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


async def _in_thread(call: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_on_new_thread(call))


def _on_new_thread(call: Callable[[], T]) -> Future[T]:
    """For calls that may wait out a download or a large grammar: on the loop's executor, with its few
    threads, they would hold up other requests, the host's own work, and the end of `asyncio.run`."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # noqa: BLE001 - raised again in the task that waits
            future.set_exception(error)

    threading.Thread(target=run, name="threaded-engine-call", daemon=True).start()
    return future
