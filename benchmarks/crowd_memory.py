"""Peak memory while several clients stream, against the file's size and the KV that they use. Linux only."""

import argparse
import random
import re
from pathlib import Path

from llmsrv.graph import KvFormat
from llmsrv.models import load_model
from tests.server.running import serve, together


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--read", type=int, default=64, help="tokens in each prompt")
    parser.add_argument("--write", type=int, default=16, help="tokens in each reply")
    options = parser.parse_args()
    prompts = [random.Random(seed).choices(range(300, 20000), k=options.read) for seed in range(options.clients)]
    with serve(options.model, "-t", -1) as server:
        server.timeout = None
        together(lambda prompt: server.complete(prompt, options.write), prompts)
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak, size = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024, options.model.stat().st_size
    kv = options.clients * (options.read + options.write) * KvFormat().sizes(load_model(options.model).graph)[0]
    print(f"peak {peak / 1e6:.0f} MB; the file is {size / 1e6:.0f} MB, and the KV {kv / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
