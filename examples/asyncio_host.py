"""Several conversations on one event loop, in one batch."""

import asyncio
import sys

from threaded_engine import AsyncEngine

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


async def answer(engine: AsyncEngine, country: str) -> None:
    messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
    pieces = [output.new_text async for output in engine.stream(messages, temperature=0, max_tokens=24)]
    print(f"{country}: {''.join(pieces)}")


async def main() -> None:
    async with AsyncEngine(MODEL) as engine:
        await asyncio.gather(*(answer(engine, country) for country in ("France", "Japan", "Peru")))


asyncio.run(main())
