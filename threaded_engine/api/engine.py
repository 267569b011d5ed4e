"""The blocking convenience layer."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any, Self

from ..config.engine import EngineConfig
from ..contracts.output import RequestOutput, Unread
from ..contracts.request import Request
from ..contracts.signals import Bell
from ..contracts.trace import EventTraceRecorder
from . import session
from .session import ConfigSource, OnResult, Prompt, Session


class Engine:
    """Ready when the constructor returns, and safe to share between threads.

    `config` is a model id or folder, a config file, a dict or an EngineConfig; `settings` override
    its keys. A prompt is raw text, a list of messages or a list of `...Data`. `generation` holds
    the fields of GenerationConfig, and `priority`.
    """

    def __init__(
        self,
        config: ConfigSource,
        *,
        device: str = "auto",
        trace_recorder: EventTraceRecorder | None = None,
        **settings: Any,
    ) -> None:
        first = session.to_config(config, settings)
        self._session = Session(device, trace_recorder)
        try:
            weakref.finalize(self, self._session.stop).atexit = False
            self._session.engine.start()
            self._session.engine.reload(first.asjson())
        except BaseException:
            self.close()
            raise

    def generate(self, prompt: Prompt, **generation: Any) -> RequestOutput:
        """The final output of one choice. Raises EngineError if the request ends with `error`."""
        return self.generate_batch([prompt], **session.one_choice(generation))[0]

    def generate_batch(self, prompts: Iterable[Prompt], **generation: Any) -> list[RequestOutput]:
        """Final outputs, by prompt and then by choice."""
        requests = session.to_requests(prompts, generation)
        places = {request.request_id: place for place, request in enumerate(requests)}
        return session.final_outputs(
            (places[output.request_id], output) for output in self._outputs(requests)
        )

    def stream(self, prompt: Prompt, **generation: Any) -> Generator[RequestOutput, None, None]:
        """Yield outputs as they come. Leaving early aborts the request."""
        return self._outputs([session.to_request(prompt, generation)])

    def _outputs(self, requests: list[Request]) -> Generator[RequestOutput, None, None]:
        unread, lock, bell = Unread(), threading.RLock(), Bell()

        def put(output: RequestOutput) -> None:
            with lock:
                bell.ring()
                unread.put(output)

        try:
            self._session.add(requests, put)
            unfinished = len(requests)
            while unfinished:
                self._session.birthplace.require()
                bell.wait()
                with lock:
                    outputs = unread.take_all()
                for output in outputs:
                    unfinished -= output.finished
                    yield session.raise_if_failed(output)
        finally:
            self._session.leave(requests)

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._session.engine.tokenize(session.to_request(prompt, {}))

    def reload(self, config: ConfigSource) -> None:
        """Replace the whole config, or raise ConfigError and keep the old one."""
        self._session.reload(config)

    def watch(self, path: str | os.PathLike[str], on_result: OnResult | None = None) -> Callable[[], None]:
        """Reload on every save of the file. Returns a function that stops watching.

        `on_result` is called on the watcher's thread, with None or with the error.
        """
        return self._session.watch(path, on_result)

    def unload(self) -> None:
        self._session.engine.unload()

    def reset(self) -> None:
        self._session.engine.reset()

    def metrics(self) -> dict[str, Any]:
        return self._session.engine.metrics()

    def get_engine_config(self) -> EngineConfig:
        return self._session.engine.get_engine_config()

    def get_complete_engine_config(self) -> EngineConfig:
        return self._session.engine.get_complete_engine_config()

    def close(self) -> None:
        """End open requests with `abort`, free the model and join the engine's threads."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
