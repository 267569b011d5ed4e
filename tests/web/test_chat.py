"""The Chat view, in a browser."""

import io
import re

from PIL import Image
from playwright.sync_api import expect

from support.host import until
from threaded_engine.backend import create_backend


def test_a_reply_streams_folds_its_thinking_and_survives_a_reload(served, visit):
    served.backend.say("<think>Let me see.</think>It is **blue**, mostly.")
    served.backend.gate.allow(41)
    user = visit(served)
    user.send("What colour?")
    expect(user.reply.locator("strong")).to_have_text("blue")
    expect(user.button("Stop")).to_be_visible()
    served.backend.gate.set()
    expect(user.reply).to_contain_text("It is blue, mostly.")
    expect(user.reply.locator(".figures")).to_contain_text(
        re.compile(rf"[\d.]+ tokens/s{len(served.backend.script)} tokens")
    )
    expect(user.page.get_by_text("Let me see.")).to_be_hidden()
    user.page.get_by_text("Thought for").click()
    expect(user.page.get_by_text("Let me see.")).to_be_visible()

    served.backend.say("Yes")
    with user.page.expect_response("**/chat/completions"):
        user.page.get_by_label("Message", exact=True).fill("Sure?")
        user.page.keyboard.press("Enter")
    expect(user.reply.locator(".figures")).to_contain_text(re.compile(r"[1-9]\d* of \d+ cached"))
    assert re.search(r"What colour\?.*It is \*\*blue\*\*, mostly\..*Sure\?", served.prompt(), re.DOTALL)

    user.page.get_by_label("Message", exact=True).fill("Not sent yet")
    user.page.reload()
    expect(user.page.locator("#messages article")).to_contain_text(["What colour?", "blue", "Sure?", "Yes"])
    expect(user.page.get_by_label("Message", exact=True)).to_have_value("Not sent yet")
    user.button("New chat").click()
    expect(user.page.locator("#messages article")).to_have_count(0)
    user.button("Bring back the last chat").click()
    expect(user.page.locator("#messages article")).to_have_count(4)


def test_stop_regenerate_and_edit(served, visit):
    served.backend.say("One two three" + " four" * 1000)
    served.backend.gate.allow(9)
    user = visit(served)
    user.send("Count")
    expect(user.reply).to_contain_text("One two")
    user.button("Stop").click()
    expect(user.reply.locator(".figures")).to_contain_text("Stopped")
    expect(user.reply).to_contain_text("One two")
    before = served.engine.metrics()["generated_tokens"]
    served.backend.gate.set()
    until(lambda: not served.engine.metrics()["running"])
    assert served.engine.metrics()["generated_tokens"] - before < 4000

    served.backend.say("Five")
    user.button("Regenerate").click()
    expect(user.page.locator(".reply > .markdown")).to_have_text(["Five"])
    assert "One two" not in served.prompt()
    user.button("Edit").click()
    expect(user.page.get_by_label("Message", exact=True)).to_have_value("Count")
    expect(user.page.locator("#messages article")).to_have_count(0)


def test_the_model_and_the_settings_reach_the_engine(served, visit):
    other = {"model": "b", "adapters": {"poet": "verses"}}
    served.http.put("/admin/config", json={"model": "a", "models": {"other": other}}).raise_for_status()
    user = visit(served)
    expect(user.page.get_by_role("option")).to_have_text(["a", "other", "poet"])
    user.page.get_by_label("Model", exact=True).select_option("poet")
    user.button("Settings").click()
    user.page.get_by_label("System prompt").fill("Be brief.")
    for label, value in {"Temperature": "0", "Top k": "5", "Seed": "7", "Top p": "3"}.items():
        user.page.get_by_label(label).fill(value)
    user.send("Hello")
    expect(user.page.get_by_label("Top p")).to_be_focused()
    assert served.requests == []

    user.page.get_by_label("Top p").fill("0.5")
    user.page.reload()
    expect(user.page.get_by_label("Model", exact=True)).to_have_value("poet")
    user.ask("Hello")
    request = served.requests[-1]
    asked = request.generation_config
    assert (asked.temperature, asked.top_k, asked.seed, asked.top_p, asked.min_p) == (0, 5, 7, 0.5, None)
    assert (request.model, request.adapter) == ("other", "poet")
    assert served.prompt().startswith("<|im_start|>system\nBe brief.")


