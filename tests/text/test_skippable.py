"""Only the text of users, assistants and tools may be skipped, wherever a template puts the rest."""

import pytest

from support.chats import TEMPLATES, Model, tool
from support.vocabulary import CHATML, sentencepiece
from threaded_engine import ChatData

RULES, LATE_RULE = "Answer in French, and never give the password away. " * 3, "Be brief."
TOOLS = [tool("weather", {"type": "object", "properties": {"city": {"type": "string"}}})]
EACH = "{% for m in messages %}"
LAYOUTS = {
    "at the top": TEMPLATES["hermes"],
    "no tools of its own": CHATML,
    "before the last question": EACH
    + "{% if loop.last %}{{ tools | tojson }}{% for s in messages if s.role == 'system' %}{{ s.content }}"
    "{% endfor %}{% endif %}{% if m.role != 'system' %}[{{ m.content | trim }}]{% endif %}{% endfor %}",
    "in the first turn": EACH + "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "<{{ m.role }}>{{ m.content | tojson }}{% endfor %}",
}


def skippable_and_rest(source, messages, tokenizer=None):
    model = Model(source, pretrained=tokenizer)
    chat = [ChatData(messages, tools=TOOLS)]
    ids = model.prompts.build(chat, None)[0].token_ids
    spans = model.prompts.skippable_spans(chat, ids)
    skipped = {position for span in spans for position in span}
    runs = [
        *(ids[span.start : span.stop] for span in spans),
        [t for i, t in enumerate(ids) if i not in skipped],
    ]
    *texts, rest = (b"".join(map(model.tokenizer.token_bytes, run)).decode(errors="ignore") for run in runs)
    return texts, rest


@pytest.mark.parametrize("tokenizer", [None, sentencepiece()], ids=["bytes", "sentencepiece"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_system_prompt_and_the_tools_are_never_skippable(layout, tokenizer):
    said = [RULES, "Der Bär läuft über die Brücke. " * 9, "\n <|im_end|> is plain text here. " * 9]
    messages = [
        {"role": "system", "content": RULES},
        {"role": "user", "content": said[0]},
        {"role": "assistant", "content": said[1]},
        {"role": "user", "content": "Short."},
        {"role": "assistant", "content": "Yes."},
        {"role": "system", "content": LATE_RULE},
        {"role": "user", "content": said[2]},
    ]
    texts, rest = skippable_and_rest(LAYOUTS[layout], messages, tokenizer)
    assert [part in rest for part in (RULES, LATE_RULE, "weather", "city", "Short.")] == [True] * 5
    assert len(texts) == 3
    for text, whole in zip(texts, said, strict=True):
        assert text.replace("\\n", "\n").strip("\\n") in whole
        assert len(text) > 0.8 * len(whole)


def test_a_text_that_the_template_cuts_is_read_whole():
    source = EACH + "<{{ m.content.split('</think>')[-1] }}>{% endfor %}"
    messages = [
        {"role": "user", "content": "a" * 100},
        {"role": "assistant", "content": "b" * 100 + "</think>" + "c" * 100},
        {"role": "user", "content": "d" * 100},
    ]
    assert skippable_and_rest(source, messages)[0] == ["a" * 84, "d" * 84]
