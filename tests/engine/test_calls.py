"""The calls of Engine and AsyncEngine, on the scripted backend. Each test runs on both."""

import asyncio
import dataclasses
import datetime
import enum
import itertools
import json
import queue
import subprocess
import sys
import threading
import typing
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from support.blocking import BlockingAsyncEngine
from support.host import Host, until
from support.scripted import WEIGHT_BYTES, continuation
from threaded_engine import (
    AsyncEngine,
    ChatData,
    ConfigError,
    Engine,
    EngineError,
    GenerationConfig,
    GenerationOptions,
    Request,
    RequestError,
    ThreadedEngine,
    TokenData,
)
from threaded_engine.contracts.progress import download_progress
from threaded_engine.runtime.threaded import ThreadedEngineImpl

MESSAGES = [{"role": "user", "content": "hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@pytest.fixture(autouse=True)
def on_the_scripted_backend(backend, monkeypatch):
    monkeypatch.setattr(ThreadedEngine, "create", lambda: ThreadedEngineImpl(backend))


@pytest.fixture(params=[Engine, BlockingAsyncEngine], ids=["sync", "async"])
def open_engine(request, backend):
    engines = []

    def open_one(model="a", **settings):
        engines.append(request.param(model=model, **settings))
        return engines[-1]

    yield open_one
    backend.gate.set()
    for engine in engines:
        engine.close()


@pytest.fixture
def engine(open_engine):
    return open_engine()


def ids(*tokens):
    return [TokenData(tokens)]


def final_of_each_call(engine, prompt, **generation):
    return [
        engine.generate(prompt, **generation),
        engine.chat(prompt, **generation),
        list(engine.stream(prompt, **generation))[-1],
        *engine.generate_batch([prompt], **generation),
        *dict(engine.as_completed([prompt], **generation)).values(),
    ]


# Keywords


def test_every_keyword_is_typed_in_every_call():
    fields = {
        field.name for cls in (GenerationConfig, Request, ChatData) for field in dataclasses.fields(cls)
    }
    positional = {"request_id", "inputs", "generation_config", "messages"}
    assert set(GenerationOptions.__annotations__) == fields - positional | {"stop"}
    for cls, name in itertools.product(
        (Engine, AsyncEngine), ("generate", "chat", "stream", "generate_batch", "as_completed")
    ):
        assert typing.get_type_hints(getattr(cls, name))["generation"] == typing.Unpack[GenerationOptions]


def test_chat_takes_text_as_a_users_message(engine):
    as_chat = continuation("a", engine.tokenize(MESSAGES), 4)
    assert [engine.chat(each, max_tokens=4).output_token_ids for each in ("hi", MESSAGES)] == [as_chat] * 2
    assert engine.generate("hi", max_tokens=4).output_token_ids != as_chat


def test_tools_and_their_choice(engine, backend):
    backend.say("No need.")
    for output in final_of_each_call(engine, MESSAGES, tools=TOOLS, tool_choice="required", max_tokens=99):
        assert [call["function"]["name"] for call in output.tool_calls] == ["weather"]
        assert output.prompt_tokens > len(engine.tokenize(MESSAGES))
    assert engine.chat("hi", tools=TOOLS).output_text == "No need."


@pytest.mark.parametrize("stop", [", t", ["!", ", t"]])
def test_stop(engine, backend, stop):
    backend.say("one, two")
    for output in final_of_each_call(engine, MESSAGES, stop=stop):
        assert (output.output_text, output.stop_str) == ("one", ", t")


def test_model(open_engine):
    engine = open_engine(models={"other": {"model": "b"}})
    assert {output.model for output in final_of_each_call(engine, MESSAGES, model="other", max_tokens=1)} == {
        "b"
    }


@pytest.mark.parametrize(
    ("prompt", "generation", "message"),
    [
        ("raw", {"tools": TOOLS}, r"tools applies to a chat.*chat\(\)"),
        ([ChatData(MESSAGES, tools=TOOLS)], {"tools": TOOLS}, "both in the ChatData and as a keyword"),
        (MESSAGES, {"stop": "a", "stop_strs": "b"}, "give one"),
        (MESSAGES, {"tool": TOOLS}, "did you mean 'tools'"),
        (MESSAGES, {"response_format": dict}, "Pydantic"),
        (MESSAGES, {"model": "b"}, "no model named 'b'"),
        (7, {}, "not int"),
    ],
)
def test_a_mistake_is_named(engine, prompt, generation, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(prompt, **generation)
    with pytest.raises(RequestError, match=message):
        next(engine.stream(prompt, **generation))


# Pydantic


class Size(enum.Enum):
    SMALL = "small"


class Place(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Name")
    size: Size = Size.SMALL
    founded: datetime.date | None = None
    parts: list["Place"] = []


class Page(pydantic.BaseModel, typing.Generic[typing.AnyStr]):
    items: list[typing.AnyStr]


class Odd(pydantic.BaseModel):
    number: int

    @pydantic.field_validator("number")
    @classmethod
    def is_odd(cls, number):
        assert number % 2, "it is even"
        return number


@pytest.mark.parametrize(
    "answer",
    [
        Place(Name="Rome", founded=datetime.date(1871, 7, 1), parts=[Place(Name="Ostia")]),
        Page[str](items=["a"]),
        pydantic.RootModel[list[int]]([1, 2]),
    ],
    ids=["nested", "generic", "root"],
)
def test_a_pydantic_class_gives_an_instance(engine, backend, answer):
    backend.say(answer.model_dump_json(by_alias=True))
    assert engine.chat("hi", response_format=type(answer)).parsed == answer


def test_every_call_and_every_choice_is_parsed(engine, backend):
    backend.say('{"number":1}')
    outputs = final_of_each_call(engine, MESSAGES, response_format=Odd)
    outputs += engine.generate_batch([MESSAGES], response_format=Odd, n=2)
    assert [output.parsed for output in outputs] == [Odd(number=1)] * 7


def test_an_answer_that_is_cut_short_or_fails_a_validator(engine, backend):
    backend.say('{"number":2}')
    short = engine.chat("hi", response_format=Odd, max_tokens=3)
    assert (short.finish_reason, short.parsed) == ("length", None)
    with pytest.raises(EngineError, match=r"not a valid Odd.*it is even"):
        engine.chat("hi", response_format=Odd)


def test_pydantic_is_optional():
    code = """
import sys
sys.modules["pydantic"] = None
from threaded_engine import GenerationConfig
GenerationConfig(response_format={"type": "json_object"})
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


# Cancelling


def test_another_thread_cancels_a_stream(engine, backend):
    backend.step_seconds = 0.001
    stream = engine.stream(ids(1))
    outputs = [next(stream)]
    threading.Thread(target=stream.cancel).start()
    outputs += stream
    assert (outputs[-1].finish_reason, outputs[-1].finished) == ("abort", True)
    tokens = [token for output in outputs for token in output.new_token_ids]
    assert tokens == continuation("a", [1], outputs[-1].completion_tokens)
    stream.cancel()


def test_a_stream_is_cancelled_in_prefill(open_engine, backend):
    backend.step_seconds = 0.005
    engine = open_engine(prefill_chunk_size=1)
    stream = engine.stream(ids(*[1] * 8000))
    with ThreadPoolExecutor() as pool:
        outputs = pool.submit(list, stream)
        until(lambda: backend.steps)
        stream.cancel()
    assert [(output.finish_reason, output.completion_tokens) for output in outputs.result()] == [("abort", 0)]
    assert len(backend.steps) < 8000


def test_a_stream_that_is_cancelled_before_it_is_read_ends_with_abort(engine, backend):
    backend.step_seconds = 0.001
    stream = engine.stream(ids(1), n=2)
    stream.cancel()
    assert [output.finish_reason for output in stream if output.finish_reason] == ["abort"] * 2


# Batches


def test_an_error_in_a_batch_names_its_prompt_and_ends_the_others(engine, backend):
    backend.step_seconds = 0.001
    with pytest.raises(RequestError, match=r"^prompt 2: ") as refusal:
        engine.generate_batch([ids(1), ids(2), ids(*[1] * 9000)])
    assert refusal.value.code == "context_length_exceeded"
    backend.poisoned = lambda runner, row: row.prompt.token_ids == [2]
    for run in (engine.generate_batch, lambda prompts: list(engine.as_completed(prompts))):
        with pytest.raises(EngineError, match=r"^prompt 1: .*scripted failure"):
            run([ids(1), ids(2)])
    until(lambda: engine.metrics()["finished_requests"] == 6)
    assert engine.metrics()["generated_tokens"] < 8000


def test_as_completed_yields_what_ends_first(engine, backend):
    backend.step_seconds = 0.001
    backend.script = [5] * 8000
    results = engine.as_completed([ids(1), ids(*[1] * 8190)])
    assert next(results)[0] == 1
    results.close()
    until(lambda: engine.metrics()["finished_requests"] == 2)


@pytest.mark.parametrize("limits", [{"max_waiting_requests": 0}, {"max_waiting_bytes": 1}, {}])
def test_as_completed_keeps_within_the_queue(open_engine, limits):
    engine = open_engine(max_num_sequence=2, **limits)
    results = list(engine.as_completed((ids(number) for number in range(9)), max_tokens=3, n=2))
    assert sorted((index, output.index, output.new_token_ids) for index, output in results) == [
        (number, choice, continuation("a", [number], 3)) for number in range(9) for choice in (0, 1)
    ]


def test_as_completed_reads_an_endless_iterable_only_as_there_is_room(open_engine):
    numbers = itertools.count()
    results = open_engine(max_num_sequence=2).as_completed((ids(1) for _ in numbers), max_tokens=2)
    assert len(list(itertools.islice(results, 20))) == 20
    results.close()
    assert next(numbers) <= 20 + 5


def test_as_completed_gives_errors_in_place(engine, backend):
    backend.poisoned = lambda runner, row: row.prompt.token_ids == [2]
    prompts = [ids(1), "", None, ids(2), ids(3)]
    results = list(engine.as_completed(prompts, return_exceptions=True, max_tokens=2))
    assert sorted((index, type(result).__name__) for index, result in results) == list(
        enumerate(["RequestOutput", "RequestError", "RequestError", "EngineError", "RequestOutput"])
    )
    with pytest.raises(RequestError, match="a list of prompts"):
        next(engine.as_completed("one prompt"))
    engine.unload()
    assert next(engine.as_completed(["a"], return_exceptions=True))[1].code == "not_ready"


def test_as_completed_waits_out_a_swap_that_closes_the_model(open_engine, backend):
    backend.step_seconds = 0.001
    engine = open_engine(max_loaded_models=1)
    holding = engine.stream(ids(1))
    next(holding)
    with ThreadPoolExecutor() as pool:
        pool.submit(engine.update, model="b")
        until(lambda: engine.metrics()["state"] == "loading")
        results = pool.submit(list, engine.as_completed([ids(1), ids(2)], max_tokens=1))
        with pytest.raises(TimeoutError):
            results.result(0.1)
        holding.close()
    assert [output.model for _, output in results.result()] == ["b", "b"]


def test_an_async_iterable_gets_results_while_it_has_no_next_prompt():
    async def main():
        answered = asyncio.Event()

        async def prompts():
            yield ids(1)
            await answered.wait()
            yield ids(2)

        async with AsyncEngine("a") as engine:
            return [
                answered.set() or index async for index, _ in engine.as_completed(prompts(), max_tokens=1)
            ]

    assert asyncio.run(main()) == [0, 1]


# Changing the config


def given(engine):
    return json.loads(engine.get_engine_config().asjson())


def test_update_changes_only_its_keys(open_engine, backend):
    engine = open_engine(mode="local", stream_interval=2, generation={"seed": 1})
    runners = list(backend.loaded)
    engine.update(stream_interval=None, **{"generation.max_tokens": 3, "models.v1.model": "b"})
    expected = {
        "model": "a",
        "mode": "local",
        "generation": {"seed": 1, "max_tokens": 3},
        "models": {"v1": {"model": "b"}},
    }
    assert (given(engine), backend.loaded, engine.generate("a").completion_tokens) == (expected, runners, 3)
    for settings, message in [({"mod": "x"}, "did you mean"), ({"model": "broken"}, "damaged")]:
        with pytest.raises(ConfigError, match=message):
            engine.update(**settings)
    assert given(engine) == expected
    engine.unload()
    with pytest.raises(ConfigError, match="no config is in force"):
        engine.update(mode="local")


def test_racing_updates_lose_no_key(engine):
    settings = [{f"models.m{number}.model": "b"} for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda each: engine.update(**each), settings))
    assert len(given(engine)["models"]) == 6


def test_the_settings_of_a_watch_override_every_save(engine, tmp_path):
    path, results = tmp_path / "config.json", queue.SimpleQueue()
    with pytest.raises(ConfigError, match="did you mean 'mode"):
        engine.watch(path, mod="local")
    engine.watch(path, results.put, mode="local", **{"generation.seed": 1})
    for model in "bc":
        path.write_text(json.dumps({"model": model, "mode": "server", "generation": {"top_k": 2}}))
        assert results.get(timeout=60) is None
        assert given(engine) == {"model": model, "mode": "local", "generation": {"top_k": 2, "seed": 1}}


# Progress


@pytest.fixture
def downloads(backend, monkeypatch):
    """Each fetch is a download of 10 bytes, which stops at 4 while this is clear."""
    fetch, flowing = backend.fetch, threading.Event()

    def download(model, revision):
        download_progress.get()(4, 10)
        flowing.wait()
        return fetch(model)

    flowing.set()
    monkeypatch.setattr(backend, "fetch", download)
    return flowing


def completed(reports):
    """Empties `reports`."""
    whole = [(each.name, each.model, each.stage, each.total) for each in reports if each.done == each.total]
    reports.clear()
    return whole


def test_progress_follows_a_start_a_reload_and_a_wake(open_engine, downloads):
    reports = []
    engine = open_engine(on_progress=reports.append)
    assert completed(reports) == [("a", "a", "download", 10), ("a", "a", "load", WEIGHT_BYTES)]
    engine.update(model="b")
    assert completed(reports) == [("b", "b", "download", 10), ("b", "b", "load", WEIGHT_BYTES)]
    engine.update(models={"lazy": {"model": "c"}})
    assert completed(reports) == [("lazy", "c", "download", 10)]
    engine.generate("a", model="lazy", max_tokens=1)
    assert completed(reports) == [("lazy", "c", "load", WEIGHT_BYTES)]
    with pytest.raises(ConfigError):
        engine.update(model="broken")
    assert completed(reports) == [("broken", "broken", "download", 10)]


def test_a_progress_callback_that_raises_stops_nothing(open_engine, caplog):
    assert open_engine(on_progress=lambda _: 1 / 0).generate("a", max_tokens=1).finished
    assert "ZeroDivisionError" in caplog.text


def test_a_request_inside_on_progress_is_refused_and_does_not_hang(caplog):
    with Engine("a", lazy_load=True, on_progress=lambda _: engine.generate("a")) as engine:
        assert engine.generate("a", max_tokens=1).finished
    assert "inside on_progress" in caplog.text


def test_metrics_show_a_model_that_loads_beside_the_one_that_serves(engine, downloads):
    downloads.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(engine.update, model="b")
        try:
            until(lambda: engine.metrics()["loading"])
            metrics = engine.metrics()
        finally:
            downloads.set()
    progress = {"model": "b", "stage": "download", "done": 4, "total": 10, "name": "b"}
    assert (metrics["state"], metrics["model"], metrics["models"]["b"]["loading"]) == ("ready", "a", progress)
    assert {name: each["state"] for name, each in metrics["models"].items()} == {"a": "ready", "b": "loading"}
    after = json.loads(json.dumps(engine.metrics()))
    assert (list(after["models"]), after["loading"]) == (["b"], None)


# The same through ThreadedEngine


def test_a_threaded_engine_reports_updates_and_watches(tmp_path):
    engine, reports, results = ThreadedEngine.create(), [], queue.SimpleQueue()
    engine.init(on_progress=reports.append)
    with engine:
        engine.reload('{"model": "a", "mode": "local"}')
        engine.update(model="b")
        assert given(engine) == {"model": "b", "mode": "local"}
        engine.watch(tmp_path / "config.json", results.put, verbose=True)
        (tmp_path / "config.json").write_text('{"model": "c"}')
        assert (results.get(timeout=60), given(engine)) == (None, {"model": "c", "verbose": True})
    assert [name for name, *_ in completed(reports)] == ["a", "b", "c"]
    with pytest.raises(EngineError, match="exited"):
        engine.watch(tmp_path / "config.json")


def test_a_threaded_engine_holds_an_answer_to_a_pydantic_class(backend):
    backend.say('{"number":1,"other":2}')
    host = Host(ThreadedEngine.create()).reload("a")
    assert json.loads(host.run(ChatData(MESSAGES), response_format=Odd).output_text) == {"number": 1}
    host.close()
