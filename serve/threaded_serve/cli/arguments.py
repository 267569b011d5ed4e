"""The commands and their flags."""

import argparse
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import NoReturn

from . import bench, commands, talking
from .loading import DEFAULT_MODEL


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _whole(least: int, most: int = 2**31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return parse


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="threaded-engine", description="Run, serve and measure a language model on MLX.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("threaded-engine"))
    subparsers = parser.add_subparsers(required=True, metavar="command")

    def command(
        name: str, run: Callable[[argparse.Namespace], None], summary: str
    ) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=summary, description=summary)
        sub.set_defaults(run=run)
        source = sub.add_mutually_exclusive_group()
        source.add_argument("--model", help=f"a Hugging Face id or a folder (default: {DEFAULT_MODEL})")
        source.add_argument("--config", metavar="FILE", help="a JSON engine config")
        sub.add_argument("--device", default="auto", choices=["auto", "cpu", "gpu"])
        return sub

    generate = command("generate", talking.generate, "Stream the answer to one prompt.")
    generate.add_argument("prompt", nargs="?", help="standard input is read in its place, or added to it")
    generate.add_argument("--raw", action="store_true", help="skip the chat template")
    chat = command("chat", talking.chat, "Chat in the terminal. Ctrl-C stops an answer; Ctrl-D leaves.")
    for sub in (generate, chat):
        sub.add_argument("--system", help="a system prompt")
        sub.add_argument("--image", action="append", default=[], metavar="FILE", help="may be repeated")
        sub.add_argument("--max-tokens", type=int)
        sub.add_argument("--temperature", type=float)
        sub.add_argument("--top-p", type=float)
        sub.add_argument("--seed", type=int)

    serve = command("serve", commands.serve, "Serve the OpenAI and Anthropic APIs; watch the --config file.")
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=_whole(0, 65535), default=8000, help="0 takes a free one")
    serve.add_argument("--api-key", help=f"or set {commands.KEY_VARIABLE}")
    serve.add_argument(
        "--drain-seconds", type=_whole(0), default=10, help="how long a shutdown waits for requests"
    )
    for flag, meaning in {
        "--allow-origin": "a browser origin that may call the server",
        "--allow-host": "a Host header to accept beside loopback's",
        "--allow-image-host": "a host, or host:port, that images may be fetched from",
    }.items():
        serve.add_argument(
            flag, action="append", default=[], metavar="NAME", help=f"{meaning}; may be repeated"
        )

    measure = command("bench", bench.run, "Measure latency, throughput, memory and idle CPU.")
    measure.add_argument("--prompt", default=bench.PROMPT, help="sent as a user's message")
    measure.add_argument("--max-tokens", type=_whole(2), default=64)
    measure.add_argument("--streams", type=_whole(1, 4096), nargs="+", default=[1, 8])
    measure.add_argument("--json", action="store_true", help="print JSON, not a table")

    config = command("config", commands.config, "Check a config and print it as JSON.")
    output = config.add_mutually_exclusive_group()
    output.add_argument("--complete", action="store_true", help="load the model too, and fill every value")
    output.add_argument("--schema", action="store_true", help="print the JSON Schema of a config instead")
    return parser.parse_args(argv)
