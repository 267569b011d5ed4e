"""The `threaded-engine` command."""

import contextlib
import logging
import os
import sys
from collections.abc import Sequence

from threaded_engine import EngineError

from .arguments import parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its notices are not about this program
    logger = logging.getLogger("threaded_engine")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        arguments.run(arguments)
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
