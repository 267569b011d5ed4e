"""Describes a model to the native decoder, which then runs a whole step as one operation.

A description cannot show all that a model's Python does, so the probe then checks that the fused
model gives the model's own logits.
"""

from collections.abc import Sequence

import mlx.nn as nn

from .families import FAMILIES, llama_shaped, qwen_head
from .model import FusedModel
from .parts import Unfusable

__all__ = ["FusedModel", "Unfusable", "family", "fuse", "is_known", "text_model"]


def fuse(model: nn.Module, windows: Sequence[int], head: nn.Module | None = None) -> FusedModel:
    """`windows` has each layer's sliding window, or 0, and `head` is for multi-token prediction. Raises
    Unfusable, with the reason."""
    text = text_model(model)
    describe = FAMILIES.get(family(model), llama_shaped)
    try:
        return FusedModel(text, describe(text, windows), qwen_head(head) if head else None)
    except (AttributeError, ValueError) as error:  # a part is missing, or has another shape
        raise Unfusable(str(error)) from None


def is_known(model: nn.Module) -> bool:
    """Whether its description was written for its family, and not guessed from its structure."""
    return family(model) in FAMILIES


def text_model(model: nn.Module) -> nn.Module:
    return text_model(model.language_model) if "language_model" in model else model


def family(model: nn.Module) -> str:
    """The name of the module, in mlx-lm or mlx-vlm, that holds the model's code."""
    return type(text_model(model)).__module__.partition(".models.")[2].partition(".")[0]
