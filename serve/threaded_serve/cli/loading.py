"""From the command line's flags to a loaded engine."""

import argparse
import sys
import threading
import time

from threaded_engine import Engine, EngineConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_config(arguments: argparse.Namespace) -> EngineConfig:
    if arguments.config is not None:
        return EngineConfig.from_file(arguments.config)
    return EngineConfig(DEFAULT_MODEL if arguments.model is None else arguments.model)


def load_engine(arguments: argparse.Namespace) -> Engine:
    """With progress on stderr. A download draws its own bars."""
    config, began, done = read_config(arguments), time.perf_counter(), threading.Event()

    def tick() -> None:
        while not done.wait(0.5):
            print(
                f"Loading {config.model} ... {time.perf_counter() - began:.0f} s\r", end="", file=sys.stderr
            )

    ticker = threading.Thread(target=tick if sys.stderr.isatty() else None, daemon=True)
    ticker.start()
    try:
        engine = Engine(config, device=arguments.device)
    finally:
        done.set()
        ticker.join()
        print("\x1b[K" if sys.stderr.isatty() else "", end="", file=sys.stderr)
    seconds = time.perf_counter() - began
    print(
        f"Loaded {config.model} in {seconds:.1f} s (kernels: {engine.metrics()['kernels']})", file=sys.stderr
    )
    return engine
