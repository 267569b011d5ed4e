"""Which layer is of which kind. transformers 5 lists them, where many classes of MLX take a period."""

from collections.abc import Collection, Mapping
from typing import Any

from .unread import Unsupported

_FULL, _SLIDING = "full_attention", "sliding_attention"
_OLDER_TYPES = {"linear_attention": "mamba", _FULL: "attention"}
_PERIODS = ("sliding_window_pattern", "full_attention_interval")
_GLOBAL_NAMES = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


def respell(text: dict[str, Any], reads: Collection[str]) -> None:
    if not (types := text.get("layer_types")):
        return
    if text.get("per_layer_config"):
        _respell_overrides(text, reads)
    if "layer_types" not in reads:
        text |= {
            key: _period(types) for key in _PERIODS if key in reads and not isinstance(text.get(key), str)
        }
    elif "mamba" in reads and "linear_attention" not in reads:
        text["layer_types"] = [_OLDER_TYPES.get(kind, kind) for kind in types]


def ignored_window(text: Mapping[str, Any], reads: Collection[str]) -> int | None:
    """The sliding window, if the model class would attend past it. Up to there it is exact."""
    window, types = text.get("sliding_window"), text.get("layer_types")
    slides = _SLIDING in types if types else text.get("use_sliding_window", True)
    # A class that can slide does so in the layers that a list or a period names.
    told_where = types or "layer_types" not in reads or any(key in reads for key in _PERIODS)
    honoured = told_where and any(name in reads for name in ("sliding_window", "sliding_window_size"))
    return window if slides and isinstance(window, int) and window > 0 and not honoured else None


def _period(types: list[str]) -> int:
    period = types.index(_FULL) + 1 if _FULL in types else len(types) + 1
    if any((kind == _FULL) != (number % period == 0) for number, kind in enumerate(types, 1)):
        raise Unsupported("layer_types whose full attention is not evenly spaced")
    return period


def _respell_overrides(text: dict[str, Any], reads: Collection[str]) -> None:
    """Gemma 4's layers of full attention have heads of their own size and number."""
    overrides = {int(layer): values for layer, values in text["per_layer_config"].items()}
    full = [layer for layer, kind in enumerate(text["layer_types"]) if kind == _FULL]
    shared = next(iter(overrides.values()))
    if overrides == dict.fromkeys(full, shared) and all(_GLOBAL_NAMES.get(key) in reads for key in shared):
        text |= {"global_head_dim": text["head_dim"]} | {_GLOBAL_NAMES[key]: shared[key] for key in shared}
