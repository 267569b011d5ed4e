"""How much memory a model will take, before it is loaded."""

import math
from collections.abc import Mapping
from typing import Any

from ...config.settings import Footprint
from ...errors import ConfigError
from .checkpoints import MlxCheckpoint

_KV_ITEM_BYTES = 2


def estimate(checkpoint: MlxCheckpoint, quantization: str | None) -> Footprint:
    """From the headers and config.json alone. A loaded model measures itself."""
    config, weight_bytes = checkpoint.config, checkpoint.weights.nbytes
    stored = config.get("quantization") or config.get("quantization_config")
    if quantization and (kind := _stored_kind(stored) if stored else checkpoint.weights.quantised_as):
        if kind != quantization:
            raise ConfigError(
                f"{checkpoint.name} is quantised already, in another way ({kind}); remove quantization"
            )
    elif quantization:
        elements = sum(math.prod(shape) for shape in checkpoint.weights.shapes.values() if len(shape) > 1)
        weight_bytes = int(elements * (int(quantization[1]) + 0.5) / 8)
    if checkpoint.recipe:  # it keeps nothing between steps
        return Footprint(weight_bytes, 0)
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    head_dim = config.get("head_dim") or (config.get("hidden_size") or config.get("n_embd") or 0) // heads
    key_heads = config.get("num_key_value_heads") or heads
    key_heads = max(key_heads) if isinstance(key_heads, list) else key_heads
    per_layer, (whole, windowed) = 2 * key_heads * head_dim * _KV_ITEM_BYTES, _attention_layers(config)
    window = config.get("sliding_window") or 0 if windowed else 0
    if head := checkpoint.head_files:
        weight_bytes += 0 if head.weights is checkpoint.weights else head.weights.nbytes
        whole += 1
    return Footprint(weight_bytes, whole * per_layer, 0, windowed * per_layer, window)


def _attention_layers(config: Mapping[str, Any]) -> tuple[int, int]:
    """How many layers keep keys and values for every position, and how many for a window."""
    count = config.get("num_hidden_layers") or config.get("n_layer") or 0
    if kinds := config.get("layer_types"):
        kinds = kinds[: len(kinds) - (config.get("num_kv_shared_layers") or 0)]
        windowed = kinds.count("sliding_attention") if config.get("sliding_window") else 0
        return sum("attention" in kind and "linear" not in kind for kind in kinds) - windowed, windowed
    if isinstance(period := config.get("sliding_window_pattern"), int) and config.get("sliding_window"):
        return count // period, count - count // period
    if indexes := config.get("full_attn_idxs"):
        return len(indexes), 0
    return count // (config.get("full_attention_interval") or 1), 0


def _stored_kind(stored: Mapping[str, Any]) -> str:
    """As the key `quantization` would name it, if it is of that kind."""
    mode = stored.get("mode", "affine")
    if mode == "affine" and "bits" in stored:
        return f"q{stored['bits']}"
    return stored.get("quant_method") or mode
