"""The files in a model's folder."""

import json
from pathlib import Path
from typing import Any

from ...errors import ConfigError


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))


def missing_shards(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    listed = set(read_json(index).get("weight_map", {}).values()) if index.exists() else set()
    present = {path.name for path in weight_files(folder)}
    # Converted models often carry the index of the model that they were made from.
    return sorted(listed - present) if listed & present else []


def read_headers(model: str, folder: Path) -> dict[str, list[int]]:
    from safetensors import SafetensorError, safe_open

    if not weight_files(folder):
        raise ConfigError(f"{model} has no .safetensors weights; convert it with mlx_lm.convert")
    if missing := missing_shards(folder):
        raise ConfigError(f"{model} lacks the weights file {missing[0]}")
    shapes: dict[str, list[int]] = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise ConfigError(
                f"the weights file {path} is truncated or corrupt ({error}); fetch it again"
            ) from None
    return shapes


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return value
