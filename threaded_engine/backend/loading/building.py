"""Makes a model of mlx-lm or mlx-vlm from a checkpoint's config and its source of weights."""

import copy
import weakref
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...kernels import extension
from ...kernels.tables import Finder, Table
from . import weight_names
from .checkpoints import MlxCheckpoint
from .libraries import mlx_lm_utils, mlx_vlm_utils
from .rotary import complete_ropes
from .sources import WeightSource


def build_model(checkpoint: MlxCheckpoint) -> tuple[nn.Module, Finder]:
    """Its weights are lazy, and the finder knows those that are just as they lie in a file.

    The libraries' loaders know every family's names and every stored quantisation, but choose and read
    the files themselves. So each runs with its readers replaced."""
    config = copy.deepcopy(dict(checkpoint.translation.config))
    stored = checkpoint.weights.arrays()
    find = finder(checkpoint.weights, stored)
    arrays = weight_names.respell(stored, config, checkpoint.vision)
    readers = {"load_config": lambda _: config, "glob": SimpleNamespace(glob=lambda _: ["weights"])}
    if checkpoint.vision:
        load = _with_globals(mlx_vlm_utils().load_model, **readers, _load_safetensors=lambda _: arrays)
        model = load(checkpoint.folder, lazy=True)
    else:
        load = _with_globals(mlx_lm_utils().load_model, **readers, mx=_MlxLoading(arrays))
        model, _ = load(checkpoint.folder, lazy=True)
    complete_ropes(model.language_model if checkpoint.vision else model, checkpoint)
    return model, find


def finder(source: WeightSource, arrays: dict[str, mx.array]) -> Finder:
    # Weakly, or an array that a library builds another from would stay in memory.
    names = {id(array): (weakref.ref(array), name) for name, array in arrays.items()}

    def find(array: mx.array) -> Table | None:
        known, name = names.get(id(array), (lambda: None, ""))
        # A library may also change an array in place, which only the extension can tell.
        return (
            source.table(name)
            if known() is array and (source.stands_in or extension().is_unread(array))
            else None
        )

    return find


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
