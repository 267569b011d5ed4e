"""From the command line's flags to a loaded engine."""

import argparse
import time

from threaded_engine import Engine

from .console import Console, logger
from .settings import read_config


def load_engine(arguments: argparse.Namespace, console: Console) -> Engine:
    config, began = read_config(arguments), time.perf_counter()
    console.show(f"Loading {config.model}")
    engine = Engine(config, device=arguments.device, on_progress=console.progress)
    console.show("")
    if (metrics := engine.metrics())["state"] == "ready":
        seconds = time.perf_counter() - began
        logger.info("Loaded %s in %.1f s (kernels: %s)", config.model, seconds, metrics["kernels"])
    return engine
