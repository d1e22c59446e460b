"""Rerankers and dense layers, made and checked as test_family_oracles.py does the families.

transformers has no dense layers, so they are applied here to the mean of its last hidden states.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from llmsrv.formats.gguf_file import read_gguf
from llmsrv.models import load_model
from tests import tiny
from tests.models import oracles
from tests.models.cases import PROMPT
from tests.models.head_cases import DENSE, DENSE_LAYOUT, HEAD_CONFIGS, RERANKERS, answer, write_modules
from tests.models.recipes import find_recipes
from tests.models.seeded_weights import seeded_tensors
from tests.models.test_families import TOLERANCES
from tests.models.test_family_oracles import SOURCE, TOKENIZER, check_record

pytestmark = [
    pytest.mark.oracle,
    pytest.mark.skipif(not (oracles.PEER and SOURCE), reason="set LLMSRV_PEER_SERVER and LLMSRV_PEER_SOURCE"),
]


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    jobs = [
        {
            "folder": tiny.save_folder(root / name, config, {}, tiny.Tiny()),
            "auto_class": "AutoModelForSequenceClassification" if name in RERANKERS else "AutoModel",
            "tokens": PROMPT,
            "source": SOURCE,
            "converter_flags": ["--sentence-transformers-dense-modules"],
            "tokenizer": TOKENIZER,
        }
        for name, config in HEAD_CONFIGS.items()
    ]
    write_modules(root / DENSE, seeded_tensors(DENSE_LAYOUT).values())
    oracles.run_oracle_script("run_converter.py", jobs, root)
    return root


def ask_llama_cpp(file, name):
    flags = ["--pooling", "rank"] if name in RERANKERS else []
    with oracles.llama_server(file, "-c", "512", "--embeddings", *flags) as client:
        (row,) = client.post("/embedding", json={"content": PROMPT, "embd_normalize": -1}).json()[0]["embedding"]
    return row[:1] if name in RERANKERS else row


@pytest.mark.parametrize("name", HEAD_CONFIGS)
def test_a_head_matches_both_oracles(heads, name):
    folder, file, error = heads / name, heads / f"{name}.gguf", heads / f"{name}.error"
    assert not error.exists(), error.read_text()
    layout, by_transformers = json.loads(Path(f"{folder}.layout.json").read_text()), np.load(f"{folder}.npy")
    if name == DENSE:
        first, second = seeded_tensors(DENSE_LAYOUT).values()
        layout, by_transformers = layout | DENSE_LAYOUT, second @ first @ by_transformers.mean(axis=0)
    metadata, weights = read_gguf(file)
    answers = {"transformers": (folder, by_transformers), "llama.cpp": (file, ask_llama_cpp(file, name))}
    found = {
        "config": json.loads((folder / "config.json").read_text()),
        "safetensors": layout,
        "metadata": {key: value for key, value in metadata.values.items() if key not in TOKENIZER},
        "gguf": find_recipes({key: weight.to_floats() for key, weight in weights.items()}, seeded_tensors(layout)),
        **{oracle: [round(float(each), 5) for each in values] for oracle, (_, values) in answers.items()},
    }
    check_record(name, found)
    for oracle, (path, expected) in answers.items():
        distance = np.abs(np.subtract(answer(load_model(path)), expected)).max()
        print(f"{name}: {distance:.1e} from {oracle}")
        assert distance < TOLERANCES[oracle]
