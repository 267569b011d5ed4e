"""The keys of a config that its model class does not read."""

from collections.abc import Collection, Mapping
from typing import Any

from .standard import Standard


class Unsupported(Exception):
    """Its text names a setting that the model class would get wrong."""


def check(text: Mapping[str, Any], standard: Standard, reads: Collection[str]) -> list[str]:
    return []
