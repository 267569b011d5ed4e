"""Bad bodies, limits, clients that leave, and the server's life. On a tiny model, for speed."""

import copy
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.host import until
from support.real_models import needs_kernels
from support.server import Server

CHAT, ENDLESS = "/v1/chat/completions", {"ignore_eos": True, "n": 16}
USER = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}, "strict": True}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    CHAT: {
        "messages": [
            *USER,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "x"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "s", "schema": {"type": "object"}},
        },
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"a": 1},
        "logit_bias": {"5": 1},
        "reasoning_effort": "low",
        "model": "m",
        "max_tokens": 1,
        "n": 1,
        "stop": ["x"],
        "seed": 1,
        "top_p": 1,
        "top_logprobs": 1,
        "priority": 0,
    },
    "/v1/completions": {
        "prompt": [[1, 2]],
        "max_tokens": 1,
        "logprobs": 1,
        "best_of": 1,
        "echo": False,
        "stream": True,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "x"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "tool_choice": "auto",
        "include": [],
        "reasoning": {"effort": "low"},
        "metadata": {},
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": USER[0]["content"]}],
            },
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "system": USER[0]["content"],
        "tool_choice": {"type": "tool", "name": "f"},
        "stop_sequences": ["x"],
        "max_tokens": 1,
    },
    "/tokenize": {"messages": USER},
}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "config.json"
    path.write_text(json.dumps({"model": str(tiny("qwen2")), "speculative_mode": "disable"}))
    with Server("--config", path) as running:
        yield running
        assert "Traceback" not in running.log


def places(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from places(item, (*path, key))


@pytest.mark.parametrize("route", BODIES)
def test_no_wrong_value_anywhere_in_a_body_gives_a_500(server, reconfigure, route):
    reconfigure(generation={"max_tokens": 1})
    assert server.http.post(route, json=BODIES[route]).status_code == 200
    for *parents, key in places(BODIES[route]):
        for wrong in (None, -1, 1e300, "", "x", True, [], [[]], {}, {"type": []}):
            container = body = copy.deepcopy(BODIES[route])
            for parent in parents:
                container = container[parent]
            container[key] = wrong
            reply = server.http.post(route, json=body)
            assert reply.status_code == 200 or (
                reply.status_code == 400 and reply.json()["error"]["message"]
            ), body
    for junk in (
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"a":' * 65 + b"1" + b"}" * 65,
        b"[" * 99999,
    ):
        assert server.http.post(route, content=junk).status_code == 400


@pytest.mark.parametrize(
    ("route", "extra"),
    [
        (CHAT, {"web_search_options": {}}),
        (CHAT, {"modalities": ["audio"]}),
        (CHAT, {"n": 129}),
        (CHAT, {"logit_bias": {"999999": 1}}),
        (CHAT, {"max_completion_tokens": 0}),
        ("/v1/completions", {"suffix": "x"}),
        ("/v1/responses", {"previous_response_id": "resp_1"}),
        ("/v1/messages", {"container": "c"}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, extra):
    reply = server.http.post(route, json=BODIES[route] | extra)
    assert (reply.status_code, next(iter(extra)) in reply.json()["error"]["message"]) == (400, True)


def test_size_limits(server):
    assert server.http.post(CHAT, content=(b" " * 2**20 for _ in range(65))).status_code == 413
    assert (
        server.http.post(CHAT, json={"messages": [{"role": "user", "content": "x " * 5_000_000}]}).status_code
        == 400
    )
    assert "1 MiB" in server.http.put("/admin/config", content=b" " * 2**21).text


def post_and_hold(server, body):
    """A request whose reply nobody reads."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
    connection.sendall(
        b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
        % (CHAT.encode(), len(data), data)
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_and_a_full_queue_is_a_429(server, reconfigure, stream):
    reconfigure(max_num_sequence=1, max_waiting_requests=1, prefill_chunk_size=1)
    for prompt in ("decoding", "still in prefill " * 900):
        server.http.post("/admin/reset")
        running = post_and_hold(
            server, {"messages": [{"role": "user", "content": prompt}], "stream": stream, **ENDLESS}
        )
        until(lambda: server.metrics()["steps"] > 50)
        waiting = post_and_hold(server, {"messages": USER, "stream": stream, **ENDLESS})
        until(lambda: server.metrics()["waiting"] > 16)
        assert server.http.post(CHAT, json={"messages": USER}).status_code == 429
        for finished, connection in enumerate((waiting, running), 1):
            connection.close()
            until(lambda finished=finished: server.metrics()["finished_requests"] == finished, 10)
        assert (server.metrics()["running"], server.metrics()["waiting"]) == (0, 0)


def test_a_quiet_stream_gets_keep_alives_and_an_unload_ends_it_with_an_error(server, reconfigure):
    reconfigure(max_num_sequence=1)
    with post_and_hold(server, {"messages": USER, **ENDLESS}):
        until(lambda: server.metrics()["running"])
        with server.http.stream("POST", CHAT, json={"messages": USER, "stream": True}) as reply:
            lines = reply.iter_lines()
            assert next(lines) == ": keep-alive"
            server.http.post("/admin/unload")
            assert "aborted" in "".join(lines)
    health = server.http.get("/health")
    assert (health.status_code, health.json()) == (503, {"status": "unloaded"})
    assert server.http.post(CHAT, json={"messages": USER}).status_code == 503


def test_the_config_as_given_and_complete(server):
    assert "max_num_sequence" not in server.http.get("/admin/config").json()
    assert server.http.get("/admin/config?complete=true").json()["max_num_sequence"] == 128
    refusal = server.http.put("/admin/config", json={"model": "./absent"})
    assert (refusal.status_code, server.http.get("/health").status_code) == (400, 200)


@needs_kernels
def test_saving_a_broken_config_and_then_another_model_fails_no_request(tiny, tmp_path):
    path, models, done = tmp_path / "config.json", set(), threading.Event()
    path.write_text(json.dumps({"model": str(tiny())}))

    def client():
        while not done.is_set():
            models.add(server.openai.chat.completions.create(model="m", messages=USER, max_tokens=20).model)

    with Server("--config", path) as server, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            path.write_text("{broken")
            until(lambda: "not reloaded" in server.log)
            path.write_text(json.dumps({"model": str(tiny("qwen2"))}))
            until(lambda: len(models) == 2)
        finally:
            done.set()
        assert [each.exception() for each in clients] == [None] * 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_listens_before_it_loads_and_drains_before_it_exits(tiny, number):
    with Server("--model", tiny("qwen2"), "--drain-seconds", 3, wait=False) as server:
        assert server.http.get("/health").json() == {"status": "loading"}
        server.wait()
        create = server.openai.chat.completions.create
        with post_and_hold(server, {"messages": USER, "ignore_eos": True, "n": 2, "logprobs": True}):
            short = create(
                model="m", messages=USER, max_tokens=40, stream=True, extra_body={"ignore_eos": True}
            )
            server.process.send_signal(number)
            assert [chunk.choices[0].finish_reason for chunk in short][-1] == "length"
            assert (server.process.wait(30), "Traceback" in server.log) == (0, False)
