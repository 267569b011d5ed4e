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
    if quantization and (stored := config.get("quantization") or config.get("quantization_config")):
        if (kind := _stored_kind(stored)) != quantization:
            raise ConfigError(
                f"{checkpoint.name} is quantised already, in another way ({kind}); remove quantization"
            )
    elif quantization:
        elements = sum(math.prod(shape) for shape in checkpoint.weights.shapes.values() if len(shape) > 1)
        weight_bytes = int(elements * (int(quantization[1]) + 0.5) / 8)
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    head_dim = config.get("head_dim") or (config.get("hidden_size") or config.get("n_embd") or 0) // heads
    key_heads = config.get("num_key_value_heads") or heads
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 0
    key_heads = max(key_heads) if isinstance(key_heads, list) else key_heads
    return Footprint(weight_bytes, 2 * layers * key_heads * head_dim * _KV_ITEM_BYTES)


def _stored_kind(stored: Mapping[str, Any]) -> str:
    """As the key `quantization` would name it, if it is of that kind."""
    mode = stored.get("mode", "affine")
    if mode == "affine" and "bits" in stored:
        return f"q{stored['bits']}"
    return stored.get("quant_method") or mode
