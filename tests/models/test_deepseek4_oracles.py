"""DeepSeek V4 against transformers and llama.cpp, as test_family_oracles.py does for the other families."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from llmsrv.formats.gguf_file import read_gguf
from llmsrv.models import load_model
from tests import tiny
from tests.models import deepseek4_case as case
from tests.models import oracles
from tests.models.cases import log_probabilities, logits_of
from tests.models.recipes import find_recipes
from tests.models.test_families import TOLERANCES
from tests.models.test_family_oracles import SOURCE, TOKENIZER, check_record

pytestmark = pytest.mark.oracle

_EXPERT_NAMES = {"gate": "w1", "down": "w2", "up": "w3"}


def _recipes(converted, sources):
    """Names the sources of the experts and the hash tables, whose values repeat too often to be matched."""
    named = {}
    for name, values in converted.items():
        if found := re.fullmatch(r"blk\.(\d+)\.ffn_(gate|down|up)_(exps|tid2eid)\.weight", name):
            parts = [f"experts.{number}.{_EXPERT_NAMES[found[2]]}.weight" for number in range(len(values))]
            parts = parts if found[3] == "exps" else ["gate.tid2eid"]
            named[name] = {"shape": list(values.shape), "from": [f"model.layers.{found[1]}.ffn.{end}" for end in parts]}
    return named | find_recipes({name: converted[name] for name in converted if name not in named}, sources)


@pytest.mark.skipif(not (SOURCE and oracles.PEER), reason="it needs LLMSRV_PEER_SOURCE and LLMSRV_PEER_SERVER")
def test_deepseek4_matches_both_oracles(tmp_path):
    folder, file = tiny.save_folder(tmp_path / "saved", case.CONFIG, {}, tiny.Tiny()), tmp_path / "published.gguf"
    job = {"folder": folder, "published_folder": file.with_suffix(""), "tokens": case.PROMPT, "source": SOURCE}
    oracles.run_oracle_script("run_deepseek4.py", job | {"converter_flags": [], "tokenizer": TOKENIZER}, tmp_path)
    layout = json.loads(Path(f"{folder}.layout.json").read_text())
    metadata, weights = read_gguf(file)
    converted = {
        name: each.data.view("<i4") if each.type == "I32" else each.to_floats() for name, each in weights.items()
    }
    by_transformers = log_probabilities(np.load(f"{folder}.npy"))
    by_llama_cpp = oracles.ask_llama_cpp(file, tiny.VOCAB_SIZE, prompt=case.PROMPT, rows=case.ROWS)
    answers = {"transformers": (folder, by_transformers, slice(None)), "llama.cpp": (file, by_llama_cpp, case.ROWS)}
    found = {
        "config": json.loads((folder / "config.json").read_text()),
        "safetensors": layout,
        "transformers": case.sampled(by_transformers),
        "metadata": {key: value for key, value in metadata.values.items() if not key.startswith("tokenizer.")},
        "gguf": _recipes(converted, case.folder_tensors(layout)),
        "llama.cpp": case.sampled(by_llama_cpp),
    }
    check_record(case.NAME, found)
    rebuilt = case.file_tensors()
    assert rebuilt.keys() == converted.keys()
    for name, values in converted.items():
        np.testing.assert_array_equal(rebuilt[name], values, err_msg=name)
    distances = {
        oracle: np.abs(log_probabilities(logits_of(load_model(path), case.PROMPT)) - expected)[rows].max()
        for oracle, (path, expected, rows) in answers.items()
    }
    print(f"{case.NAME}:", ", ".join(f"{each:.1e} from {oracle}" for oracle, each in distances.items()))
    assert all(each < TOLERANCES[oracle] for oracle, each in distances.items())