def test_errors_are_shown_and_nothing_is_lost(served, visit):
    user = visit(served)
    user.ask("long " * 2000)
    expect(user.reply.get_by_role("alert")).to_contain_text("maximum context length")
    user.button("Edit").click()

    served.backend.say("Half an answer" + "." * 2000)
    served.backend.gate.allow(16)
    user.send("Go")
    expect(user.reply).to_contain_text("Half an answer")
    served.backend.failures = 100
    served.backend.gate.set()
    expect(user.reply.get_by_role("alert")).to_contain_text("scripted failure")
    served.backend.failures = 0
    expect(user.reply).to_contain_text("Half an answer")


def test_an_image_goes_to_a_vision_model_only(serve, visit, tiny):
    config = {"model": str(tiny("idefics3")), "models": {"text": {"model": str(tiny())}}}
    server = serve(create_backend(), **config, generation={"max_tokens": 2})
    until(lambda: server.http.get("/health").status_code == 200)
    user = visit(server)
    photo = io.BytesIO()
    Image.new("RGB", (4096, 1024), "red").save(photo, "JPEG")
    with user.page.expect_file_chooser() as chooser:
        user.button("Attach an image").click()
    chooser.value.set_files(
        [
            {"name": "photo.jpg", "mimeType": "image/jpeg", "buffer": photo.getvalue()},
            {"name": "<b>notes.png", "mimeType": "image/png", "buffer": b"no image"},
        ]
    )
    expect(user.page.get_by_role("alert")).to_contain_text("<b>notes.png is not an image")

    user.page.get_by_label("Model", exact=True).select_option("text")
    expect(user.button("Attach an image")).to_be_hidden()
    user.send("What is it?")
    expect(user.page.get_by_role("alert")).to_contain_text("reads text only")

    user.page.get_by_label("Model", exact=True).select_option(index=0)
    user.ask("What is it?")
    expect(user.reply.locator(".figures")).to_contain_text("tokens/s")
    assert server.engine.metrics()["encoded_images"] == 1
    user.page.reload()
    expect(user.page.get_by_alt_text("An attached image")).to_have_js_property("naturalWidth", 2048)


def test_text_stays_text(served, visit):
    """The addresses are the test's own server. `visit` also fails on anything that the policy blocks."""
    user = visit(served)
    text = (
        f'<script>document.title = "ran"</script> <img src="{user.origin}lure" onerror="alert(1)">\n\n'
        f"![a picture]({user.origin}lure) [one](javascript:alert(1)) [two](JaVaScRiPt:alert(1)) "
        f'[three](data:text/html,x) [four](/admin/config) [five]({user.origin}"onclick="x)\n\n'
        "```<b>\n</code></pre><iframe>\n```"
    )
    served.backend.say(f"<think>{text}</think>{text}")
    user.ask(text)
    expect(user.page.locator(".question p")).to_have_text(text)
    expect(user.reply).to_contain_text('<script>document.title = "ran"</script>')
    expect(user.reply).to_contain_text("[one](javascript:alert(1))")
    expect(user.page.locator("#messages").locator("script, img, iframe, b, [onclick]")).to_have_count(0)
    links = user.reply.locator("a").evaluate_all("(links) => links.map((link) => link.href)")
    assert links and all(link.startswith(user.origin) and "admin" not in link for link in links)
    assert not [url for url in user.urls if "lure" in url]


def test_a_long_reply_is_followed_until_the_reader_scrolls_up_and_a_reload_keeps_it(served, visit):
    served.backend.say("a\n\n" * 30 + "middle\n\n" + "b\n\n" * 10 + "late" + "." * 500)
    served.backend.gate.allow(99)
    user = visit(served)
    user.send("Go")
    expect(user.page.get_by_text("middle")).to_be_in_viewport()
    user.page.locator("#scroller").evaluate("(area) => area.scrollTo(0, 0)")
    served.backend.gate.allow(40)
    expect(user.reply).to_contain_text("late")
    expect(user.page.locator(".question")).to_be_in_viewport()
    user.page.reload()
    expect(user.reply).to_contain_text("late")
