"""What a server gives for SmolLM2 in each usual weight type, against float32 arithmetic on the same weights."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.divergence import divergence
from benchmarks.make_models import make
from llmsrv.models import load_model
from tests.models.cases import log_probabilities, logits_of
from tests.models.oracles import PEER
from tests.server.running import serve

pytestmark = pytest.mark.slow

TEXT = """The night train left the capital an hour late. Most passengers were asleep before it reached the mountains,
but the guard walked through every carriage twice, counting tickets and closing windows against the snow.

def count_words(lines):
    counts = {}
    for line in lines:
        for word in line.split():
            counts[word] = counts.get(word, 0) + 1
    return counts

Ice floats because it is less dense than liquid water. A lake therefore freezes from the top down, and fish can live
through the winter in the water that remains below."""
MOST_DIVERGENCE = {"F16": 1e-4, "Q8_0": 4e-3, "Q4_0": 4e-3, "Q4_K_M": 5e-3}  # the mean, in nats


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.mark.parametrize("weight_type", MOST_DIVERGENCE)
def test_served_probabilities_are_close_to_float32(folder, weight_type):
    if weight_type != "F16" and not PEER:
        pytest.skip("LLMSRV_PEER_SERVER names no llama-server, beside which llama-quantize would be")
    path = make(f"smol-{weight_type}", folder, PEER and Path(PEER).with_name("llama-quantize"))
    with serve(path, "-c", 512) as server:
        ids = server.call("/tokenize", content=TEXT)["tokens"]
        replies = {length: server.complete(ids[:length], 1, n_probs=20) for length in range(8, len(ids), 2)}
    expected = log_probabilities(logits_of(load_model(path), ids))
    divergences = [
        divergence(expected[length - 1], reply["completion_probabilities"][0]["top_logprobs"])
        for length, reply in replies.items()
    ]
    print(f"{weight_type}: the mean KL divergence is {np.mean(divergences):.2e}")
    assert np.mean(divergences) < MOST_DIVERGENCE[weight_type]
