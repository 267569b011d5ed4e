"""Writes tiny-retrievers.json. It needs sentence-transformers, which the tests do not:

PYTHONPATH=tests python tests/reference/ask_sentence_transformers.py
"""

import json
import tempfile
from pathlib import Path

import sentence_transformers
import torch
import transformers

from support.tiny_retrievers import EMBEDDERS, QUERY, RERANKERS, TEXTS, TOO_LONG, build

# From the model card of Qwen3's reranker.
JUDGING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def vectors(folder):
    """The last is the query's, with the prompt of that name."""
    model = sentence_transformers.SentenceTransformer(str(folder))
    return [*model.encode([*TEXTS, TOO_LONG]), model.encode(QUERY, prompt_name="query")]


def logits(folder):
    model = sentence_transformers.CrossEncoder(str(folder), activation_fn=torch.nn.Identity())
    return model.predict([(QUERY, text) for text in [*TEXTS, TOO_LONG]])


@torch.no_grad()
def verdicts(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, architecture).from_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    found = [model(**tokenizer(JUDGING.format(QUERY, text), return_tensors="pt")).logits[0] for text in TEXTS]
    return [each[0] if each.ndim == 1 else each[-1, yes] - each[-1, no] for each in found]


with tempfile.TemporaryDirectory() as parent:
    answers = {"source": f"sentence-transformers {sentence_transformers.__version__}, float32"}
    for name in EMBEDDERS | RERANKERS:
        ask = vectors if name in EMBEDDERS else verdicts if name.startswith("Qwen3") else logits
        answers[name] = [each.tolist() for each in ask(build(Path(parent), name))]
rounded = json.loads(json.dumps(answers), parse_float=lambda text: round(float(text), 4))
lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in rounded.items()]
Path(__file__).with_name("tiny-retrievers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
