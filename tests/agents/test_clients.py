"""Ollama's own client, and the LangChain example, use several models on one port."""

import os
import sys
from pathlib import Path

import pytest

from llmsrv.formats.hub import repositories
from tests.actor import write_actor
from tests.agents.sandbox import TEMPLATE, sandbox_in
from tests.chat.cases import published_source
from tests.media.pictures import noise, saved
from tests.models.tower_files import write_folder
from tests.tiny import smol_folder, write_gguf

pytestmark = pytest.mark.agents

SCRIPT = {
    "": ["Easy.\n</think>\n\n", "High", " water."],
    "TIDES": [
        "Look.\n</think>\n\n",
        "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call>",
    ],
    "NOON": ["Done.\n</think>\n\n", "At noon."],
}


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    with sandbox_in(tmp_path_factory.mktemp("sandbox")) as made:
        yield made


@pytest.fixture(scope="module")
def server(sandbox):
    home = sandbox.home
    marks = {f"tokenizer.ggml.fim_{role}_token_id": 10 + at for at, role in enumerate(("pre", "suf", "mid"))}
    actor = write_actor(home / "actor.gguf", SCRIPT, template=published_source(TEMPLATE), context=4096)
    others = {
        "chat": smol_folder(),
        "embedder": repositories.download("sentence-transformers/all-MiniLM-L6-v2"),
        "reranker": repositories.download("cross-encoder/ms-marco-MiniLM-L6-v2"),
        "seeing": write_folder(home / "seeing", "qwen3vl"),
        "coder": write_gguf(home / "coder.gguf", metadata=marks),
    }
    sandbox.write("models.ini", "".join(f"[{name}]\nmodel = {path}\n" for name, path in others.items()))
    flags = "--models-preset", home / "models.ini", "--models-max", 3, "-c", 4096, "--temp", 0
    with sandbox.serve(actor, "-a", "actor", *flags) as running:
        yield running


def run(sandbox, script, server):
    return sandbox.run(sys.executable, script, server.url, PYTHONPATH=os.environ.get("PYTHONPATH", ""))


def test_ollamas_client(sandbox, server):
    (sandbox.work / "cat.jpg").write_bytes(saved(noise(32, 24, seed=1)))
    assert run(sandbox, Path(__file__).with_name("ollama_session.py"), server).strip() == "All is as expected."


def test_the_langchain_example(sandbox, server):
    found, answer = run(sandbox, Path(__file__).parents[2] / "examples/rag.py", server).split("Answer:")
    assert "Found: A goat lives in the lighthouse" in found and "goat" in answer.lower()
