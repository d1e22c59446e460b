"""Every projector, from files that are rebuilt from records, against what transformers gave."""

import numpy as np
import pytest

from llmsrv.models import load_model
from llmsrv.models.towers.load import load_projector
from llmsrv_cpu import CpuBackend
from tests.models.tower_cases import CASES
from tests.models.tower_files import read_record, write_folder, write_mmproj, write_model
from tests.models.tower_runs import after_image, embeddings_of, grid_of, pixels_of, sampled


def tolerance_of(name, path):
    """The converter always rounds Gemma 3's projection to F16."""
    return 1e-2 if name == "gemma3" and path.is_file() else 3e-4


def outputs_of(name, model_path, path, backend):
    model, pixels = load_model(model_path), pixels_of(name)
    projector = load_projector(path, model)
    assert (projector.processor.projector, projector.processor.token_side) == (
        CASES[name].projector,
        CASES[name].token_side,
    )
    embeddings = embeddings_of(projector.tower, pixels, backend)
    found = after_image(model, embeddings, grid_of(projector.processor, pixels), backend)
    return {"embeddings": embeddings, "log_probabilities": found}


def check_tower(name, backend, folder):
    """For any backend that computes in float32."""
    record, whole = read_record(name), write_folder(folder / "model", name)
    files = write_model(folder / "model.gguf", name), write_mmproj(folder / "mmproj.gguf", name)
    for paths in (whole, whole), files:
        for key, values in outputs_of(name, *paths, backend).items():
            tolerance = tolerance_of(name, paths[1])
            np.testing.assert_allclose(sampled(values), record[key], atol=tolerance, err_msg=f"{key} of {paths[1]}")


@pytest.mark.parametrize("name", CASES)
def test_the_cpu_gives_what_transformers_gave(tmp_path, name):
    check_tower(name, CpuBackend(), tmp_path)
