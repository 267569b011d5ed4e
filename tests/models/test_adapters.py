"""An adapter gives what its merged weights give, whatever else is in the batch."""

import pytest

from support import loras
from support.tiny_models import assert_greedy, text_logprobs

GREEDY = {"max_tokens": 8, "ignore_eos": True, "logprobs": True}
PROMPT = list(range(40, 70))


def assert_as_merged(host, folders, tolerance=0.03):
    """`folders` has the merged model of each adapter."""
    requests = {name: host.add(PROMPT, adapter=name, **GREEDY) for name in folders}
    outputs = {name: host.wait(request) for name, request in requests.items()}
    for name, output in outputs.items():
        assert_greedy(output, text_logprobs(folders[name], PROMPT, output.output_token_ids), tolerance)
    firsts = [output.logprobs[0].logprob for output in outputs.values()]
    assert len(set(firsts)) == len(firsts)


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3_moe", "mamba", "lfm2", "granitemoehybrid", "qwen3_5_text", "gemma4_text"]
)
def test_both_formats_beside_each_other_and_none(start, tiny, tmp_path, kernels, kind):
    base = tiny(kind)
    made = {"peft": loras.peft(tmp_path / "peft", base), "mlx": loras.mlx_lm(tmp_path / "mlx", base)}
    host = start(base, adapters={name: str(each.adapter) for name, each in made.items()})
    assert_as_merged(host, {None: base} | {name: each.merged for name, each in made.items()})
