"""ThreadedEngine's implementation: what runs on the host's threads, and the callback's loop."""

import atexit
import contextlib
import copy
import dataclasses
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

from ..api.interface import ThreadedEngine
from ..backend import create_backend
from ..config.engine import EngineConfig
from ..config.generation import GenerationConfig
from ..contracts.backend import Backend
from ..contracts.output import RequestStreamCallback
from ..contracts.request import Request
from ..contracts.trace import EventTraceRecorder
from ..core.models.core import ConfigInForce, Core, State, Status
from ..core.reporter import Reporter
from ..errors import ConfigError, EngineError, OverloadedError, RequestError, describe
from .fetching import fetch_config
from .mailbox import Abort, Add, Call, Change, Mailbox
from .outbox import Outbox
from .owner import Owner

logger = logging.getLogger("threaded_engine")

_START_SECONDS = 3.0  # how long a command waits for a loop to start
_EXIT_SECONDS = 30.0  # how long the interpreter's exit waits for the last step


@dataclasses.dataclass
class _Loop:
    name: str
    thread: threading.Thread | None = None
    ours: bool = False  # start() made the thread
    began: threading.Event = dataclasses.field(default_factory=threading.Event)
    ended: threading.Event = dataclasses.field(default_factory=threading.Event)


class ThreadedEngineImpl(ThreadedEngine):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # One reentrant lock for everything: a finaliser or a signal handler may call in at any point.
        lock = threading.RLock()
        self._mailbox, self._outbox = Mailbox(lock), Outbox(lock)
        self._reporter = Reporter(self._outbox.put)
        self._core = Core(backend, self._reporter, self._mailbox.publish)
        self._owner = Owner(backend, self._core, self._mailbox, self._outbox)
        self._main, self._stream = _Loop("run_background_loop"), _Loop("run_background_stream_back_loop")
        self._initialised = self._reloading = False
        self._turns: deque[object] = deque()  # the first has its turn
        self._turn_passed = threading.Condition(lock)

    @classmethod
    def on_mlx(cls) -> Self:
        return cls(create_backend())

    def init(
        self,
        device: str = "auto",
        request_stream_callback: RequestStreamCallback | None = None,
        trace_recorder: EventTraceRecorder | None = None,
    ) -> None:
        if not isinstance(trace_recorder, EventTraceRecorder | None):
            raise EngineError("trace_recorder must be an EventTraceRecorder or None")
        with self._mailbox.lock:
            if self._initialised:
                raise EngineError("init() was already called; use set_request_stream_callback or reload")
            self._backend.select_device(device)
            if request_stream_callback is not None:
                self.set_request_stream_callback(request_stream_callback)
            self._reporter.trace, self._initialised = trace_recorder, True

    def set_request_stream_callback(self, callback: RequestStreamCallback | None) -> None:
        if callback is not None and not callable(callback):
            raise EngineError(f"the callback must be callable, not {type(callback).__name__}")
        self._outbox.set_callback(callback)

    # The loops

    def run_background_loop(self) -> None:
        with self._running(self._main):
            atexit.register(self._exit_with_interpreter)
            try:
                self._owner.run()
            finally:
                atexit.unregister(self._exit_with_interpreter)

    def run_background_stream_back_loop(self) -> None:
        with self._running(self._stream):
            while self._deliver():
                pass

    def _deliver(self) -> bool:
        if (batch := self._outbox.take()) is None:
            return False
        callback, outputs = batch
        try:
            callback(outputs)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise
            logger.exception("the request stream callback raised; the engine goes on")
        return True

    @contextlib.contextmanager
    def _running(self, loop: _Loop) -> Iterator[None]:
        with self._mailbox.lock:
            if loop.began.is_set() or loop.thread not in (None, threading.current_thread()):
                raise EngineError(f"{loop.name} has been started already; it runs once, on one thread")
            loop.thread = threading.current_thread()
            loop.began.set()
        try:
            yield
        finally:
            loop.ended.set()

    def start(self) -> None:
        loops: list[tuple[_Loop, str, Callable[[], None]]] = [
            (self._main, "threaded-engine-owner", self.run_background_loop),
            (self._stream, "threaded-engine-stream", self.run_background_stream_back_loop),
        ]
        with self._mailbox.lock:
            if self._mailbox.closed:
                raise EngineError(f"{self._mailbox.closed}; create a new one")
            for loop, name, run in loops:
                if loop.thread is None:
                    loop.thread, loop.ours = threading.Thread(target=run, name=name, daemon=True), True
                    loop.thread.start()
        self._main.began.wait()

    def exit_background_loop(self) -> None:
        self._mailbox.close()
        with self._turn_passed:
            self._turn_passed.notify_all()
        if self._main.thread is None:
            self._outbox.close("abort")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.exit_background_loop()
        self._join(self._main)
        if threading.current_thread() is not self._main.thread:
            self._join(self._stream)

    def _join(self, loop: _Loop, seconds: float = float("inf")) -> None:
        """Waits on an event first: Ctrl-C during a bare join leaves the thread half torn down."""
        if loop.thread in (None, threading.current_thread()):
            return
        deadline = time.monotonic() + seconds
        while not loop.ended.wait(0.2):
            if time.monotonic() > deadline or (loop is self._main and self._owner.lost):
                return
        if loop.ours and loop.thread:
            loop.thread.join()

    def _exit_with_interpreter(self) -> None:
        """MLX must be torn down by its own thread, before the interpreter stops daemon threads."""
        self.exit_background_loop()
        with contextlib.suppress(KeyboardInterrupt):
            self._join(self._main, _EXIT_SECONDS)
            self._join(self._stream, 1)

    # Commands

    def reload(self, engine_config_json: str | EngineConfig) -> None:
        given = engine_config_json
        config = EngineConfig.from_json(given.asjson() if isinstance(given, EngineConfig) else given)
        self._await_loop("reload")
        with self._turn():
            status = self._mailbox.status
            serving = status.in_force.fetched if status.in_force and status.state != "failed" else None
            self._reloading = True
            try:
                self._send(Change(self._core.reload(fetch_config(self._backend, config, serving))))
            finally:
                self._reloading = False

    def unload(self) -> None:
        self._await_loop("unload")
        with self._turn():
            self._send(Change(self._core.unload()))

    def reset(self) -> None:
        self._await_loop("reset")
        self._send(Call(self._core.reset))

    def debug_call_func_on_all_worker(self, func_name: str, func_args: Any = None) -> list[Any]:
        self._await_loop("debug_call_func_on_all_worker")
        return self._send(Call(lambda: self._backend.call_on_all_ranks(func_name, func_args)))

    def _await_loop(self, command: str) -> None:
        if self._mailbox.closed:
            raise EngineError(f"cannot {command}: {self._mailbox.closed}")
        if not self._main.began.wait(_START_SECONDS):
            raise EngineError(f"cannot {command}: no loop is running; call start(), or run_background_loop()")
        if not self._initialised:
            raise EngineError(f"cannot {command}: call init() first")
        if threading.current_thread() is self._main.thread:
            raise EngineError(f"cannot {command} on the owner thread, which would wait for itself")
        if self._backend.is_follower():
            # Every rank runs the same program, and only rank 0 may go on with it.
            self._join(self._main)
            raise SystemExit(self._mailbox.status.failure)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Reloads and unloads apply in the order of their calls, however long each takes to fetch."""
        place = object()
        try:
            with self._turn_passed:
                self._turns.append(place)
                self._turn_passed.wait_for(lambda: self._turns[0] is place or self._mailbox.closed)
            if self._mailbox.closed:
                raise EngineError(self._mailbox.closed)
            yield
        finally:
            with self._turn_passed:
                self._turns.remove(place)
                self._turn_passed.notify_all()

    def _send(self, command: Call | Change) -> Any:
        self._mailbox.put(command)
        return command.done.result()

    # Requests

    def add_request(self, request: Request) -> None:
        while True:
            in_force = self._accepting(request)
            self._check_room(in_force)
            with _refusing_on_error():
                prepared = in_force.fetched.frontend.prepare(request, in_force.settings)
            with self._mailbox.lock:
                # If the model changed meanwhile, prepare again for the new one.
                if self._accepting(request).model is in_force.model:
                    self._check_room(in_force)
                    self._outbox.promise(prepared)
                    return self._mailbox.put(Add(in_force.model, prepared))

    def tokenize(self, request: Request) -> list[int]:
        frontend = self._accepting(request).fetched.frontend
        with _refusing_on_error():
            return frontend.tokenize(request)

    def _accepting(self, request: Request) -> ConfigInForce:
        if not isinstance(request, Request):
            raise RequestError(f"expected a Request, not {type(request).__name__}")
        status = self._mailbox.status
        if status.in_force and status.state in ("ready", "sleeping"):
            return status.in_force
        problem = {
            "unloaded": "no model is loaded; call reload() first",
            "loading": "a model is loading; try again when it is ready",
            "failed": f"the model has failed: {status.failure}; call reload()",
        }[self._state(status)]
        raise RequestError(self._mailbox.closed or problem, code="not_ready")

    def _check_room(self, in_force: ConfigInForce) -> None:
        settings, batcher = in_force.settings, in_force.model.batcher
        most = settings.max_waiting_requests
        # The second test is for when memory, or requests with many choices, leave seats empty.
        if self._outbox.unfinished >= most + settings.max_num_sequence or (
            batcher and min(batcher.backlog, self._outbox.unfinished - 1) >= max(most, 1)
        ):
            raise OverloadedError(f"the queue is full: max_waiting_requests is {most}; try again later")

    def abort_request(self, request_id: str) -> None:
        with self._mailbox.lock:
            if isinstance(request_id, str) and self._outbox.is_owed(request_id) and not self._mailbox.closed:
                self._mailbox.put(Abort(request_id))

    # Queries

    def get_default_generation_config(self) -> GenerationConfig:
        return copy.deepcopy(self._in_force().fetched.frontend.defaults)

    def get_engine_config(self) -> EngineConfig:
        return copy.deepcopy(self._in_force().fetched.config)

    def get_complete_engine_config(self) -> EngineConfig:
        in_force = self._in_force()
        return dataclasses.replace(in_force.fetched.config, **dataclasses.asdict(in_force.settings))

    def _in_force(self) -> ConfigInForce:
        if in_force := self._mailbox.status.in_force:
            return in_force
        raise ConfigError(self._mailbox.closed or "no config is in force; call reload() first")

    def _state(self, status: Status) -> State:
        """A first load counts from the start of its download, which the owner thread never sees."""
        first_load = status.state == "unloaded" and self._reloading and not self._mailbox.closed
        return "loading" if first_load else status.state

    def metrics(self) -> dict[str, Any]:
        status, gauges = self._mailbox.status, self._core.gauges()
        gauges["waiting"] += self._mailbox.waiting_requests
        in_force = status.in_force
        return {
            "state": self._state(status),
            "error": status.failure,
            "model": in_force.fetched.config.model if in_force else None,
            "kernels": self._backend.kernels,
            "speculative_mode": in_force.settings.speculative_mode if in_force else None,
            **gauges,
            **self._reporter.metrics.summary(),
        }


@contextlib.contextmanager
def _refusing_on_error() -> Iterator[None]:
    """A request's boundary: templates, tokenizers and image processors can raise anything."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:
        raise RequestError(f"the request cannot be prepared: {describe(error)}") from error
