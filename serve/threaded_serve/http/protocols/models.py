"""The list of models. Both vendors use one path, so each object has the fields of both."""

from datetime import UTC, datetime

from threaded_engine import EngineConfig

from ..errors import ApiError
from ..fields import Json
from ..names import Named, look_up, names


def model_list(config: EngineConfig | None, created: int) -> Json:
    entries = [_entry(named, created) for named in names(config).values()]
    first, last = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
    return {"object": "list", "data": entries, "has_more": False, "first_id": first, "last_id": last}


def find_model(config: EngineConfig | None, name: str | None, created: int) -> Json:
    if config is None:
        raise ApiError.no_such_model("there is no such model; no model is loaded")
    return _entry(look_up(config, name) or names(config)[str(config.model)], created)


def _entry(named: Named, created: int) -> Json:
    name, context, parent = named.name, named.context, {"parent": named.model} if named.adapter else {}
    openai = {"object": "model", "created": created, "owned_by": "threaded-engine", "max_model_len": context}
    anthropic = {
        "type": "model",
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "display_name": name,
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }
    return {"id": name, **openai, **anthropic, **parent}
