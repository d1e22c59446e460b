"""Measures how far served probabilities are from float32 arithmetic on the same weights, for llmsrv and a peer.

The text is the start of a chapter of Python's language reference, which every Python has.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import numpy as np
from numpy.typing import NDArray

from llmsrv.models import load_model
from tests.models.cases import log_probabilities, logits_of
from tests.models.oracles import llama_server
from tests.server.running import serve

_TOP_TOKENS = 20
_FIRST_LENGTH = 8


def divergence(expected: NDArray[np.float32], top: list[dict[str, float]]) -> float:
    """Gives the KL divergence over the served top tokens, with all other tokens as one more outcome."""
    sides = expected[[int(each["id"]) for each in top]], [each["logprob"] for each in top]
    p, q = (np.exp(np.array(side, np.float64)) for side in sides)
    p, q = (np.append(side, max(1 - side.sum(), 1e-6)) for side in (p, q))
    return float(np.sum(p * np.log(p / q) - p + q))


def _served(client: httpx.Client, tokens: list[int], expected: NDArray[np.float32], stride: int) -> list[float]:
    found = []
    for length in range(_FIRST_LENGTH, len(tokens), stride):
        # The token that it writes is the text's next, since llama-server reports nothing for part of a character.
        body = {"prompt": tokens[:length], "n_predict": 1, "n_probs": _TOP_TOKENS, "logit_bias": [[tokens[length], 99]]}
        reply = client.post("/completion", json=body, timeout=600).raise_for_status().json()
        found.append(divergence(expected[length - 1], reply["completion_probabilities"][0]["top_logprobs"]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, such as -ctk, go to both servers.")
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", required=True, help="the path of llama-server")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--stride", type=int, default=2, help="tokens from one measured position to the next")
    options, flags = parser.parse_known_args()
    flags = ["-c", str(options.tokens + 16), "-np", "1", "-t", "-1", *flags]
    with serve(options.model, *flags) as server:
        text = " ".join(topics["execmodel"].split()).encode("ascii", "ignore").decode()
        tokens = server.call("/tokenize", content=text)["tokens"][: options.tokens]
        expected = log_probabilities(logits_of(load_model(options.model), tokens))
        ours = _served(server, tokens, expected, options.stride)
    with llama_server(options.model, *flags, program=options.peer, exact=False) as peer:
        theirs = _served(peer, tokens, expected, options.stride)
    for name, found in (("llmsrv", ours), ("peer", theirs)):
        error = np.std(found) / len(found) ** 0.5
        print(f"{name}: the mean is {np.mean(found):.2e} nats, ± {error:.1e}, over {len(found)} positions")


if __name__ == "__main__":
    main()
