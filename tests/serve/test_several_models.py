"""Choosing among several models, through the official clients."""

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.scripted_server import ScriptedServer

MESSAGES = [{"role": "user", "content": "Hello"}]
MODELS = {"org/x": {"model": "b", "max_single_sequence_length": 100}, "y": {"model": "c"}}
ROUTES = {
    "chat": lambda s, name: s.openai.chat.completions.create(model=name, messages=MESSAGES, max_tokens=2),
    "stream": lambda s, name: list(
        s.openai.chat.completions.create(model=name, messages=MESSAGES, max_tokens=2, stream=True)
    )[-1],
    "completions": lambda s, name: s.openai.completions.create(model=name, prompt="Hello", max_tokens=2),
    "responses": lambda s, name: s.openai.responses.create(model=name, input="Hello", max_output_tokens=2),
    "messages": lambda s, name: s.anthropic.messages.create(model=name, messages=MESSAGES, max_tokens=2),
}


@pytest.fixture(scope="module")
def several():
    with ScriptedServer(models=MODELS, max_loaded_models=2) as running:
        running.openai.models.list()  # waits for the first load
        yield running


def finished(server):
    return {name: each["finished_requests"] for name, each in server.engine.metrics()["models"].items()}


@pytest.mark.parametrize("route", ROUTES)
def test_a_requests_model_chooses(several, route):
    for name in ["a", *MODELS]:
        before = finished(several)
        assert ROUTES[route](several, name).model == name
        assert finished(several) == before | {name: before[name] + 1}


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_name_is_a_404_that_lists_the_names(several, route):
    with pytest.raises((openai.NotFoundError, anthropic.NotFoundError), match="org/x") as refusal:
        ROUTES[route](several, "b")
    error = refusal.value.response.json()["error"]
    assert error["type"] == "not_found_error" if route == "messages" else error["code"] == "model_not_found"


def test_without_a_name_the_default_answers(several):
    reply = several.http.post("/v1/chat/completions", json={"messages": MESSAGES, "max_tokens": 1})
    assert reply.json()["model"] == "a"


def test_without_models_any_name_is_served(served):
    assert ROUTES["chat"](served, "gpt-4").model == served.openai.models.retrieve("gpt-4").id == "a"


def test_all_are_listed_and_count_their_own_tokens(several):
    for client in (several.openai, several.anthropic):
        assert [model.id for model in client.models.list()] == ["a", *MODELS]
        assert client.models.retrieve("org/x").max_model_len == 100
    assert (
        several.http.post("/tokenize", json={"model": "org/x", "prompt": "a"}).json()["max_model_len"] == 100
    )
    unknown = {"model": "z", "messages": MESSAGES}
    replies = [several.http.post(path, json=unknown) for path in ("/tokenize", "/v1/messages/count_tokens")]
    assert {reply.status_code for reply in [*replies, several.http.get("/v1/models/z")]} == {404}


def test_prometheus_has_each_models_series(several):
    ROUTES["chat"](several, "y")
    samples = [
        sample
        for family in text_string_to_metric_families(several.http.get("/metrics").text)
        for sample in family.samples
        if sample.name == "threaded_engine_model_finished_requests_total"
    ]
    assert {sample.labels["model"]: sample.value for sample in samples} == finished(several)


def test_an_entry_that_a_reload_adds_is_served(several):
    config = several.http.get("/admin/config").json()
    several.http.put("/admin/config", json=config | {"models": {"z": {"model": "d"}}}).raise_for_status()
    try:
        assert ROUTES["chat"](several, "z").model == "z"
        assert [model.id for model in several.openai.models.list()] == ["a", "z"]
    finally:
        several.http.put("/admin/config", json=config).raise_for_status()
