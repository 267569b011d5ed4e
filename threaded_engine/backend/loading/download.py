"""From a model's name to a folder on this machine."""

import contextlib
import functools
import os
from pathlib import Path

from ...errors import ConfigError, describe
from .folder import missing_shards, weight_files

_WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
_UNWANTED = ["onnx/*", "original/*", "runs/*", "consolidated*"]


def locate(model: str) -> Path:
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return path.absolute()
    if os.path.exists(path):
        raise ConfigError(f"the model {model} is a file; give the folder that holds config.json")
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or "\\" in model:
        raise ConfigError(f"the model folder {model} does not exist")
    from huggingface_hub import snapshot_download

    download = functools.partial(snapshot_download, model, allow_patterns=_WANTED, ignore_patterns=_UNWANTED)
    # A complete copy in the cache is used as it is: no network, and no model that changes unasked.
    with contextlib.suppress(OSError, ValueError):
        cached = Path(str(download(local_files_only=True)))
        has_tokenizer = any(cached.glob("tokenizer*"))
        if (
            (cached / "config.json").exists()
            and has_tokenizer
            and weight_files(cached)
            and not missing_shards(cached)
        ):
            return cached
    try:
        return Path(str(download()))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"the model {model} is not a folder, and cannot be downloaded from Hugging Face: "
            f"{describe(error)[:200]}"
        ) from None
