"""A config file is saved twice under an open stream: once broken, once with another model."""

import json
import queue
import sys
import tempfile
from pathlib import Path

from threaded_engine import Engine, EngineError

FIRST, SECOND = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
MESSAGES = [{"role": "user", "content": "Tell me a story."}]

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "config.json")
    path.write_text(json.dumps({"model": FIRST}))
    with Engine(path) as engine:
        results: queue.SimpleQueue[EngineError | None] = queue.SimpleQueue()
        engine.watch(path, results.put)
        stream = engine.stream(MESSAGES, max_tokens=400, ignore_eos=True)
        next(stream)

        for text in ('{"modle": "oops"}', json.dumps({"model": SECOND})):
            path.write_text(text)
            print("saved:", results.get() or "in force")

        print("a new request runs on", engine.generate(MESSAGES, max_tokens=8).model)
        *_, last = stream
        print(f"the open stream made all {last.completion_tokens} tokens on {last.model}")
