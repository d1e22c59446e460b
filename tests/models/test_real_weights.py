"""Published models on the CPU backend, with their own tokenizers, against transformers in float32."""

import numpy as np
import pytest

from llmsrv.backend import Batch, RunnerOptions, Span
from llmsrv.formats.hub import repositories
from llmsrv.models import load_model
from llmsrv_cpu import CpuBackend
from tests.models.cases import log_probabilities, logits_of
from tests.models.oracles import ask_transformers

pytestmark = pytest.mark.oracle

QUERY = "Which tower opened in Paris in 1889?"
TEXT = "La tour Eiffel's 330 métres were unmatched till 1930 — 世界一! " * 3
AWKWARD = "\ufb01ve  \uff21\u2462 x\x01y\nПривет, мир. नमस्ते 😀 \U00013000 e\u0301 "  # noqa: RUF001
JOBS = {
    "gpt2": ("openai-community/gpt2", "write", [TEXT]),
    "embedder": ("sentence-transformers/all-MiniLM-L6-v2", "encode", [TEXT]),
    "multilingual": ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "encode", [TEXT + AWKWARD]),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "encode", [TEXT * 3]),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "rank", [QUERY, TEXT]),
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    jobs = {
        name: {"folder": repositories.download(repo), "task": task, "texts": texts}
        for name, (repo, task, texts) in JOBS.items()
    }
    found = ask_transformers(jobs, tmp_path_factory.mktemp("real"))
    return {name: (load_model(each["folder"]), each["tokens"].tolist(), each["logits"]) for name, each in found.items()}


def states(model, tokens, token_types=()):
    batch = Batch(
        tokens,
        [Span(0, len(tokens), list(range(32)))],
        last_hidden_rows=list(range(len(tokens))),
        token_types=token_types,
    )
    return CpuBackend().compile(model.graph, RunnerOptions(32)).start(batch).collect().last_hidden


def test_gpt2(answers):
    model, tokens, logits = answers["gpt2"]
    assert model.tokenizer.encode(TEXT, add_special=True, parse_special=True) == tokens
    difference = np.abs(log_probabilities(logits_of(model, tokens, CpuBackend())) - log_probabilities(logits)).max()
    print(f"gpt2: log-probabilities differ by {difference:.1e}")
    assert difference < 2e-3


@pytest.mark.parametrize("name", ["embedder", "multilingual", "mpnet"])
def test_an_embedder(answers, name):
    (model, tokens, expected), (text,) = answers[name], JOBS[name][2]
    assert (model.tokenizer.encode(text, add_special=True, parse_special=True), model.pooling) == (tokens, "mean")
    ours, theirs = (each.mean(axis=0, dtype=np.float64) for each in (states(model, tokens), expected))
    cosine = ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)
    print(f"{name}: the cosine is {cosine:.8f}")
    assert cosine > 0.99999


def test_the_reranker(answers):
    model, tokens, expected = answers["reranker"]
    prompt, second = model.ranker.prompt(QUERY, TEXT)
    assert prompt == tokens
    score = model.ranker.score(states(model, prompt, [int(at >= second) for at in range(len(prompt))])[0])
    print(f"reranker: {score:.4f} for {float(expected[0]):.4f}")
    assert abs(score - expected[0]) < 0.01
