"""Compares peak memory under several clients with the file's size and the KV that they use. Linux only."""

import argparse
import random
from pathlib import Path

from benchmarks.memory import peak_bytes
from llmsrv.graph import KvFormat
from llmsrv.models import load_model
from tests.server.running import serve, together


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=64, help="tokens in each prompt")
    parser.add_argument("--max-tokens", type=int, default=16, help="tokens in each reply")
    options = parser.parse_args()
    prompts = [
        random.Random(seed).choices(range(300, 20000), k=options.prompt_tokens) for seed in range(options.clients)
    ]
    with serve(options.model, "-t", -1) as server:
        server.timeout = None
        together(lambda prompt: server.complete(prompt, options.max_tokens), prompts)
        peak = peak_bytes(server.process.pid)
    size, tokens = options.model.stat().st_size, options.clients * (options.prompt_tokens + options.max_tokens)
    kv = tokens * KvFormat().sizes(load_model(options.model).graph)[0]
    print(f"peak {peak / 1e6:.0f} MB; the file is {size / 1e6:.0f} MB, and the KV {kv / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
