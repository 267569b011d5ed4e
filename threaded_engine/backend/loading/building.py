"""Makes a model of mlx-lm or mlx-vlm from a checkpoint's config and its source of weights."""

import copy
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from . import weight_names
from .checkpoints import MlxCheckpoint
from .libraries import mlx_lm_utils, mlx_vlm_utils
from .rotary import complete_ropes


def build_model(checkpoint: MlxCheckpoint) -> nn.Module:
    """Its weights are lazy.

    The libraries' loaders know every family's names and every stored quantisation, but choose and read
    the files themselves. So each runs with its readers replaced."""
    config = copy.deepcopy(dict(checkpoint.translation.config))
    arrays = weight_names.respell(checkpoint.weights.arrays(), config, checkpoint.vision)
    readers = {"load_config": lambda _: config, "glob": SimpleNamespace(glob=lambda _: ["weights"])}
    if checkpoint.vision:
        load = _with_globals(mlx_vlm_utils().load_model, **readers, _load_safetensors=lambda _: arrays)
        model = load(checkpoint.folder, lazy=True)
    else:
        load = _with_globals(mlx_lm_utils().load_model, **readers, mx=_MlxLoading(arrays))
        model, _ = load(checkpoint.folder, lazy=True)
    complete_ropes(model.language_model if checkpoint.vision else model, checkpoint)
    return model


class _MlxLoading:
    """mlx.core, but whatever it loads is these arrays."""

    def __init__(self, arrays: dict[str, mx.array]) -> None:
        self.load = lambda _: arrays

    def __getattr__(self, name: str) -> Any:
        return getattr(mx, name)


def _with_globals(function: Any, **replaced: Any) -> Callable[..., Any]:
    """A copy, so the host and other engines still see the library as it is."""
    twin = FunctionType(function.__code__, function.__globals__ | replaced, argdefs=function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
