"""Two engines and a host's own MLX work, from several threads: python tests/stress.py [SECONDS [SEED]]

It fails on a wrong answer or an unexpected error. On a hang it prints every thread's stack, and exits.
"""

import collections
import faulthandler
import itertools
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
from PIL import Image

from support import tiny_models
from threaded_engine import Engine, ImageData, TextData

HANG_SECONDS = 120
KINDS = ("llama", "qwen3_next", "idefics3")  # fused, recurrent and with images
PROMPTS = ("a", "one two three " * 5)
GREEDY = {
    "temperature": 0,
    "max_tokens": 6,
    "ignore_eos": True,
    "logit_bias": dict.fromkeys(range(260, 288), -100),
}
PICTURE = Image.new("RGB", (40, 30), "red")


class Stress:
    def __init__(self, root):
        self.models = []
        for kind in KINDS:
            (root / kind).mkdir()
            self.models.append(str(tiny_models.build(root / kind, kind)))
        self.answers = {}
        for model in self.models:
            with Engine(model) as engine:
                self.answers |= {(model, p): engine.generate(p, **GREEDY).output_token_ids for p in PROMPTS}
                self.exact = engine.metrics()["kernels"] != "stock"  # else a batch may tip a near tie
        self.engines = [Engine(model) for model in self.models[:2]]
        self.seer = Engine(self.models[2], idle_unload_seconds=0.05)

    def ask(self, rng, engine=None):
        prompts = rng.choices(PROMPTS, k=rng.randint(1, 3))
        outputs = (engine or rng.choice(self.engines)).generate_batch(prompts, **GREEDY)
        for prompt, output in zip(prompts, outputs, strict=True):
            if output.finish_reason != "abort":  # by a reset
                assert output.completion_tokens == GREEDY["max_tokens"]
                assert not self.exact or output.output_token_ids == self.answers[output.model, prompt]

    def leave_a_stream(self, rng):
        stream = rng.choice(self.engines).stream("b", **GREEDY | {"max_tokens": 4000, "temperature": 1})
        assert list(itertools.islice(stream, rng.randint(1, 40)))

    def show_a_picture(self, rng):
        prompt = [ImageData(PICTURE.rotate(rng.randrange(90))), TextData("what")]
        assert self.seer.generate(prompt, **GREEDY).finish_reason == "length"

    def reload(self, rng):
        settings = rng.choice([{}, {"lazy_load": True}, {"idle_unload_seconds": 0.01}, {"num_threads": 1}])
        rng.choice(self.engines).reload({"model": rng.choice(self.models), **settings})

    def reset(self, rng):
        rng.choice(self.engines).reset()

    def open_and_close(self, rng):
        with Engine(rng.choice(self.models)) as engine:
            self.ask(rng, engine)

    def compute(self, rng):
        size = rng.randint(1, 200)
        ones = mx.array(np.ones((size, size), np.float32))
        product = mx.fast.rms_norm(ones @ ones, None, 0)
        mx.async_eval(product)
        rng.choice([mx.clear_cache, mx.synchronize, mx.get_active_memory])()
        assert np.allclose(np.array(product), 1, atol=1e-3)

    def clear_cache(self, rng):
        mx.clear_cache()
        time.sleep(rng.random() / 100)

    def work(self, actions, seed, seconds):
        """Each of the actions runs at least once, however slow the machine."""
        rng, done, deadline = random.Random(seed), collections.Counter(), time.monotonic() + seconds
        try:
            while time.monotonic() < deadline or len(done) < len(actions):
                (action := rng.choice(actions))(rng)
                done[action.__name__] += 1
        finally:
            mx.clear_streams()
        return done

    def run(self, seconds, seed):
        roles = [
            [self.ask],
            [self.ask, self.leave_a_stream, self.show_a_picture],
            [self.ask, self.reload, self.reset, self.open_and_close],
            [self.compute, self.clear_cache],
        ]
        done = collections.Counter()
        while seconds > 0:  # in rounds, so that one stuck thread shows
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            seeds = [f"{seed} {seconds} {number}" for number in range(len(roles))]
            with ThreadPoolExecutor(len(roles)) as pool:
                done += sum(pool.map(self.work, roles, seeds, [min(seconds, 10)] * 4), collections.Counter())
            seconds -= 10
        for engine in [*self.engines, self.seer]:
            engine.close()
        return done


def main(seconds="10", seed="0"):
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)  # it needs no GIL
    with tempfile.TemporaryDirectory() as root:
        print("passed:", dict(Stress(Path(root)).run(float(seconds), seed)))


if __name__ == "__main__":
    main(*sys.argv[1:])
