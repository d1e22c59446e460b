"""Races every weight type against a peer, and prints a Markdown table. It takes about three minutes on two cores.

    python -m benchmarks.weight_types smol-Q8_0.gguf --ours llmsrv --peer llama-server

Each model has four layers of Llama 3.2 1B's shape, with random weights that are all of one type. Both servers stay up
for a type's rounds, and take turns.
"""

import argparse
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.race import HEADING, decode_rate, fresh_server, prefill_rate, random_prompt, row
from benchmarks.random_model import write_random_model
from llmsrv.backend.testing.synthetic import WEIGHT_TYPES
from tests.server.running import Server

_FLAGS = "-c", "1024", "-np", "1"
_PROMPT_TOKENS, _REPLY_TOKENS = 192, 24


def _rates(server: Server, seed: int) -> tuple[float, float]:
    return decode_rate(server, random_prompt(4, seed), _REPLY_TOKENS), prefill_rate(server, _PROMPT_TOKENS, -seed - 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vocabulary", type=Path, help="any GGUF file with byte-level BPE")
    parser.add_argument("--ours", metavar="COMMAND", type=shlex.split, required=True)
    parser.add_argument("--peer", metavar="COMMAND", type=shlex.split, required=True)
    parser.add_argument("--types", metavar="TYPE", nargs="+", choices=WEIGHT_TYPES, default=WEIGHT_TYPES)
    parser.add_argument("--rounds", metavar="N", type=int, default=3)
    options = parser.parse_args()
    print(HEADING, flush=True)
    for kind in options.types:
        with TemporaryDirectory() as folder:
            model = Path(folder) / f"{kind}.gguf"
            write_random_model("four-layers", options.vocabulary, model, kind)
            # Without a mapping, llmsrv leaves nothing in its weight cache.
            with (
                fresh_server([*options.ours, "--no-mmap"], model, _FLAGS) as ours,
                fresh_server(options.peer, model, _FLAGS) as peer,
            ):
                rounds = [(_rates(ours, seed), _rates(peer, seed)) for seed in range(1, options.rounds + 1)]
        for index, work in enumerate(("decode", "prefill")):
            pairs = [(own[index], other[index]) for own, other in rounds]
            print(row([kind, work, Path(options.peer[0]).name], pairs), flush=True)


if __name__ == "__main__":
    main()
