"""From a model's name to its files on this machine."""

import contextlib
import contextvars
import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from huggingface_hub import constants

from ...config.reading import is_gguf
from ...errors import ConfigError, describe
from ..retrieval.recipe import may_lack_modules
from .folder import INDEX, MODULE_WEIGHTS, MODULES, read_index, read_json, weight_files
from .gguf.config import check_architecture
from .gguf.names import matching, models_among, parts_of

_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", MODULE_WEIGHTS]
_UNWANTED = ["onnx/*", "original/*", "runs/*", "consolidated*"]


def locate(model: str, revision: str | None, vet: Callable[[Path], object]) -> Path:
    """A folder, or a GGUF file.

    `vet` sees a download when it has only config.json and the indexes, and raises to stop it."""
    path, (repo, colon, wanted) = Path(os.path.expanduser(model)), model.partition(":")
    if os.path.exists(path):
        if not os.path.isdir(path) and not is_gguf(model):
            raise ConfigError(
                f"the model {model} is a file, and not GGUF; give the folder that holds config.json"
            )
        if revision:
            kind = "folder" if os.path.isdir(path) else "file"
            raise ConfigError(f"revision pins a model on Hugging Face, but {model} is a {kind}; remove it")
        if os.path.isdir(path) and (files := models_among(os.listdir(path))) and not weight_files(path):
            raise ConfigError(f"{model} has no safetensors; give one of its GGUF files: {', '.join(files)}")
        return path.absolute()
    if not colon and is_gguf(model):
        raise ConfigError(f"the model file {model} does not exist; for one on Hugging Face, write REPO:QUANT")
    if _is_path(repo):
        raise ConfigError(f"the model folder {model} does not exist")
    if colon:
        return _cached_gguf(repo, wanted, revision) or _download_gguf(repo, wanted, revision)
    return _cached(model, revision) or _download(model, revision, vet)


def locate_adapter(source: str, config: str, weights: Sequence[str]) -> Path:
    """A whole adapter has `config` and one of `weights`."""
    if os.path.isdir(path := os.path.expanduser(source)):
        return Path(path).absolute()
    if os.path.exists(path):
        raise ConfigError(f"it is a file; give the folder that holds {config}")
    if _is_path(source):
        raise ConfigError("the folder does not exist")
    cached = _snapshot(source, None)
    if (cached / config).exists() and any((cached / name).exists() for name in weights):
        return cached
    return _fetch_files(source, None, [config, *weights])


def _is_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name


def fetch_beside(model: str, folder: Path, patterns: list[str]) -> None:
    """Adds to a download the files of this kind that it has on the Hub, if that can be reached."""
    if not os.path.exists(os.path.expanduser(model)):
        with contextlib.suppress(ConfigError):
            _fetch_files(model, folder.name, patterns)


def _snapshot(repo: str, revision: str | None) -> Path:
    """Where the Hugging Face cache would have it. The library's own look-up is slow to import."""
    home, commit = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}"), revision or "main"
    with contextlib.suppress(OSError, ValueError):
        commit = (home / "refs" / commit).read_text().strip()
    return (home / "snapshots" / commit).absolute()


def _cached(model: str, revision: str | None) -> Path | None:
    """A complete copy in the cache is used as it is: no network, and no model that changes unasked."""
    folder = _snapshot(model, revision)
    with contextlib.suppress(OSError, ValueError):
        needed = [folder / "config.json", *weight_files(folder)]
        if len(needed) > 1 and all(path.exists() for path in needed) and any(folder.glob("tokenizer*")):
            return None if may_lack_modules(folder, read_json(folder / "config.json")) else folder
    return None


def _cached_gguf(repo: str, wanted: str, revision: str | None) -> Path | None:
    folder = _snapshot(repo, revision)
    with contextlib.suppress(OSError, ValueError):
        found = matching([path.relative_to(folder).as_posix() for path in folder.rglob("*")], wanted)
        if len(found) == 1 and all(path.exists() for path in parts_of(folder / found[0])):
            return folder / found[0]
    return None


def _download_gguf(repo: str, wanted: str, revision: str | None) -> Path:
    files, architecture = _look_up(repo, revision)
    found = matching(files, wanted)
    if len(found) != 1:
        offered = ", ".join(found or models_among(files)) or "none"
        problem = "several GGUF files" if found else "no GGUF file"
        raise ConfigError(
            f"{repo} has {problem} for {wanted!r}; after the colon, name one of its files: {offered}"
        )
    if architecture not in (None, "clip"):  # an image encoder's
        check_architecture(repo, architecture)
    parts = [glob.escape(part.as_posix()) for part in parts_of(Path(found[0]))]
    return _fetch_files(repo, revision, parts) / found[0]


def _download(model: str, revision: str | None, vet: Callable[[Path], object]) -> Path:
    # These few bytes decide the total, so they are fetched outside the context that reports progress.
    folder = contextvars.Context().run(_fetch_files, model, revision, ["config.json", INDEX, MODULES])
    if not (folder / "config.json").exists():
        _point_to_gguf(model, revision)
    vet(folder)
    commit = folder.name  # the branch may move on meanwhile
    listed = [glob.escape(name) for name in set(read_index(folder).values())]
    # The weights come last, so a copy that has them all is complete.
    for patterns in filter(None, (listed, ["model*.safetensors"], ["*.safetensors"])):
        _fetch_files(model, commit, _DESCRIPTIONS, patterns)
        if weight_files(folder):
            return folder
    _point_to_gguf(model, commit)
    return folder


def _point_to_gguf(repo: str, revision: str | None) -> None:
    if files := models_among(_look_up(repo, revision)[0]):
        raise ConfigError(f"{repo} has GGUF files; write {repo}:QUANT to choose among {', '.join(files)}")


def _look_up(repo: str, revision: str | None) -> tuple[list[str], str | None]:
    """A repository's files, and the architecture of one of those that are GGUF."""
    from huggingface_hub import model_info

    with _in_words(repo, revision):
        about = model_info(repo, revision=revision)
    return [file.rfilename for file in about.siblings or []], (about.gguf or {}).get("architecture")


def _fetch_files(model: str, revision: str | None, *rounds: list[str]) -> Path:
    from .transfer import snapshot

    with _in_words(model, revision):
        return snapshot(model, revision, rounds, _UNWANTED)


@contextlib.contextmanager
def _in_words(model: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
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
