"""OpenAI's completions."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import orjson

from threaded_engine import RequestOutput, TextData, TokenData, TokenLogprob

from ..exchange import logprob_entry
from ..fields import Fields, Json
from .choices import ChoicesExchange, Place

MAX_PROMPTS = 2048
MAX_CHOICES = 16_384
MAX_SETTINGS_BYTES = 16 << 20  # each prompt gets a copy of the settings


class Completion(ChoicesExchange):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Fields) -> None:
        super().__init__(body)
        job = self.job
        job.prompts = _read_prompts(body)
        job.read_max_tokens(body, "max_tokens")
        job.generation |= body.take_all("response_format")
        if (alternatives := body.take("logprobs", int)) is not None:
            job.generation |= {"logprobs": True, "top_logprobs": alternatives}
        self._echo = body.take("echo", bool)
        if self._echo and (alternatives is not None or not isinstance(job.prompts[0], str)):
            body.refuse("echo", "is supported only for text prompts, and without logprobs")
        body.one_of("best_of", self.choices_per_prompt)
        if suffix := body.take("suffix", str):
            if self._echo or not isinstance(job.prompts[0], str):
                body.refuse("suffix", "goes only with text prompts, and without echo")
            job.prompts = [TextData(text, suffix=suffix) for text in job.prompts]
        body.finish()
        if len(job.prompts) * self.choices_per_prompt > MAX_CHOICES:
            body.refuse("n", f"times the number of prompts is over the limit of {MAX_CHOICES:,} choices")
        if len(job.prompts) * len(orjson.dumps(job.generation)) > MAX_SETTINGS_BYTES:
            limit = f"the limit of {MAX_SETTINGS_BYTES >> 20} MiB"
            body.refuse(
                "prompt", f"has too many items: the settings, counted once for each, are over {limit}"
            )
        self._offsets: Counter[Place] = Counter()

    def delta_choices(self, prompt_index: int, output: RequestOutput, first: bool) -> Iterator[Json]:
        text = (self.job.prompts[prompt_index] if self._echo and first else "") + output.new_text
        if text or output.logprobs or output.finish_reason:
            logprobs = self._legacy_logprobs((prompt_index, output.index), output.logprobs)
            yield {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def whole_choice(
        self, prompt_index: int, output: RequestOutput, logprobs: list[TokenLogprob] | None
    ) -> Json:
        return {
            "text": (self.job.prompts[prompt_index] if self._echo else "") + output.output_text,
            "logprobs": self._legacy_logprobs((prompt_index, output.index), logprobs),
            "finish_reason": output.finish_reason,
        }

    def _legacy_logprobs(self, place: Place, entries: list[TokenLogprob] | None) -> Json | None:
        if entries is None:
            return None
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in map(logprob_entry, entries):
            result["tokens"].append(entry["token"])
            result["token_logprobs"].append(entry["logprob"])
            result["top_logprobs"].append(
                {top["token"]: top["logprob"] for top in [*entry["top_logprobs"], entry]}
            )
            result["text_offset"].append(self._offsets[place])
            self._offsets[place] += len(entry["token"])
        return result


def _read_prompts(body: Fields) -> list[Any]:
    prompt = body.take("prompt", str, list, required=True)
    kinds = {str} if isinstance(prompt, str) else set(map(type, prompt))
    if isinstance(prompt, list) and kinds != {int} and len(prompt) > MAX_PROMPTS:
        body.refuse("prompt", f"has {len(prompt):,} prompts, over the limit of {MAX_PROMPTS:,}")
    if kinds == {str}:
        return [prompt] if isinstance(prompt, str) else prompt
    if kinds not in ({int}, {list}):
        body.refuse("prompt", "must be a string, a list of strings, of token ids, or of lists of token ids")
    return [TokenData(ids) for ids in ([prompt] if kinds == {int} else prompt)]
