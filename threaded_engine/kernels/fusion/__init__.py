"""Describes a model to the native decoder, which then runs a whole step as one operation.

A description cannot show all that a model's Python does, so the probe then checks that the fused
model gives the model's own logits.
"""

from collections.abc import Sequence

import mlx.nn as nn

from .families import FAMILIES, llama_shaped
from .model import FusedModel
from .parts import Unfusable

__all__ = ["FusedModel", "Unfusable", "family", "fuse", "is_known"]


def fuse(model: nn.Module, windows: Sequence[int]) -> FusedModel:
    """`windows` has each layer's sliding window, or 0. Raises Unfusable, with the reason."""
    text_model = _text_model(model)
    describe = FAMILIES.get(family(model), llama_shaped)
    try:
        return FusedModel(text_model, describe(text_model, windows))
    except (AttributeError, ValueError) as error:  # a part is missing, or has another shape
        raise Unfusable(str(error)) from None


def is_known(model: nn.Module) -> bool:
    """Whether its description was written for its family, and not guessed from its structure."""
    return family(model) in FAMILIES


def _text_model(model: nn.Module) -> nn.Module:
    return _text_model(model.language_model) if "language_model" in model else model


def family(model: nn.Module) -> str:
    """The name of the module, in mlx-lm or mlx-vlm, that holds the model's code."""
    return type(_text_model(model)).__module__.partition(".models.")[2].partition(".")[0]
