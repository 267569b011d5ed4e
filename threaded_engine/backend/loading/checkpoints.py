"""Finds a model's files and checks them, without reading a weight. Runs on any thread."""

import functools
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...contracts.backend import Checkpoint
from ...errors import ConfigError
from ..retrieval.families import keys_read
from ..retrieval.recipe import Recipe, is_retriever, read_recipe
from .crew import Crew, finish
from .digests import digest
from .download import locate
from .families import find_family, names_read
from .folder import FolderState, model_files, read_index, read_json, read_optional_json
from .sources import Safetensors, WeightSource
from .translation import Translation, translate

logger = logging.getLogger("threaded_engine")


@dataclass(frozen=True, eq=False, kw_only=True)
class MlxCheckpoint(Checkpoint):
    translation: Translation
    weights: WeightSource
    state: FolderState  # whatever reads the folder later does so under `state.unchanged()`
    recipe: Recipe | None = None  # of an embedder or a reranker

    @property
    def config(self) -> Mapping[str, Any]:
        """With the language model's keys on top."""
        return self.translation.text

    def changed(self) -> bool:
        return self.state.changed()

    def digest(self) -> str:
        """A hash of the weights' files. It reads them the first time that this machine is asked."""
        with self.state.unchanged():
            return finish(digest(self.weights.files, Crew()))


def fetch(model: str, revision: str | None = None) -> MlxCheckpoint:
    folder = locate(model, revision, functools.partial(_vet, model))
    state = FolderState(folder, model_files)
    with state.unchanged():
        checkpoint = _inspect(model, revision, folder, state)
    for notice in checkpoint.translation.notices:
        logger.warning("%s: %s", model, notice)
    if (folder / "adapter_config.json").exists():
        logger.warning("%s: the adapter of its adapter_config.json is not applied to its weights", model)
    return checkpoint


def _vet(model: str, folder: Path) -> None:
    """Refuses what cannot run, before there are weights to tell whether its image encoder was kept."""
    written, names = _read_config(model, folder), read_index(folder)
    sees = _sees(written, names) if names else bool(written.get("vision_config"))
    try:
        _translate(model, folder, written, sees, names)
    except ConfigError:
        if not written.get("vision_config"):
            raise
        _translate(model, folder, written, not sees, names)


def _inspect(model: str, revision: str | None, folder: Path, state: FolderState) -> MlxCheckpoint:
    written = _read_config(model, folder)
    weights = Safetensors(model, folder)
    vision = _sees(written, weights.shapes)
    translation = _translate(model, folder, written, vision, weights.shapes)
    generation = read_optional_json(folder / "generation_config.json")
    tokenizer = _load_tokenizer(model, folder)
    # As written: a family's default end token need not be one of this tokenizer's.
    sources = (generation, written, written.get("text_config") or written.get("llm_config") or {})
    end_tokens = _flatten([*(source.get("eos_token_id") for source in sources), tokenizer.eos_token_id])
    vocab_size = translation.text.get("vocab_size") or max(
        (shape[0] for name, shape in weights.shapes.items() if "embed_tokens" in name), default=len(tokenizer)
    )
    template = read_optional_json(folder / "chat_template.json").get("chat_template") if vision else None
    retrieves = is_retriever(model, folder, written)
    recipe = read_recipe(model, folder, translation, weights, tokenizer) if retrieves else None
    return MlxCheckpoint(
        name=model,
        revision=revision,
        folder=folder,
        vocab_size=vocab_size,
        context_length=recipe.max_length if recipe else translation.context_length,
        generation_config=generation,
        eos_token_ids=frozenset(token for token in end_tokens if 0 <= token < vocab_size),
        tokenizer=tokenizer,
        chat_template=template or tokenizer.chat_template,
        vision=vision,
        translation=translation,
        weights=weights,
        state=state,
        recipe=recipe,
    )


def _read_config(model: str, folder: Path) -> dict[str, Any]:
    if (folder / "config.json").is_file():
        return read_json(folder / "config.json")
    if (folder / "adapter_config.json").exists():
        raise ConfigError(f"{model} has an adapter_config.json and no config.json: it is not a whole model")
    raise ConfigError(f"{model} has no config.json, so it is not a model that MLX reads")


def _sees(config: Mapping[str, Any], weight_names: Collection[str]) -> bool:
    has_tower = any(word in name for name in weight_names for word in ("vision", "visual", "image"))
    return bool(config.get("vision_config")) and has_tower


def _translate(
    model: str, folder: Path, written: Mapping[str, Any], vision: bool, weights: Collection[str]
) -> Translation:
    if is_retriever(model, folder, written):
        return translate(model, written, keys_read(model, written), weights)
    return translate(model, written, names_read(find_family(model, written, vision)), weights)


def _load_tokenizer(model: str, folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "tokenizer.model", "vocab.*")):
        raise ConfigError(f"{model} has no tokenizer.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # noqa: BLE001 - transformers validates config.json, in ways that MLX does not need
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, config=PreTrainedConfig())
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"{model} has a tokenizer that the tokenizers library cannot run; add a tokenizer.json"
        )
    return tokenizer


def _flatten(values: list[Any]) -> list[int]:
    return [
        t for value in values for t in (value if isinstance(value, list) else [value]) if isinstance(t, int)
    ]
