"""NVFP4, whose matrices have a second scale in a tensor of its own: one for a matrix, or one for each expert."""

import os

import gguf
import numpy as np
import pytest

from llmsrv.backend.testing.synthetic import matrix
from llmsrv.cluster.graph_codec import pack_ops, unpack_ops
from llmsrv.graph import KvFormat
from llmsrv.graph.fingerprint import fingerprint
from llmsrv.models import load_model
from llmsrv_cpu import CpuBackend
from tests import tiny
from tests.models import oracles
from tests.models.cases import SAMPLED_ROWS, logits_of
from tests.models.family_files import file_tensors, read_record
from tests.models.test_families import comparable

F32, NVFP4 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.NVFP4
EXPERT_SIZE = 64  # a whole block
CASES = ["qwen3moe", "gemma4-moe"]


def write(path, case, *, as_floats=False, stretch=1):
    """Writes the case with random NVFP4 queries and experts, or with the floats that those stand for."""
    rng = np.random.default_rng(0)
    metadata = read_record(case)["metadata"] | tiny.tokenizer_metadata(tiny.Tiny())
    metadata[f"{metadata['general.architecture']}.expert_feed_forward_length"] = EXPERT_SIZE
    plain = {name: np.ascontiguousarray(values, np.float32) for name, values in file_tensors(case).items()}
    for name in [name for name in plain if "gate_up" in name]:  # the converter keeps NVFP4's apart
        gate, up = np.split(plain.pop(name), 2, axis=1)
        plain |= {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
    encoded = {name: (F32, values) for name, values in plain.items()}
    for name, values in plain.items():
        if not name.endswith(("_exps.weight", "attn_q.weight")):
            continue
        stem, (*stack, rows, columns) = name.removesuffix(".weight"), values.shape
        if stack:
            rows, columns = (rows, EXPERT_SIZE) if "down" in name else (EXPERT_SIZE, columns)
        count = stack[0] if stack else 1
        blocks = matrix(rng, count * rows, columns, "NVFP4").data.reshape(*stack, rows, -1)
        scales = (stretch * rng.uniform(4e-5, 2.4e-4, count)).astype(np.float32)
        if not as_floats:
            encoded |= {name: (NVFP4, blocks), f"{stem}.scale": (F32, scales), f"{stem}.input_scale": (F32, 9 * scales)}
            continue
        encoded[name] = F32, gguf.dequantize(blocks, NVFP4) * scales.reshape(*stack, 1, 1)
        if f"{stem}.scale" in encoded:  # Gemma's gains
            encoded[f"{stem}.scale"] = F32, np.ones(count, np.float32)
    return tiny.save_gguf(path, metadata, encoded)


@pytest.mark.parametrize("case", CASES)
def test_a_file_computes_what_its_floats_do(tmp_path, case):
    model = load_model(write(tmp_path / "packed.gguf", case))
    expected = logits_of(load_model(write(tmp_path / "plain.gguf", case, as_floats=True)))
    np.testing.assert_allclose(logits_of(model), expected, atol=1e-4)
    on_cpu = logits_of(model, backend=CpuBackend())
    assert np.median(np.abs(on_cpu - expected)) < 0.02  # activations are rounded to 8 bits


def test_the_scales_count_in_the_fingerprint_and_reach_a_cluster(tmp_path):
    one, other = (load_model(write(tmp_path / f"{each}.gguf", "qwen3moe", stretch=each)).graph for each in (1, 2))
    assert fingerprint(one, KvFormat(), "").numerics != fingerprint(other, KvFormat(), "").numerics
    sent = [weight.factors for weight in unpack_ops(pack_ops(one)).weights()]
    assert sent == [weight.factors for weight in one.weights()]
    assert {len(factors) for factors in sent} == {1}


@pytest.mark.oracle
@pytest.mark.skipif(not os.environ.get("LLMSRV_PEER_SOURCE"), reason="older builds of llama.cpp lack some scales")
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_reads_the_file_alike(tmp_path, case):
    path = write(tmp_path / "packed.gguf", case)
    theirs = oracles.ask_llama_cpp(path, tiny.VOCAB_SIZE)[SAMPLED_ROWS]
    ours, stretched = (
        np.median(np.abs(comparable(case, logits_of(load_model(each)))[SAMPLED_ROWS] - theirs))
        for each in (path, write(tmp_path / "stretched.gguf", case, stretch=2))
    )
    print(f"{case}: {ours:.1e} from llama.cpp, and {stretched:.1e} with other scales")
    assert ours < 0.02 < stretched
