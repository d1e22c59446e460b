"""Every weight type, in a file that llama-quantize wrote, against the gguf package's decoding of the same bytes."""

import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from llmsrv.backend import Batch, Span
from llmsrv.backend.testing.conformance.trial import TABLE, Trial, hidden, one_layer, rows
from llmsrv.backend.testing.synthetic import WEIGHT_TYPES
from llmsrv.graph import Graph
from llmsrv.graph.ops import INPUT, Linear, Rows
from llmsrv.models import load_model
from llmsrv_cpu.backend import CpuBackend
from tests import tiny
from tests.models.oracles import PEER

pytestmark = [pytest.mark.oracle, pytest.mark.skipif(not PEER, reason="LLMSRV_PEER_SERVER names no llama-server")]

WIDTH = 512
TENSOR = "blk.0.ffn_down.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A model, and the importance matrix that the smallest types need."""
    folder = tmp_path_factory.mktemp("source")
    model = tiny.write_gguf(folder / "model.gguf", layers=1, width=64, ffn=WIDTH)
    about = {"imatrix.datasets": ["none"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    importance = {
        f"{tensor.name}.{part}": (gguf.GGMLQuantizationType.F32, np.ones((1, size), np.float32))
        for tensor in gguf.GGUFReader(model).tensors
        for part, size in (("in_sum2", int(tensor.shape[0])), ("counts", 1))
    }
    return model, tiny.save_gguf(folder / "imatrix.gguf", {"general.architecture": "imatrix"} | about, importance)


@pytest.mark.parametrize("kind", [kind for kind in WEIGHT_TYPES if kind != "NVFP4"])  # only the converter writes that
def test_the_cpu_kernels_decode_what_gguf_decodes(source, tmp_path, kind):
    path, (model, importance) = tmp_path / "quantized.gguf", source
    words = "--imatrix", importance, "--tensor-type", f"ffn_down={kind}", model, path, "Q8_0", "1"
    subprocess.run([Path(PEER).with_name("llama-quantize"), *words], check=True, capture_output=True)
    stored = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == TENSOR)
    assert stored.tensor_type.name == kind
    expected = gguf.dequantize(stored.data, stored.tensor_type)

    weight = next(each for each in load_model(path).graph.weights() if each.name == TENSOR)
    trial, tokens = Trial(CpuBackend()), list(range(len(expected)))
    table = trial.ours(Graph(WIDTH, (Rows("x", weight),), (), ()))
    trial.close(hidden(table, Batch(tokens, [Span(0, len(tokens), TABLE)])), expected, 1e-6)
    product = trial.ours(one_layer(WIDTH, Linear("y", INPUT, weight)))
    unit = np.eye(WIDTH, dtype=np.float32) * 127  # which is exact in 8 bits
    trial.close(hidden(product, rows(unit)) / 127, expected.T, 1e-5)
    trial.close(hidden(product, rows(unit[300:301])) / 127, expected.T[300:301], 1e-5)
