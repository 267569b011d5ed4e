"""Every route through the official clients, on the real models."""

import base64
import json

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from support.real_models import REFERENCE, SMALL, TEXT_CASES, VISION, needs_kernels
from support.vocabulary import CHATML

pytestmark = needs_kernels

CASE = TEXT_CASES[0]
ASK = {"model": "any", "messages": CASE["messages"]}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "The weather in a city", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}, {"type": "function", "function": {"name": "now"}}]


def valid(kind, value):
    """The clients build their objects without checking them; this does check."""
    return pydantic.TypeAdapter(kind).validate_python(value.to_dict(warnings=False))


def test_chat_whole_and_streamed(server):
    reply = valid(
        ChatCompletion, server.openai.chat.completions.create(**ASK, logprobs=True, top_logprobs=2, user="u")
    )
    (choice,) = reply.choices
    assert (reply.model, choice.message.content, choice.finish_reason) == (SMALL, CASE["text"], "stop")
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(CASE["logprobs"], abs=0.1)
    assert bytes(choice.logprobs.content[0].top_logprobs[0].bytes) == b"The"

    stream = server.openai.chat.completions.create(
        **ASK, n=2, stop=" is", stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [valid(ChatCompletionChunk, chunk) for chunk in stream]
    for index in range(2):
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content or "" for choice in choices) == "The capital of France"
        assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "stop")
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 37, 10)
    assert last.usage.prompt_tokens_details.cached_tokens == 36


def test_chat_takes_every_shape_of_content(server):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": ""},
        {"role": "assistant", "content": None},
        {"role": "user", "content": "Hi"},
    ]
    reply = server.openai.chat.completions.create(model="m", messages=messages, max_completion_tokens=2)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (2, "length")


def test_completions_of_text_and_of_token_ids(server):
    create = server.openai.completions.create
    by_ids = valid(openai.types.Completion, create(model="m", prompt=CASE["prompt_token_ids"], logprobs=1))
    assert (by_ids.choices[0].text, by_ids.choices[0].logprobs.text_offset[:2]) == (CASE["text"], [0, 3])
    settings = {"model": "m", "prompt": ["One, two,", "Red, green,"], "n": 2, "max_tokens": 3, "echo": True}
    texts = [choice.text for choice in create(**settings).choices]
    assert [text[:4] for text in texts] == ["One,", "One,", "Red,", "Red,"]
    pieces = [chunk.choices[0] for chunk in create(**settings, stream=True)]
    assert ["".join(piece.text for piece in pieces if piece.index == index) for index in range(4)] == texts


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_streamed_tool_call_and_its_result(server, choice):
    with server.openai.chat.completions.stream(**ASK, tools=TOOLS, tool_choice=choice) as stream:
        (answer,) = stream.get_final_completion().choices
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content or None, call.id[:5]) == (
        "tool_calls",
        None,
        "call_",
    )
    assert choice == "required" or call.function.name == "weather"
    jsonschema.validate(
        json.loads(call.function.arguments),
        PARAMETERS if call.function.name == "weather" else {"maxProperties": 0},
    )
    messages = [
        *CASE["messages"],
        answer.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
    ]
    reply = server.openai.chat.completions.create(
        model="m", messages=messages, tools=TOOLS, tool_choice="none", max_tokens=4
    )
    assert reply.choices[0].message.tool_calls is None


class Place(pydantic.BaseModel):
    is_big: bool


def test_structured_output_in_every_protocol(server):
    assert server.openai.chat.completions.parse(**ASK, response_format=Place).choices[0].message.parsed
    assert server.openai.responses.parse(model="m", input="Paris?", text_format=Place).output_parsed
    assert server.anthropic.messages.parse(**ASK, max_tokens=30, output_format=Place).parsed_output
    reply = server.openai.chat.completions.create(
        **ASK, response_format={"type": "json_object"}, max_tokens=3
    )
    assert reply.choices[0].message.content.startswith("{")


