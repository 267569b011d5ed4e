"""The HTTP server against the embedded engine, under many streams, and idle."""

import asyncio
import functools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from measuring import GREEDY, SMALL, median_ratio, seconds

from threaded_engine import Engine

CONFIG = {"model": SMALL, "prefix_cache_mode": "disable", "speculative_mode": "disable"}
TOKENS = 64


def prompts(count: int) -> list[str]:
    return [f"Chapter {number}. It was a dark and stormy night, and" for number in range(count)]


async def over_http(url: str, count: int) -> tuple[float, int]:
    """The seconds taken, and how many streams completed."""

    async def stream(prompt: str) -> bool:
        body = {"prompt": prompt, "max_tokens": TOKENS, "stream": True, **GREEDY}
        async with client.stream("POST", "/v1/completions", json=body) as reply:
            lines = [line async for line in reply.aiter_lines() if line.startswith("data:")]
        return lines[-1] == "data: [DONE]" and '"length"' in lines[-2]

    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:
        began = time.perf_counter()
        completed = sum(await asyncio.gather(*map(stream, prompts(count))))
        return time.perf_counter() - began, completed


def wake_ups(pid: int) -> int:
    """Of all threads. Linux counts them per thread; other systems per process."""
    if sys.platform != "linux":
        return sum(psutil.Process(pid).num_ctx_switches())
    texts = [(task / "status").read_text() for task in Path(f"/proc/{pid}/task").iterdir()]
    return sum(int(count) for text in texts for count in re.findall(r"ctxt_switches:\s+(\d+)", text))


def measure(url: str, pid: int) -> None:
    took, completed = asyncio.run(over_http(url, 64))
    print(f"64 streams: {completed} completed, {64 * TOKENS / took:.0f} tok/s")
    with Engine(CONFIG) as engine:
        embedded = functools.partial(
            seconds, lambda: engine.generate_batch(prompts(8), max_tokens=TOKENS, **GREEDY)
        )
        share = median_ratio(embedded, lambda: asyncio.run(over_http(url, 8))[0], rounds=9)
    print(
        f"8 streams over HTTP, the client on the same cores: {share:.0%} of the embedded engine's throughput"
    )
    time.sleep(1)
    before = wake_ups(pid)
    time.sleep(10)
    print(f"idle, watcher included: {wake_ups(pid) - before} wake-ups in 10 s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(CONFIG))
        command = [sys.executable, "-m", "threaded_serve", "serve", "--config", str(path), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr
                url = server.stderr.readline().split()[-1]
                next(line for line in server.stderr if line.startswith("ready"))
                measure(url, server.pid)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
