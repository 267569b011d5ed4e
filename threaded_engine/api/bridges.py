"""Between an event loop and what blocks: calls to threads, callbacks from them, and iterables."""

import asyncio
import inspect
import logging
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

logger = logging.getLogger("threaded_engine")

T = TypeVar("T")

_END: Any = object()


async def in_thread(call: Callable[[], T]) -> T:
    return await asyncio.wrap_future(on_new_thread(call))


def on_new_thread(call: Callable[[], T]) -> Future[T]:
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


def on_this_loop(callback: Callable[[T], object], *, wait: bool = False) -> Callable[[T], None]:
    """A function for other threads, which runs the callback here. It may be a coroutine function."""
    loop = asyncio.get_running_loop()

    async def call(argument: T) -> None:
        try:
            if inspect.isawaitable(result := callback(argument)):
                await result
        except Exception:
            logger.exception("the host's callback raised; the engine goes on")

    def forward(argument: T) -> None:
        if not loop.is_closed():
            called = asyncio.run_coroutine_threadsafe(call(argument), loop)
            if wait:
                called.result()

    return forward


class Lookahead(Generic[T]):
    """An iterable's next item as a task, so that several can be awaited at once and none is lost."""

    def __init__(self, items: Iterable[T] | AsyncIterable[T]) -> None:
        self._items = aiter(items if isinstance(items, AsyncIterable) else _each_of(items))
        self._next: asyncio.Future[T] | None = None

    def coming(self) -> asyncio.Future[T]:
        self._next = self._next or asyncio.ensure_future(anext(self._items, _END))
        return self._next

    @property
    def exhausted(self) -> bool:
        """Raises what the iterable raised."""
        return bool(self._next and self._next.done() and self._next.result() is _END)

    @property
    def ready(self) -> bool:
        return bool(self._next and self._next.done() and not self.exhausted)

    def take(self) -> T:
        arrived, self._next = self.coming(), None
        return arrived.result()

    def close(self) -> None:
        if self._next:
            self._next.cancel()


async def _each_of(items: Iterable[T]) -> AsyncGenerator[T, None]:
    for item in items:
        yield item
