"""The `threaded-engine` command."""

import contextlib
import os
import sys
from collections.abc import Sequence

from threaded_engine import EngineError

from .arguments import parse_arguments
from .console import open_console


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    try:
        with open_console(arguments.log_level, spooled=arguments.command == "serve") as console:
            arguments.run(arguments, console)
    except EngineError as error:
        print(f"threaded-engine: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # as after `| head`
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
