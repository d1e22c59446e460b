"""Times 16 streams over four LoRA adapters, against llmsrv with no adapters loaded and against a peer with the same.

    python -m benchmarks.adapters smol-Q8_0.gguf a.gguf b.gguf --peer llama-server

With fewer than four files, some are loaded twice, each time as an adapter of its own. Every turn starts a fresh server.
"""

import argparse
import itertools
import shlex
import time
from pathlib import Path
from statistics import median

from benchmarks.race import fresh_server, random_prompt
from tests.server.running import COMMAND, together

_STREAMS, _ADAPTERS, _PROMPT_TOKENS = 16, 4, 16


def rate(command: list[str], model: Path, adapters: list[Path], tokens: int, seed: int) -> float:
    """Gives the tokens a second of all streams, prefill included. Neighbouring streams have different adapters."""
    flags = ["-c", "16384", "-np", str(_STREAMS), *(["--lora", ",".join(map(str, adapters))] if adapters else [])]
    with fresh_server(command, model, flags) as server:

        def one(index: int) -> None:
            body = {"n_predict": tokens, "temperature": 1.5, "seed": 1, "ignore_eos": True}
            lora = [{"id": index % _ADAPTERS, "scale": 1.0}] if adapters else []
            prompt = random_prompt(_PROMPT_TOKENS, seed * _STREAMS + index)
            *_, ending = server.events("/completion", prompt=prompt, lora=lora, **body)
            assert ending.get("tokens_predicted") == tokens, ending

        began = time.perf_counter()
        together(one, range(_STREAMS))
        return _STREAMS * tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("adapters", type=Path, nargs="+")
    parser.add_argument("--ours", metavar="COMMAND", type=shlex.split, default=COMMAND)
    parser.add_argument("--peer", metavar="COMMAND", type=shlex.split)
    parser.add_argument("--tokens", metavar="N", type=int, default=48)
    parser.add_argument("--rounds", metavar="N", type=int, default=5)
    options = parser.parse_args()
    adapters = list(itertools.islice(itertools.cycle(options.adapters), _ADAPTERS))
    sides = {"llmsrv with adapters": (options.ours, adapters), "llmsrv with none": (options.ours, [])}
    if options.peer:
        sides["the peer with adapters"] = options.peer, adapters
    rounds = [
        [rate(command, options.model, loaded, options.tokens, seed) for command, loaded in sides.values()]
        for seed in range(1, options.rounds + 1)
    ]
    for at, name in enumerate(sides):
        ratios = [each[0] / each[at] for each in rounds]
        against = f"; the first is {median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: {median(each[at] for each in rounds):.1f} tok/s{against if at else ''}")


if __name__ == "__main__":
    main()
