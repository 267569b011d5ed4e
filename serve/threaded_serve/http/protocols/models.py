"""The list of models. Both vendors use one path, so each object has the fields of both."""

from datetime import UTC, datetime

from threaded_engine import EngineConfig

from ..errors import ApiError
from ..fields import Json


def model_list(config: EngineConfig | None, created: int) -> Json:
    """From the complete config. The default model is first."""
    entries = [_entry(name, context, created) for name, context in _contexts(config).items()]
    first, last = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
    return {"object": "list", "data": entries, "has_more": False, "first_id": first, "last_id": last}


def find_model(config: EngineConfig | None, name: str | None, created: int) -> Json:
    contexts = _contexts(config)
    if config and not (name and config.models):
        name = config.model
    if name is None or name not in contexts:
        known = f"the models are {', '.join(map(repr, contexts))}" if contexts else "no model is loaded"
        raise ApiError(404, f"there is no such model; {known}", param="model", code="model_not_found")
    return _entry(name, contexts[name], created)


def _contexts(config: EngineConfig | None) -> dict[str, int | None]:
    if config is None:
        return {}
    named = {name: own.get("max_single_sequence_length") for name, own in (config.models or {}).items()}
    return {str(config.model): config.max_single_sequence_length, **named}


def _entry(name: str, context: int | None, created: int) -> Json:
    openai = {"object": "model", "created": created, "owned_by": "threaded-engine", "max_model_len": context}
    anthropic = {
        "type": "model",
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "display_name": name,
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }
    return {"id": name, **openai, **anthropic}
