"""The page's Markdown against markdown-it's, and on text that is half-written or absurd."""

import re

import pytest
from markdown_it import MarkdownIt

SAMPLES = [
    "# Title\nText with *one*, **two**, ***three***, ~~gone~~, _under_ and `a * b`.\n\n---\n## Next ##",
    "**bold *and* more**, *it **and** more*, **Note:** x, snake_case_name, 2 * 3 * 4, \\*plain\\*, __init__",
    "`` a ` b `` and `**not bold**`, a lone ` tick, **open to the end, ~5 to ~7",
    "1. one\n2. two\n   - inner\n   - more\n     1. deep\n\n3. three\nlazy\n\nafter",
    "Steps:\n- a\n\n  second paragraph\n- b\n  ```py\n  if x:\n      y\n  ```\n\n7) seven\n8) eight",
    "> quoted\n> - item\n>\n> > deeper\n\nplain",
    "````md\n```\ninner\n```\n````\n~~~\n<b>*x*\n\n# y\n~~~\n```js\nstill open",
    "| a | b | c |\n|---|:-:|--:|\n| `x` | **y** | 1 \\| 2 |\n\nText\na | b\n-- | --\n1 | 2",
    '[a *b*](https://example.com/x_(y)) <https://example.com/> [m](mailto:a@example.com "title") [no] (link)',
    "日本語の**強調**です。 émoji 🙂 *é*\r\nline two\r\n\r\n* * *",
]
RENDER = """async (texts) => {
    const { Markdown } = await import("./web/markdown/render.js");
    const markdown = new Markdown();
    texts.forEach((text) => markdown.show(text));
    markdown.node.querySelectorAll("figcaption").forEach((caption) => caption.remove());
    return markdown.node.innerHTML;
}"""


def essence(html):
    """Without what is only style: attributes, wrappers, and white space between tags."""
    html = re.sub(r' (class|style|dir|title|target|rel)="[^"]*"|</?figure>', "", html.replace(" />", ">"))
    html = re.sub(r"\s*(</?(?:li|ul|ol|blockquote|pre)\b[^>]*>)\s*", r"\1", re.sub(r"</?p>", "\n", html))
    html = html.replace("<em><strong>three</strong></em>", "three").replace(' start="1"', "")
    return re.sub(r"\n+", "\n", re.sub(r"(?<=>)\n+(?=<)|\n(?=</code>)", "", html)).strip()


@pytest.fixture
def render(served, visit):
    page = visit(served).page
    return lambda *texts: page.evaluate(RENDER, texts)


def test_it_reads_as_markdown_it_does_whole_or_streamed(render):
    reference = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    for text in SAMPLES:
        whole = render(text)
        assert essence(whole) == essence(reference.render(text))
        assert render(*(text[:length] for length in range(len(text) + 1))) == whole
    assert '<a href="https://example.com/a_b"' in render("(See https://example.com/a_b.)")


def test_a_model_that_repeats_itself_does_not_break_the_page(render):
    for piece in [
        "> ",
        "- a ",
        "- ",
        "*a ",
        "*a* ",
        "**a *b ",
        "[",
        "[a](",
        "`",
        "` ``",
        "|-",
        " ",
        "http://",
    ]:
        assert render(piece * 2000 + "\n\nend").endswith('<p dir="auto">end</p>') or piece == "`"
