"""The part of a reload that needs no weights, and so runs off the owner thread."""

from ..config.engine import EngineConfig, draft_model
from ..config.settings import check_fits
from ..contracts.backend import Backend, Checkpoint
from ..core.models.served_model import FetchedConfig
from ..errors import ConfigError, EngineError, describe
from ..text.frontend import Frontend


def fetch_config(backend: Backend, config: EngineConfig, serving: FetchedConfig | None) -> FetchedConfig:
    """Fetches and checks only what `serving` does not have already."""
    try:
        return _fetch(backend, config, serving)
    except EngineError:
        raise
    except BaseException as error:  # a model's files can make its libraries raise anything, or exit
        raise ConfigError(f"cannot use {config.model}: {describe(error)}") from error


def _fetch(backend: Backend, config: EngineConfig, serving: FetchedConfig | None) -> FetchedConfig:
    def fetch(name: str, revision: str | None, known: Checkpoint | None) -> Checkpoint:
        # A model whose folder has been removed may be in memory still, and then takes new settings.
        if (
            known
            and (known.name, known.revision) == (name, revision)
            and not (known.changed() and known.folder.exists())
        ):
            return known
        return backend.fetch(name, revision)

    checkpoint = fetch(str(config.model), config.revision, serving.checkpoint if serving else None)
    estimate, draft = backend.estimate(checkpoint, config.quantization), None
    if name := draft_model(config):
        draft = fetch(name, None, serving.draft if serving else None)
        if not (serving and serving.draft is draft and serving.checkpoint is checkpoint):
            _check_vocabularies(checkpoint, draft)
        estimate += backend.estimate(draft, None, draft=True)
    check_fits(config, backend.machine(), estimate, checkpoint.context_length)
    frontend = Frontend(backend, checkpoint, config, serving.frontend if serving else None)
    return FetchedConfig(config, frontend, draft, estimate)


def _check_vocabularies(target: Checkpoint, draft: Checkpoint) -> None:
    vocabulary = target.tokenizer.get_vocab()
    only_padding_differs = min(target.vocab_size, draft.vocab_size) >= len(vocabulary)
    if vocabulary != draft.tokenizer.get_vocab() or not (
        only_padding_differs or target.vocab_size == draft.vocab_size
    ):
        raise ConfigError(
            f"the draft model {draft.name} has a different vocabulary ({draft.vocab_size} tokens) from "
            f"{target.name} ({target.vocab_size}); choose one with the same tokenizer"
        )
