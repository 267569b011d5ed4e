"""A host that brings its own threads, and gets tokens through the callback."""

import sys
import threading

from threaded_engine import ChatData, EngineConfig, GenerationConfig, Request, RequestOutput, ThreadedEngine

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {"capital": "What is the capital of France?", "story": "Tell me a very long story."}
finished = threading.Semaphore(0)


def on_outputs(outputs: list[RequestOutput]) -> None:
    for output in outputs:
        if output.finished:
            print(f"{output.request_id} ({output.finish_reason}): {output.output_text}")
            finished.release()
        elif output.completion_tokens >= 20:
            engine.abort_request(output.request_id)  # any method may be called from here


engine = ThreadedEngine.create()
engine.init("auto", on_outputs)
loops = [
    threading.Thread(target=loop)
    for loop in (engine.run_background_loop, engine.run_background_stream_back_loop)
]
for loop in loops:
    loop.start()
try:
    engine.reload(EngineConfig(MODEL).asjson())
    for name, question in QUESTIONS.items():
        chat = ChatData([{"role": "user", "content": question}])
        engine.add_request(Request(name, [chat], GenerationConfig(temperature=0)))
    for _ in QUESTIONS:
        finished.acquire()
finally:
    engine.exit_background_loop()
    for loop in loops:
        loop.join()
