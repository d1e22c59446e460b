"""The two programs that llmsrv's models are checked against."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

from tests.models.cases import PROMPT, SAMPLED_ROWS

PEER = os.environ.get("LLMSRV_PEER_SERVER")


def run_oracle_script(script, jobs, folder):
    """Runs a script of this folder in the Python that has torch and transformers."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    python = os.environ.get("LLMSRV_ORACLE_PYTHON", sys.executable)
    subprocess.run([python, Path(__file__).with_name(script), folder / "jobs.json", folder], check=True)


def ask_transformers(jobs, folder):
    """Each job with its results."""
    run_oracle_script("run_transformers.py", jobs, folder)
    return {name: {**job, **np.load(folder / f"{name}.npz")} for name, job in jobs.items()}


@contextmanager
def llama_server(path, *flags, program=PEER, exact=True, log=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if exact:
        flags = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-np", "1", "-t", "1", *flags
    logging = ["--log-file", log, "-lv", "4"] if log else ["--log-disable"]
    words = program, "-m", path, "--port", str(port), "--no-warmup", *logging, *flags
    process = subprocess.Popen(words, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
            while not _is_ready(client):
                assert process.poll() is None, f"llama-server cannot load {path}"
                time.sleep(0.02)
            yield client
    finally:
        process.kill()
        process.wait()


def _is_ready(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def ask_llama_cpp(path, vocabulary_size, *flags, encoder=False, prompt=PROMPT, rows=SAMPLED_ROWS):
    """An encoder's states, or else log-probabilities, of which only the sampled rows are filled."""
    with llama_server(path, "-c", "512", *flags, *["--embeddings", "--pooling", "none"] * encoder) as client:
        if encoder:
            return np.array(client.post("/embedding", json={"content": prompt}).json()[0]["embedding"])
        found = np.full((len(prompt), vocabulary_size), np.nan)
        for row in rows:
            # The token that it writes is a letter, since it reports nothing for part of a character.
            body = {"prompt": prompt[: row + 1], "n_predict": 1, "n_probs": vocabulary_size, "cache_prompt": False}
            reply = client.post("/completion", json=body | {"logit_bias": [[100, 100]]}).json()
            for each in reply["completion_probabilities"][0]["top_logprobs"]:
                found[row, each["id"]] = each["logprob"]
        return found


def write_golden(path, rows):
    if os.environ.get("LLMSRV_WRITE_GOLDEN"):
        lines = (f'"{name}": {[round(float(x), 5) for x in values]}' for name, values in rows.items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
