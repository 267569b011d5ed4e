"""What Engine and AsyncEngine share: a running ThreadedEngine whose outputs go to their callers."""

import logging
import os
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ..config import rules
from ..config.engine import EngineConfig
from ..config.generation import GenerationConfig
from ..contracts.forks import Birthplace
from ..contracts.output import RequestOutput, merge
from ..contracts.request import ChatData, Data, Request, TextData
from ..contracts.trace import EventTraceRecorder
from ..errors import ConfigError, EngineError, RequestError
from .interface import ThreadedEngine

if TYPE_CHECKING:
    from ..config.watch import FileWatcher

logger = logging.getLogger("threaded_engine")

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | EngineConfig
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Data | Sequence[Data]
Sink: TypeAlias = Callable[[RequestOutput], None]
OnResult: TypeAlias = Callable[[EngineError | None], object]


def to_config(source: ConfigSource, settings: Mapping[str, Any]) -> EngineConfig:
    values: Mapping[str, Any]
    if isinstance(source, EngineConfig):
        values = rules.values_of(EngineConfig.from_json(source.asjson()))
    elif isinstance(source, Mapping):
        values = source
    elif not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"a config is a model, a file, a dict or an EngineConfig, not {type(source).__name__}"
        )
    elif (name := os.fspath(source)).lstrip("\ufeff \t\r\n").startswith("{"):
        values = rules.values_of(EngineConfig.from_json(name))
    elif os.path.isfile(os.path.expanduser(name)) or (name.endswith(".json") and not os.path.isdir(name)):
        values = rules.values_of(EngineConfig.from_file(name))
    else:
        values = {"model": name}
    return EngineConfig.from_dict({**values, **settings})


def to_request(prompt: Prompt, generation: Mapping[str, Any]) -> Request:
    items: Any = (
        [TextData(prompt)] if isinstance(prompt, str) else [prompt] if isinstance(prompt, Data) else prompt
    )
    if not isinstance(items, list | tuple):
        raise RequestError(
            f"a prompt is text, a list of messages or a list of ...Data, not {type(prompt).__name__}"
        )
    if items and isinstance(items[0], Mapping):
        items = [ChatData(items)]
    fields = dict(generation)
    priority = fields.pop("priority", 0)
    model = fields.pop("model", None)
    return Request(uuid.uuid4().hex, items, GenerationConfig.from_dict(fields), priority, model=model)


def to_requests(prompts: Iterable[Prompt], generation: Mapping[str, Any]) -> list[Request]:
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise RequestError("generate_batch takes a list of prompts; for one prompt use generate")
    return [to_request(prompt, generation) for prompt in prompts]


def one_choice(generation: Mapping[str, Any]) -> dict[str, Any]:
    if (GenerationConfig(n=generation.get("n")).n or 1) > 1:
        raise RequestError("generate returns one choice; for n > 1 use generate_batch")
    return {**generation, "n": 1}


def raise_if_failed(output: RequestOutput) -> RequestOutput:
    if output.finish_reason == "error":
        raise EngineError(output.error)
    return output


def final_outputs(outputs: Iterable[tuple[int, RequestOutput]]) -> list[RequestOutput]:
    """From (prompt's index, output): one output per choice with all of its news, in order."""
    merged: dict[tuple[int, int], RequestOutput] = {}
    for place, output in outputs:
        key = place, output.index
        merged[key] = merge(merged[key], output) if key in merged else output
    return [merged[key] for key in sorted(merged)]


class Session:
    def __init__(self, device: str, trace_recorder: EventTraceRecorder | None) -> None:
        self._sinks: dict[str, Sink] = {}
        self._watchers: list[FileWatcher] = []
        self.birthplace, self.engine = Birthplace(), ThreadedEngine.create()
        self.engine.init(device, self._route, trace_recorder)

    def _route(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            if sink := self._sinks.get(output.request_id):  # none once its reader has left
                sink(output)

    def add(self, requests: list[Request], sink: Sink) -> None:
        """Call `leave` afterwards, also if this raises: some of the requests may be open."""
        for request in requests:
            self._sinks[request.request_id] = sink
            self.engine.add_request(request)

    def leave(self, requests: list[Request]) -> None:
        """Stop listening, and abort what is still open."""
        for request in requests:
            self.engine.abort_request(request.request_id)
            self._sinks.pop(request.request_id, None)

    def reload(self, config: ConfigSource) -> None:
        self.engine.reload(to_config(config, {}).asjson())

    def watch(self, path: str | os.PathLike[str], on_result: OnResult | None) -> Callable[[], None]:
        from ..config.watch import FileWatcher

        def reload_file() -> None:
            failure = None
            try:
                self.engine.reload(EngineConfig.from_file(path).asjson())
                logger.info("reloaded %s", path)
            except EngineError as error:
                logger.error("not reloaded: %s", error)
                failure = error
            if on_result:
                on_result(failure)

        self.birthplace.require()
        self._watchers.append(watcher := FileWatcher(path, reload_file))
        return watcher.stop

    def stop(self) -> None:
        """Begin to close, without waiting."""
        for watcher in self._watchers if self.birthplace.is_here else ():
            watcher.stop()
        self.engine.exit_background_loop()

    def close(self) -> None:
        self.stop()
        self.engine.__exit__()