def test_reasoning_in_every_protocol(server, reconfigure):
    reconfigure(
        chat_template=CHATML + "<think>",
        generation={"temperature": 0, "thinking_budget": 4, "ignore_eos": True},
    )
    whole = server.openai.chat.completions.create(**ASK, max_tokens=12).choices[0].message
    deltas = [
        chunk.choices[0].delta.to_dict()
        for chunk in server.openai.chat.completions.create(**ASK, max_tokens=12, stream=True)
    ]
    expected = [whole.reasoning_content, whole.content]
    assert [
        "".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")
    ] == expected
    assert all(expected) and "think>" not in "".join(expected)

    events = server.openai.responses.create(
        model="m", input=CASE["messages"], max_output_tokens=12, stream=True
    )
    response = [valid(ResponseStreamEvent, event) for event in events][-1].response
    assert [item.content[0].text for item in response.output] == expected
    assert (response.status, response.usage.output_tokens_details.reasoning_tokens > 3) == (
        "incomplete",
        True,
    )

    with server.anthropic.messages.stream(
        **ASK, max_tokens=12, thinking={"type": "enabled", "budget_tokens": 4}
    ) as stream:
        thinking, text = stream.get_final_message().content
    assert [thinking.thinking, text.text] == expected


def test_responses(server):
    whole = valid(
        Response, server.openai.responses.create(model="m", input=CASE["messages"][0]["content"], store=False)
    )
    assert (whole.output_text, whole.status, whole.usage.total_tokens) == (CASE["text"], "completed", 44)
    with server.openai.responses.stream(
        model="m", input=CASE["messages"], include=["message.output_text.logprobs"]
    ) as stream:
        assert [event.sequence_number for event in stream][:3] == [0, 1, 2]
        assert len(stream.get_final_response().output[0].content[0].logprobs) == 7

    tools, choice = [{"type": "function", **FUNCTION}], {"type": "function", "name": "weather"}
    with server.openai.responses.stream(model="m", input="Paris?", tools=tools, tool_choice=choice) as stream:
        (call,) = valid(Response, stream.get_final_response()).output
    jsonschema.validate(json.loads(call.arguments), PARAMETERS)
    history = [
        *whole.output,
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"},
    ]
    assert server.openai.responses.create(
        model="m", input=history, instructions="Be brief.", max_output_tokens=2
    ).usage


def total_input(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_anthropic_messages(server):
    messages = server.anthropic.messages
    whole = valid(anthropic.types.Message, messages.create(**ASK, max_tokens=99, stop_sequences=["Paris"]))
    assert (whole.content[0].text, whole.stop_reason, whole.stop_sequence) == (
        "The capital of France is ",
        "stop_sequence",
        "Paris",
    )
    with messages.stream(**ASK, max_tokens=3) as stream:
        cut = stream.get_final_message()
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == (
        "The capital of",
        "max_tokens",
        3,
    )
    assert total_input(cut) == messages.count_tokens(**ASK).input_tokens == 37
    started = [*CASE["messages"], {"role": "assistant", "content": "The capital of France"}]
    assert messages.create(model="m", messages=started, max_tokens=9).content[0].text == " is Paris."

    tools = [{"name": "weather", "input_schema": PARAMETERS}]
    with messages.stream(**ASK, max_tokens=99, tools=tools, tool_choice={"type": "any"}) as stream:
        called = stream.get_final_message()
    jsonschema.validate(called.content[0].input, PARAMETERS)
    result = {"type": "tool_result", "tool_use_id": called.content[0].id, "content": "Rain"}
    history = [
        *CASE["messages"],
        {"role": "assistant", "content": called.content},
        {"role": "user", "content": [result]},
    ]
    assert (
        called.stop_reason,
        messages.create(model="m", messages=history, tools=tools, max_tokens=2).role,
    ) == ("tool_use", "assistant")


def test_a_changing_billing_header_does_not_defeat_the_cache(server):
    for number in range(2):
        system = [
            {"type": "text", "text": text} for text in (f"x-anthropic-billing-header: n={number}", "Be kind.")
        ]
        reply = server.anthropic.messages.create(**ASK, system=system, max_tokens=1)
    assert reply.usage.input_tokens == 1


def test_images_in_every_protocol(server, reconfigure):
    data = base64.b64encode((REFERENCE / "blue-ellipse.png").read_bytes()).decode()
    url, question = f"data:image/png;base64,{data}", "What colour is the shape?"
    chat = [
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
                {"type": "text", "text": question},
            ],
        }
    ]
    with pytest.raises(openai.BadRequestError, match="text model"):
        server.openai.chat.completions.create(model="m", messages=chat)
    reconfigure(model=VISION, image_processor={"do_image_splitting": False})
    assert (
        server.openai.chat.completions.create(model="m", messages=chat, max_tokens=1)
        .choices[0]
        .message.content
        == " Blue"
    )
    parts = [
        {"type": "input_image", "image_url": url, "detail": "low"},
        {"type": "input_text", "text": question},
    ]
    assert (
        server.openai.responses.create(
            model="m", input=[{"role": "user", "content": parts}], max_output_tokens=1
        ).output_text
        == " Blue"
    )
    blocks = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        chat[0]["content"][1],
    ]
    reply = server.anthropic.messages.create(
        model="m", messages=[{"role": "user", "content": blocks}], max_tokens=1
    )
    assert (reply.content[0].text, reply.model) == (" Blue", VISION)


