"""How many bits each matrix gets when a model is quantised at load."""

import mlx.nn as nn


def bits_for(language_model: nn.Module, module: nn.Module, path: str, bits: int) -> int:
    """0 leaves the module as it is."""
    if not bits or "scales" in module or module.weight.shape[-1] % 32 or not hasattr(module, "to_quantized"):
        return 0
    # Some models keep their routers wider.
    predicate = getattr(language_model, "quant_predicate", None)
    verdict = predicate(path, module) if predicate else True
    return 8 if isinstance(verdict, dict) and verdict.get("bits", bits) > 4 else bits if verdict else 0
