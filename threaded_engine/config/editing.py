"""Sets keys over a config's own."""

from collections.abc import Mapping
from typing import Any

from ..errors import ConfigError
from . import rules
from .engine import EngineConfig
from .generation import GenerationConfig


def edited_config(values: Mapping[str, Any] | EngineConfig, settings: Mapping[str, Any]) -> EngineConfig:
    """A setting replaces its key's whole value, and None unsets it. Dots lead to a nested key."""
    result = rules.values_of(values) if isinstance(values, EngineConfig) else values
    for path, value in settings.items():
        result = _with(result, path, value, path)
    return EngineConfig.from_dict(result)


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuses what would be wrong over any config."""
    values = {path.partition(".")[0]: None for path in settings}
    values |= {key: value for key, value in settings.items() if "." not in key}
    try:
        rules.check_values(EngineConfig, values, rules.fields_by_key(GenerationConfig))
    except rules.InvalidValue as error:
        raise ConfigError(str(error)) from None


def _with(values: Any, path: str, value: Any, whole_path: str) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise ConfigError(f"cannot set {whole_path}: {whole_path.removesuffix('.' + path)} is not an object")
    if whole_path.count(".") > rules.MAX_DEPTH:
        raise ConfigError(f"a setting {rules.TOO_DEEP}")
    # A model's name may have dots of its own.
    known = [key for key in values if isinstance(key, str) and f"{path}.".startswith(f"{key}.")]
    key = max(known, key=len, default=path.partition(".")[0])
    if key != path:
        inner = values.get(key)
        value = _with({} if inner is None else inner, path[len(key) + 1 :], value, whole_path)
    elif value is None and key in values:
        return {other: item for other, item in values.items() if other != key}
    return {**values, key: value}
