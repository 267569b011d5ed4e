"""A real server process, and the official clients."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import anthropic
import httpx
import openai
import psutil

from support.host import until

BIN = Path(sys.executable).parent
COMMAND = [sys.executable, "-m", "threaded_serve"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, *flags, launcher=(), environment=None, wait=True):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115 - closed in __exit__
        command = [*launcher, *COMMAND, "serve", "--port", "0", *map(str, flags)]
        environment = os.environ | (environment or {})
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=self._log, stderr=self._log, env=environment
        )
        try:
            until(lambda: self._alive() and re.search(r"listening on .*\n", self.log))
            self.url = "http://127.0.0.1:" + re.search(r"listening on .*:(\d+)", self.log)[1]
            self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
            self.openai = openai.OpenAI(base_url=self.url + "/v1", api_key="secret", max_retries=0)
            self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="secret", max_retries=0)
            if wait:
                self.wait()
        except BaseException:
            self.__exit__()
            raise

    def wait(self):
        until(lambda: self._alive() and self._healthy(), 170)

    def _healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:  # it is leaving, and `_alive` will show its log
            return False

    def _alive(self):
        assert self.process.poll() is None, self.log
        return True

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def metrics(self):
        return self.http.get("/admin/metrics").json()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            family = psutil.Process(self.process.pid).children(recursive=True)
        self.process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        for process in (self.process, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._log.close()
