"""What decoders do with an image's rows, against transformers. LLMSRV_WRITE_GOLDEN=1 has the oracle test record it."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from llmsrv.backend import Batch, LogitsRequest, RunnerOptions, Span
from llmsrv.graph import Deepstack, KvFormat
from llmsrv.graph.fingerprint import fingerprint, image_digest
from llmsrv.models import load_model
from llmsrv.system.errors import StartupError
from llmsrv_cpu import CpuBackend
from tests.models import oracles
from tests.models.cases import PROMPT, log_probabilities
from tests.models.family_files import read_record, write_file, write_folder
from tests.models.test_families import TOLERANCES, sampled

GOLDEN = Path(__file__).with_name("image_rows.json")
NAMES = ["qwen2vl", "qwen3vl", "qwen3vlmoe", "qwen35", "gemma3", "gemma4", "gemma4-small", "gemma4-unified"]
NAMES += ["qwen4exp"]

# The image is longer than the cases' windows, and the second of the sampled rows lies early in it.
START, GRID, IMAGE_TOKEN = 17, (3, 5), 299
STOP = START + GRID[0] * GRID[1]
TOKENS = [IMAGE_TOKEN if START <= row < STOP else token for row, token in enumerate(PROMPT)]


def folder_of(name, path):
    """Makes gemma4 like the larger published models, which GGUF files without inputs for each layer are taken for."""
    changes = {"use_bidirectional_attention": "vision"} if name == "gemma4" else {}
    changes |= {"image_token_id": IMAGE_TOKEN} if name == "qwen4exp" else {}
    return write_folder(path / name, name, config=read_record(name)["config"] | changes)


def embeddings_for(graph):
    return np.random.default_rng(0).standard_normal((STOP - START, graph.embedding_width), np.float32)


def with_an_image(graph):
    requests = [LogitsRequest(row, 0) for row in range(len(TOKENS))]
    spans = [Span(0, len(TOKENS), [0, 1, 2], images=[(START, STOP)])]
    batch = Batch(TOKENS, spans, requests, embedding_rows=range(START, STOP), embeddings=embeddings_for(graph))
    if graph.has_rope_axes:
        after = START + max(GRID) + np.arange(len(TOKENS) - STOP)
        batch.positions = [*range(START), *[START] * (STOP - START), *after.tolist()]
        batch.yx_positions = np.array([batch.positions] * 2, np.int32).T.copy()
        batch.yx_positions[START:STOP] += list(np.ndindex(GRID))
    runner = CpuBackend().compile(graph, RunnerOptions(3, KvFormat("f32", "f32"), threads=1))
    return log_probabilities(np.array([scores.all_logits for scores in runner.start(batch).collect().scores]))


@pytest.mark.parametrize("name", NAMES)
def test_an_images_rows_give_what_transformers_gave(tmp_path, name):
    metadata = {"qwen4exp.ple.image_token_id": IMAGE_TOKEN} if name == "qwen4exp" else {}
    for path in folder_of(name, tmp_path), write_file(tmp_path / "model.gguf", name, metadata=metadata):
        found = sampled(with_an_image(load_model(path).graph))
        np.testing.assert_allclose(found, json.loads(GOLDEN.read_text())[name], atol=TOLERANCES["transformers"])


@pytest.mark.oracle
def test_an_images_rows_match_transformers(tmp_path):
    graphs = {name: load_model(folder_of(name, tmp_path)).graph for name in NAMES}
    prompt = {"tokens": TOKENS, "image_token": IMAGE_TOKEN, "grid": GRID}
    jobs = {
        name: prompt | {"folder": tmp_path / name, "embeddings": embeddings_for(graph).tolist()}
        for name, graph in graphs.items()
    }
    oracles.run_oracle_script("run_image_rows.py", jobs, tmp_path)
    expected = {name: log_probabilities(np.load(tmp_path / f"{name}.npy")) for name in NAMES}
    if os.environ.get("LLMSRV_WRITE_GOLDEN"):
        lines = (f'"{name}": {json.dumps(sampled(each))}' for name, each in expected.items())
        GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    distances = {name: float(np.abs(with_an_image(graphs[name]) - expected[name]).max()) for name in NAMES}
    print(", ".join(f"{name}: {each:.1e}" for name, each in distances.items()))
    assert max(distances.values()) < TOLERANCES["transformers"]


@pytest.mark.parametrize("change", [{"n_deepstack_layers": 2}, {"rope.dimension_sections": [10, 3, 3, 0]}])
def test_what_only_images_need_leaves_the_fingerprint_of_text_alone(tmp_path, change):
    usual = load_model(write_file(tmp_path / "usual.gguf", "qwen3vl")).graph
    metadata = {f"qwen3vl.{key}": value for key, value in change.items()}
    changed = load_model(write_file(tmp_path / "changed.gguf", "qwen3vl", metadata=metadata)).graph
    layers = tuple(tuple(op for op in layer if not isinstance(op, Deepstack)) for layer in usual.layers)
    graphs = usual, changed, replace(usual, layers=layers)
    assert len({fingerprint(graph, KvFormat(), "") for graph in graphs}) == 1
    assert len(set(map(image_digest, graphs))) == 3


@pytest.mark.parametrize("sections", [[8, 8], [6, -5, 5, 0], [4, 4, 4, 4]])
def test_sections_that_are_not_of_three_axes_are_refused(tmp_path, sections):
    path = write_file(tmp_path / "model.gguf", "qwen3vl", metadata={"qwen3vl.rope.dimension_sections": sections})
    with pytest.raises(StartupError, match=r"dimension_sections .* three axes"):
        load_model(path)
