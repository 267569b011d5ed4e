"""The list of models. Both vendors use one path, so each object has the fields of both."""

from datetime import UTC, datetime

from threaded_engine import EngineConfig

from ..fields import Json


def model_entry(config: EngineConfig, created: int) -> Json:
    context = config.max_single_sequence_length
    openai = {"object": "model", "created": created, "owned_by": "threaded-engine", "max_model_len": context}
    anthropic = {
        "type": "model",
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "display_name": config.model,
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }
    return {"id": config.model, **openai, **anthropic}


def model_list(entries: list[Json]) -> Json:
    first, last = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
    return {"object": "list", "data": entries, "has_more": False, "first_id": first, "last_id": last}
