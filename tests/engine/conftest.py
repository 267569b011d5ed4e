"""Engine and AsyncEngine on the scripted backend."""

import pytest

from support.blocking import BlockingAsyncEngine
from threaded_engine import (
    Engine,
    ThreadedEngine,
)
from threaded_engine.runtime.threaded import ThreadedEngineImpl


@pytest.fixture
def on_the_scripted_backend(backend, monkeypatch):
    monkeypatch.setattr(ThreadedEngine, "create", lambda: ThreadedEngineImpl(backend))


@pytest.fixture(params=[Engine, BlockingAsyncEngine], ids=["sync", "async"])
def open_engine(request, backend):
    engines = []

    def open_one(model="a", **settings):
        engines.append(request.param(model=model, **settings))
        return engines[-1]

    yield open_one
    backend.gate.set()
    for engine in engines:
        engine.close()


@pytest.fixture
def engine(open_engine):
    return open_engine()
