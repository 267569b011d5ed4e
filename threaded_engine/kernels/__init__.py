"""The native CPU kernels: MLX primitives that run under unmodified mlx-lm and mlx-vlm models."""

import functools
import importlib
import logging
import os
import sys
from typing import Any

import mlx.core as mx

from ..errors import EngineError

logger = logging.getLogger("threaded_engine")


@functools.cache
def extension() -> Any:
    """The compiled module, or None if stock MLX must do."""
    if os.environ.get("THREADED_ENGINE_ISA") == "stock":
        return None
    try:
        native = importlib.import_module(f"{__name__}._native")
    except ImportError as error:
        if sys.platform != "darwin":
            logger.warning(
                "the native CPU kernels are missing (%s), so stock MLX %s runs, many times slower; "
                "install a C++ compiler and reinstall threaded-engine",
                error,
                mx.__version__,
            )
        return None
    try:
        native.isa()
    except ValueError as error:
        raise EngineError(str(error)) from None
    return native
