"""From a model's name to a folder on this machine."""

import contextlib
import glob
import os
from collections.abc import Callable
from pathlib import Path

from ...errors import ConfigError, describe
from ..retrieval.recipe import may_lack_modules
from .folder import INDEX, MODULE_WEIGHTS, MODULES, read_index, read_json, weight_files

_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", MODULE_WEIGHTS]
_UNWANTED = ["onnx/*", "original/*", "runs/*", "consolidated*"]


def locate(model: str, revision: str | None, vet: Callable[[Path], object]) -> Path:
    """`vet` sees a download when it has only config.json and the indexes, and raises to stop it."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if revision:
            raise ConfigError(f"revision pins a model on Hugging Face, but {model} is a folder; remove it")
        return path.absolute()
    if os.path.exists(path):
        raise ConfigError(f"the model {model} is a file; give the folder that holds config.json")
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or "\\" in model:
        raise ConfigError(f"the model folder {model} does not exist")
    return _cached(model, revision) or _download(model, revision, vet)


def _cached(model: str, revision: str | None) -> Path | None:
    """A complete copy in the cache is used as it is: no network, and no model that changes unasked."""
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        found = snapshot_download(
            model, revision=revision, allow_patterns="config.json", local_files_only=True
        )
        folder = Path(str(found))
        needed = [folder / "config.json", *weight_files(folder)]
        if len(needed) > 1 and all(path.exists() for path in needed) and any(folder.glob("tokenizer*")):
            return None if may_lack_modules(folder, read_json(folder / "config.json")) else folder
    return None


def _download(model: str, revision: str | None, vet: Callable[[Path], object]) -> Path:
    folder = _fetch_files(model, revision, ["config.json", INDEX, MODULES])
    vet(folder)
    commit = folder.name  # the branch may move on meanwhile
    _fetch_files(model, commit, _DESCRIPTIONS)
    listed = [glob.escape(name) for name in set(read_index(folder).values())]
    # The weights come last, so a copy that has them all is complete.
    for patterns in filter(None, (listed, ["model*.safetensors"], ["*.safetensors"])):
        _fetch_files(model, commit, patterns)
        if weight_files(folder):
            break
    return folder


def _fetch_files(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors

    from .transfer import snapshot

    try:
        return snapshot(model, revision, patterns, _UNWANTED)
    except errors.GatedRepoError:
        raise ConfigError(
            f"the model {model} is gated: ask for access on its Hugging Face page, then log in with "
            "`hf auth login` or set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"the model {model} has no revision {revision!r} on Hugging Face") from None
    except errors.RepositoryNotFoundError:
        raise ConfigError(
            f"the model {model} is not a folder, and cannot be downloaded from Hugging Face: it does not "
            "exist, or it is private and you must log in with `hf auth login` or set HF_TOKEN"
        ) from None
    except (OSError, ValueError) as error:
        pinned = f" at revision {revision!r}" if revision else ""
        raise ConfigError(
            f"the model {model} is not a folder, and cannot be downloaded from Hugging Face{pinned}: "
            f"{describe(error)}"
        ) from None
