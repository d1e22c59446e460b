"""Every family, as transformers writes it and llama.cpp's converter converts it, against both of those programs.

LLMSRV_PEER_SOURCE names llama.cpp's source, and LLMSRV_PEER_SERVER the llama-server that was built from it.
LLMSRV_WRITE_GOLDEN=1 rewrites the records that test_families.py works from. Only the selected cases are made.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from llmsrv.cli.parse import parse_settings
from llmsrv.formats.gguf_file import read_gguf
from llmsrv.models import LoadOptions, load_model
from tests import tiny
from tests.models import oracles
from tests.models.cases import PROMPT, SAMPLED_ROWS, logits_of
from tests.models.family_cases import (
    AUTO_CLASSES,
    CONFIGS,
    CONVERTED_AS_PUBLISHED,
    CONVERTER_FLAGS,
    ENCODERS,
    IN_GGUF,
    LLAMA_CPP_ROWS,
    PEER_FLAGS,
    TRANSPOSED,
)
from tests.models.family_files import file_tensors, read_record, write_file, write_record
from tests.models.recipes import find_recipes
from tests.models.seeded_weights import seeded_tensors
from tests.models.test_families import TOLERANCES, comparable, sampled

SOURCE = os.environ.get("LLMSRV_PEER_SOURCE")
TOKENIZER = tiny.tokenizer_metadata(tiny.Tiny())

pytestmark = pytest.mark.oracle
needs_peer = pytest.mark.skipif(not oracles.PEER, reason="LLMSRV_PEER_SERVER names no llama-server")


@pytest.fixture(scope="module")
def made(request, tmp_path_factory):
    """Gives the folder in which run_converter.py has made the selected cases, all in one process."""
    root = tmp_path_factory.mktemp("families")
    items = [item for item in request.session.items if item.module is request.module and "made" in item.fixturenames]
    names = [item.callspec.params["case"] for item in items]
    jobs = [
        {
            "folder": tiny.save_folder(root / name, CONFIGS[name], {}, tiny.Tiny()),
            "auto_class": AUTO_CLASSES.get(name, "AutoModel" if name in ENCODERS else "AutoModelForCausalLM"),
            "tokens": PROMPT,
            "source": SOURCE if name in IN_GGUF else None,
            "converter_flags": CONVERTER_FLAGS.get(name, []),
            "published": CONFIGS[name] if name in CONVERTED_AS_PUBLISHED else None,
            "transposed": TRANSPOSED.get(name, []),
            "tokenizer": TOKENIZER,
        }
        for name in dict.fromkeys(names)
    ]
    oracles.run_oracle_script("run_converter.py", jobs, root)
    return root


def distance(name, path, expected, rows):
    return np.abs(comparable(name, logits_of(load_model(path))) - expected)[rows].max()


def check_record(name, found):
    """Checks that the record still says what the oracles do, or else rewrites it."""
    if os.environ.get("LLMSRV_WRITE_GOLDEN"):
        assert "gguf" in found or name not in IN_GGUF, "set LLMSRV_PEER_SOURCE and LLMSRV_PEER_SERVER to record"
        write_record(name, found)
    record = read_record(name)
    for key in found.keys() - {"gguf"}:  # recipes are judged by what they rebuild
        if key in TOLERANCES:
            np.testing.assert_allclose(record[key], found[key], atol=TOLERANCES[key])
        else:
            assert record[key] == found[key]


@pytest.mark.parametrize("case", CONFIGS)
def test_a_family_matches_both_oracles(made, case):
    """Without llama.cpp's source and server, only transformers is asked."""
    folder, file, error = made / case, made / f"{case}.gguf", made / f"{case}.error"
    assert not error.exists(), error.read_text()
    config = json.loads((folder / "config.json").read_text())
    layout = json.loads(Path(f"{folder}.layout.json").read_text())
    by_transformers = comparable(case, np.load(f"{folder}.npy"))
    found = {"config": config, "safetensors": layout, "transformers": sampled(by_transformers)}
    answers = {"transformers": (folder, by_transformers, slice(None))}
    converted = {}
    if file.exists() and oracles.PEER:
        metadata, weights = read_gguf(file)
        converted = {key: weight.to_floats() for key, weight in weights.items()}
        rows = LLAMA_CPP_ROWS.get(case, SAMPLED_ROWS)
        by_llama_cpp = oracles.ask_llama_cpp(
            file, tiny.VOCAB_SIZE, *PEER_FLAGS.get(case, []), encoder=case in ENCODERS, rows=rows
        )
        found |= {
            "metadata": {key: value for key, value in metadata.values.items() if key not in TOKENIZER},
            "gguf": find_recipes(converted, seeded_tensors(layout)),
            "llama.cpp": sampled(by_llama_cpp, rows),
        }
        answers["llama.cpp"] = file, by_llama_cpp, rows
    check_record(case, found)
    if converted:
        rebuilt = file_tensors(case)
        assert rebuilt.keys() == converted.keys()
        for key, values in converted.items():
            np.testing.assert_allclose(rebuilt[key], values, rtol=1e-6, strict=True, err_msg=key)
    distances = {oracle: distance(case, *answer) for oracle, answer in answers.items()}
    print(f"{case}:", ", ".join(f"{each:.1e} from {oracle}" for oracle, each in distances.items()))
    assert all(each < TOLERANCES[oracle] for oracle, each in distances.items())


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
    path = write_file(tmp_path / "model.gguf", name)
    expected = oracles.ask_llama_cpp(path, tiny.VOCAB_SIZE, *flags.split())[SAMPLED_ROWS]
    plain, flagged = (
        comparable(name, logits_of(load_model(path, LoadOptions(parse_settings(words, {}).model.rope))))[SAMPLED_ROWS]
        for words in ([], flags.split())
    )
    assert np.abs(flagged - expected).max() < 0.02 < np.abs(plain - expected).max()
