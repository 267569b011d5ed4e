import json
import logging
import os
from unittest import mock

import pytest

from support.real_models import SMALL
from support.scripted_server import ScriptedServer
from support.server import Server
from threaded_serve import cli
from threaded_serve.http import unknown


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """SmolLM2-135M, greedy by default. A test that changes its config must put it back."""
    path = tmp_path_factory.mktemp("server") / "config.json"
    path.write_text(json.dumps({"model": SMALL, "generation": {"temperature": 0}}))
    with Server("--config", path) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def command_line():
    """Runs a command in this process, and gives its exit status."""

    def run(*arguments):
        try:
            return cli.main(list(map(str, arguments)))
        except SystemExit as leaving:
            return leaving.code

    with mock.patch.dict(os.environ):
        yield run
    logging.getLogger("threaded_engine").setLevel(logging.NOTSET)


@pytest.fixture
def reconfigure(server):
    original = server.http.get("/admin/config").json()
    yield lambda **changes: server.http.put("/admin/config", json=original | changes).raise_for_status()
    server.http.put("/admin/config", json=original).raise_for_status()


@pytest.fixture(scope="package")
def scripted_server():
    with ScriptedServer(speculative_mode="disable") as running:
        yield running


@pytest.fixture
def served(scripted_server, monkeypatch):
    """A server whose model says "Hi" until it is told otherwise, and which has logged no notice yet."""
    monkeypatch.setattr(unknown, "_noticed", set())
    scripted_server.backend.say("Hi")
    scripted_server.requests.clear()
    return scripted_server