def test_models_tokenize_and_prometheus(server):
    assert [valid(openai.types.Model, model).id for model in server.openai.models.list()] == [SMALL]
    assert server.http.post("/tokenize", json=ASK).json() == {
        "tokens": CASE["prompt_token_ids"],
        "count": 37,
        "max_model_len": 8192,
    }
    assert server.http.post("/tokenize", json={"prompt": "word " * 9000}).json()["count"] > 8192
    assert server.http.get('/private"text').status_code == 404
    text = server.http.get("/metrics").text
    assert 'threaded_engine_state{state="ready"} 1.0' in text
    assert "threaded_engine_generated_tokens_total" in text
    assert "private" not in text


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_is_a_400_before_any_event(server, stream):
    long = {"model": "m", "messages": [{"role": "user", "content": "word " * 9000}], "stream": stream}
    with pytest.raises(openai.BadRequestError, match="8192") as refusal:
        server.openai.chat.completions.create(**long)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError) as refusal:
        server.anthropic.messages.create(**long, max_tokens=1)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"


def score(server, prompt, **settings):
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0} | settings
    return server.http.post("/v1/completions", json=body).raise_for_status()


def test_token_ids_are_scored_as_the_reference_scores_them(server):
    start, ids = len(CASE["prompt_token_ids"]), CASE["prompt_token_ids"] + CASE["token_ids"][:7]
    for extra in (0, 1):  # what comes next is the end token
        (choice,) = score(server, ids, max_tokens=extra).json()["choices"]
        columns = choice["logprobs"]
        assert {len(column) for column in columns.values()} == {len(ids) + extra}
        assert (columns["tokens"][0], columns["token_logprobs"][0], columns["top_logprobs"][0]) == (
            "<|im_start|>",
            None,
            None,
        )
        assert columns["token_logprobs"][start : len(ids)] == pytest.approx(CASE["logprobs"][:7], abs=0.1)
        assert (choice["text"], choice["finish_reason"]) == ("".join(columns["tokens"]), "length")
    (choice,) = score(server, CASE["token_ids"][:7], logprobs=None).json()["choices"]
    assert (choice["text"], choice["logprobs"]) == (CASE["text"], None)


def test_text_is_scored_whole_and_streamed(server):
    prompts, settings = ["Ice 🧊 is cold", "One"], {"n": 2, "max_tokens": 2}
    choices = score(server, prompts, **settings).json()["choices"]
    columns = choices[0]["logprobs"]
    assert columns["text_offset"][columns["tokens"].index(" cold")] == prompts[0].index(" cold")
    lines = score(server, prompts, **settings, stream=True).text.split("data: ")[1:-1]
    streamed = [json.loads(line.partition("\n")[0])["choices"][0] for line in lines]
    assert sorted(streamed, key=lambda choice: choice["index"]) == choices
    assert score(server, prompts[0], logprobs=None).json()["choices"][0]["text"] == prompts[0]
