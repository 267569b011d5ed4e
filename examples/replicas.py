"""Two workers behind vllm-router, on loopback, until Ctrl-C. Needs `pip install vllm-router`."""

import argparse
import contextlib
import signal
import socket
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", default="30000")
    parser.add_argument("--policy", default="cache_aware", choices=["cache_aware", "consistent_hash"])
    arguments = parser.parse_args()

    ports = [free_port(), free_port()]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    print("workers:", *urls, flush=True)
    commands = [
        [f"{BIN}/threaded-engine", "serve", "--model", arguments.model, "--port", str(port)] for port in ports
    ]
    router = {
        "--host": "127.0.0.1",
        "--port": arguments.port,
        "--policy": arguments.policy,
        # Chats share their template's opening, which alone must not tie them all to one worker.
        "--cache-threshold": "0.5",
        # A worker that is loading or draining fails /health, and must be noticed soon.
        "--worker-startup-check-interval": "1",
        "--health-check-interval-secs": "1",
        "--health-failure-threshold": "1",
        "--health-success-threshold": "1",
        "--prometheus-host": "127.0.0.1",
        "--prometheus-port": str(free_port()),
        "--log-level": "warning",
    }
    commands.append(
        [f"{BIN}/vllm-router", "--worker-urls", *urls, *(word for pair in router.items() for word in pair)]
    )

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as running:
        for command in commands:
            process = running.enter_context(subprocess.Popen(command))
            running.callback(process.terminate)
        process.wait()


if __name__ == "__main__":
    main()
