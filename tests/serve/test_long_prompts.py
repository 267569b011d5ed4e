"""SpecPrefill over HTTP."""

import pytest

from support.scripted_server import ScriptedServer

TEXT = "A long text. " * 60
USER = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def abridging():
    config = {"additional_models": ["draft"], "specprefill_keep": 0.3, "specprefill_threshold": 500}
    with ScriptedServer(**config, prefix_cache_mode="disable") as running:
        yield running


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": USER, "max_tokens": 1}),
        ("/v1/completions", {"prompt": TEXT, "max_tokens": 1}),
        ("/v1/responses", {"input": TEXT, "max_output_tokens": 1}),
        ("/v1/messages", {"messages": USER, "max_tokens": 1}),
    ],
)
def test_a_request_can_ask_to_be_read_whole(abridging, route, body):
    def skipped(**extra):
        before = abridging.engine.metrics()["skipped_tokens"]
        usage = abridging.http.post(route, json=body | extra).raise_for_status().json()["usage"]
        count = abridging.engine.metrics()["skipped_tokens"] - before
        assert "completions" not in route or usage["prompt_tokens_details"].get("skipped_tokens", 0) == count
        return count

    assert skipped(specprefill=False) == 0 < skipped()
    refusal = abridging.http.post(route, json=body | {"specprefill": "no"})
    assert (refusal.status_code, "specprefill" in refusal.text) == (400, True)
