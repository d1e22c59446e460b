"""Writes the SmolLM2 files that the contract tests load. make_models.py by itself adds 5 GB of benchmark models.

Usage: contract_models.py TOOLS_FOLDER OUT_FOLDER LLAMA_QUANTIZE
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path

from llmsrv.formats.hub import repositories

tools, out, quantize = map(Path, sys.argv[1:])
maker = runpy.run_path(str(tools / "make_models.py"))
source = repositories.download("HuggingFaceTB/SmolLM2-135M-Instruct")
config = json.loads((source / "config.json").read_text())
full = out / "smol-F16.gguf"
out.mkdir(parents=True, exist_ok=True)
maker["write"](full, config, source, maker["real_tensors"](source, config))
for quant in maker["QUANTS"]:
    done = subprocess.run([quantize, full, out / f"smol-{quant}.gguf", quant], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
