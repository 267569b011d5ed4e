"""An AsyncEngine behind Engine's interface, so that one test serves both."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator

from threaded_engine import AsyncEngine


class BlockingAsyncEngine:
    def __init__(self, *arguments, **keywords):
        self._engine, self._loop = AsyncEngine(*arguments, **keywords), asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.wait(self._engine.__aenter__())

    def wait(self, awaitable):
        async def result():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(result(), self._loop).result()

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            result = getattr(self._engine, name)(*arguments, **keywords)
            assert inspect.isawaitable(result) or isinstance(result, AsyncIterator)
            return self.wait(result) if inspect.isawaitable(result) else _Iterator(result, self.wait)

        return call

    def close(self):
        if not self._loop.is_closed():
            self.wait(self._engine.close())
            self.wait(self._loop.shutdown_asyncgens())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


class _Iterator:
    def __init__(self, items, wait):
        self._items, self._wait = items, wait

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._wait(anext(self._items))
        except StopAsyncIteration:
            raise StopIteration from None

    def cancel(self):
        self._items.cancel()

    def close(self):
        self._wait(self._items.aclose())
