"""Every family against transformers, from safetensors, and against llama.cpp, on the very same GGUF file.

LLMSRV_PEER_SERVER names llama-server. LLMSRV_WRITE_GOLDEN=1 rewrites what test_families.py compares with.
"""

import json

import numpy as np
import pytest

from llmsrv.cli.parse import parse_settings
from llmsrv.models import LoadOptions, load_model
from tests import tiny
from tests.models import oracles
from tests.models.cases import PROMPT, SAMPLED_ROWS, logits_of, sample
from tests.models.family_cases import CONFIGS, ENCODERS, IN_GGUF
from tests.models.family_gguf import write_file
from tests.models.family_tensors import write_folder
from tests.models.test_families import GOLDEN, comparable

pytestmark = pytest.mark.oracle
needs_peer = pytest.mark.skipif(not oracles.PEER, reason="LLMSRV_PEER_SERVER names no llama-server")


@pytest.fixture(scope="module")
def by_transformers(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    jobs = {
        name: {
            "folder": write_folder(root / name, config),
            "tokens": PROMPT,
            "task": "encode" if name in ENCODERS else "write",
        }
        for name, config in CONFIGS.items()
    }
    found = {
        name: (each["folder"], comparable(name, each["logits"]))
        for name, each in oracles.ask_transformers(jobs, root).items()
    }
    oracles.write_golden(GOLDEN["transformers"], {name: sample(values) for name, (_, values) in found.items()})
    return found


@pytest.fixture(scope="module")
def by_llama_cpp(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    paths = {name: write_file(root / f"{name}.gguf", CONFIGS[name]) for name in IN_GGUF}
    found = {
        name: (path, oracles.ask_llama_cpp(path, tiny.VOCAB_SIZE, encoder=name in ENCODERS))
        for name, path in paths.items()
    }
    oracles.write_golden(GOLDEN["llama.cpp"], {name: sample(values) for name, (_, values) in found.items()})
    return found


def check(name, oracle, path, expected, rows, most):
    difference = np.abs(comparable(name, logits_of(load_model(path))) - expected)[rows].max()
    print(f"{name}: {difference:.1e} from {oracle}")
    assert difference < most
    np.testing.assert_allclose(json.loads(GOLDEN[oracle].read_text())[name], sample(expected), atol=most)


@pytest.mark.parametrize("name", CONFIGS)
def test_safetensors_match_transformers(by_transformers, name):
    check(name, "transformers", *by_transformers[name], slice(None), 1e-3)


@needs_peer
@pytest.mark.parametrize("name", IN_GGUF)
def test_gguf_matches_llama_cpp(by_llama_cpp, name):
    check(name, "llama.cpp", *by_llama_cpp[name], SAMPLED_ROWS, 0.02)


@needs_peer
@pytest.mark.parametrize(
    "name, flags",
    [
        ("qwen2", "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 128"),
        (
            "qwen2",
            "--rope-scaling yarn --rope-scale 8 --yarn-orig-ctx 64 "
            "--yarn-beta-fast 4 --yarn-beta-slow 0.1 --yarn-ext-factor 0.5",
        ),
        ("qwen2", "--rope-freq-base 300 --rope-freq-scale 0.5 --yarn-attn-factor 1.2"),
        ("qwen2-yarn", "--rope-scaling none"),
        ("gemma3", "--rope-freq-base 300 --rope-scale 2"),
    ],
)
def test_rope_flags_do_what_llama_server_does(tmp_path, name, flags):
    path = write_file(tmp_path / "model.gguf", CONFIGS[name])
    expected = oracles.ask_llama_cpp(path, tiny.VOCAB_SIZE, *flags.split())[SAMPLED_ROWS]
    plain, flagged = (
        comparable(name, logits_of(load_model(path, LoadOptions(parse_settings(words, {}).model.rope))))[SAMPLED_ROWS]
        for words in ([], flags.split())
    )
    assert np.abs(flagged - expected).max() < 0.02 < np.abs(plain - expected).max()
