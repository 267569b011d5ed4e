"""One line for each request."""

import json
import logging
import re
from datetime import datetime

import openai
import pytest

from support.host import until
from support.server import Server
from threaded_serve.http.protocols.chat import ChatCompletion

ASK = {"model": "m", "messages": [{"role": "user", "content": "a secret"}]}
BODIES = {
    "/v1/chat/completions": ASK,
    "/v1/completions": {"prompt": "a secret"},
    "/v1/responses": {"input": "a secret"},
    "/v1/messages": ASK | {"max_tokens": 9},
}
_WORD = r'"(?:[^"\\]|\\.)*"|[^\s"=]+'


def parse(line):
    match = re.fullmatch(rf"(\S+) (\w+) ({_WORD}) (\d+)((?: \w+=(?:{_WORD}))+)", line)
    assert match and line.isascii() and line.isprintable() and datetime.fromisoformat(match[1]).tzinfo
    words = dict(re.findall(rf"(\w+)=({_WORD})", match[5])) | {"path": match[3], "status": match[4]}
    return {key: json.loads(word) if word[0] == '"' else word for key, word in words.items()}


@pytest.fixture
def logged(caplog):
    """The fields of the one line that has this text."""
    caplog.set_level(logging.INFO, "threaded_engine.serve")

    def find(text):
        until(lambda: text in caplog.text)
        [line] = [line for line in caplog.messages if text in line]
        return parse(line)

    return find


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_line_has_the_id_that_the_client_saw(served, logged, path, stream):
    reply = served.http.post(path, json=BODIES[path] | {"stream": stream})
    seen = re.search(r'"id":"(.*?)"', reply.text)[1]
    line = logged(seen)
    assert line["id"] == reply.headers["x-request-id"] == reply.headers["request-id"]
    assert (line["path"], line["status"], line["model"], line["finish"]) == (path, "200", "a", "stop")
    assert int(line["prompt_tokens"]) == len(served.engine.tokenize(served.requests[-1]))
    assert 0 < float(line["first_token"][:-1]) + 0.001 <= float(line["total"][:-1]) + 0.001
    assert "secret" not in str(line) and "error" not in line


def test_the_counts_are_those_of_the_reply(served, logged):
    reply = served.http.post("/v1/completions", json={"prompt": ["one", "three"], "n": 3}).json()
    line, usage = logged(reply["id"]), reply["usage"]
    counts = (
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
        usage["completion_tokens"],
    )
    assert tuple(int(line[f"{kind}_tokens"]) for kind in ("prompt", "cached", "completion")) == counts


@pytest.mark.parametrize(
    ("path", "options", "status", "error"),
    [
        ("/v1/messages", {"content": "{"}, 400, "not valid JSON"),
        ("/v1/completions", {"json": {"prompt": "x" * 9000}}, 400, "9000 tokens"),
        ("/v1/completions", {"headers": {"origin": "http://page.example"}}, 403, "--allow-origin"),
        ("/health", {}, 405, "Not Allowed"),
        ("/nothing", {}, 404, "Not Found"),
    ],
)
def test_a_refusal_has_a_line(served, logged, path, options, status, error):
    line = logged(served.http.post(path, **options).headers["x-request-id"])
    assert line["status"] == str(status) and error in line["error"]


def test_so_has_a_fault_of_the_server(served, logged, monkeypatch):
    monkeypatch.setattr(ChatCompletion, "result", lambda self: 1 / 0)
    with pytest.raises(openai.InternalServerError) as raised:
        served.openai.chat.completions.create(**ASK, extra_headers={"connection": "close"})
    assert logged(raised.value.request_id)["status"] == "500"


def test_a_stream_that_is_left_or_fails_says_so(served, logged, monkeypatch):
    served.backend.say("x" * 8000)
    monkeypatch.setattr(served.backend, "step_seconds", 0.01)
    with served.openai.chat.completions.create(**ASK, stream=True) as chunks:
        left = next(chunks).id
    assert logged(left)["error"] == "the client hung up" and int(logged(left)["completion_tokens"]) > 0
    with served.http.stream("POST", "/v1/chat/completions", json=ASK | {"stream": True}) as reply:
        served.http.post("/admin/reset")
        reply.read()
    assert "aborted" in logged(reply.headers["x-request-id"])["error"]


def test_a_clients_text_stays_text(served, logged):
    text = '\n\x1b[2J\u2028" total=0s %s \\'
    reply = served.http.get("/" + "".join(f"%{byte:02x}" for byte in text.encode()) + "?key=secret")
    line = logged(reply.headers["x-request-id"])
    assert line["path"] == "/" + text and "secret" not in str(line)
    reply = served.http.post("/v1/chat/completions", json={"messages": [{"role": "user", text: 1}]})
    assert text in logged(reply.headers["x-request-id"])["error"]
    assert len(logged(served.http.get("/" + "x" * 9000).headers["x-request-id"])["path"]) < 400


def test_only_what_the_page_polls_is_left_out(served, logged, caplog):
    polled = served.http.get("/admin/metrics", headers={"referer": str(served.http.base_url.join("/"))})
    assert logged(served.http.get("/admin/metrics").headers["x-request-id"])["status"] == "200"
    assert polled.headers["x-request-id"] not in caplog.text


def test_a_server_logs_and_keeps_its_settings_over_every_save(tiny, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps({"model": str(tiny())}))
    with Server("--config", path, "--set", "generation.max_tokens=2", "--api-key", "secret") as server:
        path.write_text(json.dumps({"model": str(tiny()), "generation": {"max_tokens": 7, "seed": 1}}))
        until(lambda: "reloaded" in server.log)
        config = server.http.get("/admin/config", headers={"x-api-key": "secret"}).json()
        assert config["generation"] == {"max_tokens": 2, "seed": 1}
        refused = server.http.get("/v1/models").headers["x-request-id"]
        until(lambda: f"GET /v1/models 401 id={refused}" in server.log)
        assert "100% (" in server.log and "secret" not in server.log
