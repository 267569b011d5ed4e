"""Chat with documents on one engine: embed them, rerank the nearest, and stream an answer from the best.

python examples/document_chat.py [QUESTION [TEXT_FILE ...]]
"""

import sys
from pathlib import Path

from threaded_engine import Engine

CONFIG = Path(__file__).parents[1] / "configs/documents.json"
NOTES = """The ferry to the island leaves from pier four at nine, and returns at five.

Bicycles travel free on the ferry, but cars must be booked a day ahead.

The island's bakery is closed on Mondays. Its rye bread keeps for a week in a cloth.

The lighthouse was built in 1871, and has 212 steps."""

question, *files = sys.argv[1:] or ["When does the ferry leave?"]
text = "\n\n".join(Path(file).read_text(encoding="utf-8") for file in files) or NOTES
passages = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]

with Engine(CONFIG) as engine:
    # This model's vectors have the length 1, so their product is the cosine.
    nearness = engine.embed(passages, truncate=True) @ engine.embed([question])[0]
    nearest = [passages[index] for index in nearness.argsort()[-10:]]
    scores = engine.rerank(question, nearest, truncate=True)
    best = sorted(zip(scores, nearest, strict=True), reverse=True)[:2]
    for score, passage in best:
        print(f"{score:.2f}  {passage[:100]!r}")

    sources = "\n\n".join(passage for _, passage in best)
    prompt = f"{sources}\n\nAnswer from the text above: {question}"
    for output in engine.stream([{"role": "user", "content": prompt}]):
        print(output.new_text, end="", flush=True)
    print()
