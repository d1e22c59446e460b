"""Every projector against transformers, from the folder and as llama.cpp's converter converts it.

LLMSRV_PEER_SOURCE names llama.cpp's source. LLMSRV_WRITE_GOLDEN=1 rewrites the records that test_towers.py works from.
Only the selected cases are made.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from llmsrv.backend.reference.runner import ReferenceBackend
from llmsrv.formats.gguf_file import read_gguf
from llmsrv.formats.hub import repositories
from llmsrv.graph import KvFormat
from llmsrv.models import load_model
from llmsrv.models.towers.load import load_projector
from llmsrv_cpu import CpuBackend
from tests import tiny
from tests.models import family_files, oracles, tower_files, tower_runs
from tests.models.cases import log_probabilities
from tests.models.recipes import find_recipes
from tests.models.seeded_weights import seeded_tensors
from tests.models.test_towers import outputs_of, tolerance_of
from tests.models.tower_cases import CASES
from tests.models.tower_files import TOKENIZER

SOURCE = os.environ.get("LLMSRV_PEER_SOURCE")

pytestmark = [pytest.mark.oracle, pytest.mark.skipif(not SOURCE, reason="LLMSRV_PEER_SOURCE names no llama.cpp")]


def job_of(root, name):
    case = CASES[name]
    folder = tower_files.add_processor(tiny.save_folder(root / name, case.config, {}, tiny.Tiny()), name)
    np.save(root / f"{name}.pixels.npy", tower_runs.pixels_of(name))
    rows, columns = (length // case.token_side for length in case.size)
    image = tower_runs.image_tokens(rows, columns, row_breaks=case.projector == "pixtral")
    return {
        "folder": folder,
        "projector": case.projector,
        "pixels": root / f"{name}.pixels.npy",
        "tokens": [*tower_runs.BEFORE, *image, *tower_runs.AFTER],
        "out": root / f"{name}.npz",
        "auto_class": "AutoModelForImageTextToText",
        "transposed": [],
        "source": SOURCE,
        "converter_flags": ["--no-mtp"] if name == "qwen35" else [],
        "tokenizer": TOKENIZER,
    }


@pytest.fixture(scope="module")
def made(request, tmp_path_factory):
    """Gives the folder in which run_towers.py has made the selected cases, all in one process."""
    root = tmp_path_factory.mktemp("towers")
    items = [item for item in request.session.items if item.module is request.module and "made" in item.fixturenames]
    oracles.run_oracle_script("run_towers.py", [job_of(root, item.callspec.params["case"]) for item in items], root)
    return root


def converted(path, sources):
    """Gives a converted file's metadata and recipes."""
    metadata, weights = read_gguf(path)
    recipes = find_recipes({key: each.to_floats() for key, each in weights.items() if each.type == "F32"}, sources)
    if halved := {key: each.to_floats() for key, each in weights.items() if each.type != "F32"}:
        found = find_recipes(halved, tower_files.rounded(sources))
        recipes |= {key: recipe | {"rounded": True} for key, recipe in found.items()}
    return {key: value for key, value in metadata.values.items() if key not in TOKENIZER}, recipes


@pytest.mark.parametrize("case", CASES)
def test_a_projector_matches_transformers(made, case):
    folder, error = made / case, made / f"{case}.error"
    assert not error.exists(), error.read_text()
    answer, layout = np.load(made / f"{case}.npz"), json.loads(Path(f"{folder}.layout.json").read_text())
    expected = {"embeddings": answer["embeddings"], "log_probabilities": log_probabilities(answer["logits"])}
    found = {"config": json.loads((folder / "config.json").read_text()), "safetensors": layout}
    file, mmproj = made / f"{case}.gguf", made / f"{case}.mmproj.gguf"
    found["metadata"], found["gguf"] = converted(file, seeded_tensors(layout))
    found["mmproj_metadata"], found["mmproj"] = converted(mmproj, seeded_tensors(layout))
    if os.environ.get("LLMSRV_WRITE_GOLDEN"):
        samples = {key: tower_runs.sampled(values) for key, values in expected.items()}
        family_files.write_record(f"tower-{case}", found | samples)
    record = tower_files.read_record(case)
    for key in found.keys() - {"gguf", "mmproj"}:  # recipes are judged by what they rebuild
        assert record[key] == found[key]
    for key, values in expected.items():
        np.testing.assert_allclose(record[key], tower_runs.sampled(values), atol=1e-3)
    rebuilt, weights = tower_files.mmproj_tensors(case), read_gguf(mmproj)[1]
    assert rebuilt.keys() == weights.keys()
    for key, weight in weights.items():
        np.testing.assert_allclose(rebuilt[key], weight.to_floats(), rtol=1e-6, strict=True, err_msg=key)
    for source, paths in {"folder": (folder, folder), "GGUF": (file, mmproj)}.items():
        ours = outputs_of(case, *paths, ReferenceBackend())
        distances = {key: np.abs(ours[key] - values).max() for key, values in expected.items()}
        print(f"{case} from {source}:", ", ".join(f"{key} {each:.1e}" for key, each in distances.items()))
        assert max(distances.values()) < tolerance_of(case, paths[1])


def test_smolvlm_matches_transformers(tmp_path):
    """Runs one tile as the server does by default: on the CPU backend, with KV in F16."""
    folder = repositories.download("HuggingFaceTB/SmolVLM-256M-Instruct")
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).text((60, 170), "HARBOR", fill="navy", font_size=96)
    np.save(tmp_path / "pixels.npy", pixels := np.asarray(image))
    tokenizer = load_model(folder).tokenizer
    before, inside, after = (
        tokenizer.encode(text, add_special=False, parse_special=True)
        for text in (
            "<|im_start|>User:<fake_token_around_image><global-img>",
            "<image>" * 64,
            "<fake_token_around_image>Which word is this?<end_of_utterance>\nAssistant: HARBOR.",
        )
    )
    job = {"folder": folder, "published": True, "projector": "idefics3", "pixels": tmp_path / "pixels.npy"}
    job |= {"tokens": before + inside + after, "out": tmp_path / "smol.npz"}
    job |= {"source": SOURCE, "converter_flags": []}
    oracles.run_oracle_script("run_towers.py", [job], tmp_path)
    assert not (error := tmp_path / "smol.error").exists(), error.read_text()
    expected = log_probabilities(np.load(job["out"])["logits"])
    pairs = {"safetensors": (folder, folder), "GGUF": (tmp_path / "smol.gguf", tmp_path / "smol.mmproj.gguf")}
    for source, (model_path, path) in pairs.items():
        model = load_model(model_path)
        embeddings = tower_runs.embeddings_of(load_projector(path, model).tower, pixels, CpuBackend(), 96, KvFormat())
        found = tower_runs.after_image(model, embeddings, (8, 8), CpuBackend(), before, after, KvFormat())
        print(f"SmolVLM from {source}: log-probabilities differ by {np.abs(found - expected).max():.1e}")
        assert np.abs(found - expected).max() < 0.05
