import json

import numpy as np
import pytest

from llmsrv.graph import Rope
from llmsrv.models import load_model
from tests import tiny
from tests.models.cases import CASES, GOLDEN, LLAMA3_ROPE, logits_of, sample


def frequencies(path):
    return load_model(path).graph.caches[0].rotation.frequencies


@pytest.mark.parametrize("name", CASES)
def test_both_formats_give_the_logits_of_transformers(tmp_path, name):
    from_folder = logits_of(load_model(tiny.write_safetensors(tmp_path / "model", **CASES[name])))
    from_gguf = logits_of(load_model(tiny.write_gguf(tmp_path / "model.gguf", **CASES[name])))
    np.testing.assert_allclose(sample(from_folder), json.loads(GOLDEN.read_text())[name], atol=1e-4)
    np.testing.assert_allclose(from_gguf, from_folder, atol=1e-4)


@pytest.mark.parametrize("weight_type", ["F16", "BF16"])
def test_both_formats_agree_in_half_precision(tmp_path, weight_type):
    folder = load_model(tiny.write_safetensors(tmp_path / "model", weight_type=weight_type))
    file = load_model(tiny.write_gguf(tmp_path / "model.gguf", weight_type=weight_type))
    assert folder.graph.embed[0].table.type == weight_type
    np.testing.assert_allclose(logits_of(file), logits_of(folder), atol=1e-4)


def test_quantized_weights_stay_encoded_and_near_the_floats(tmp_path):
    exact, quantized = (load_model(tiny.write_gguf(tmp_path / f"{t}.gguf", weight_type=t)) for t in ("F32", "Q8_0"))
    assert {weight.type for weight in quantized.graph.weights() if len(weight.shape) == 2} == {"Q8_0"}
    assert 0 < np.abs(logits_of(quantized) - logits_of(exact)).max() < 0.3


def test_graph_has_the_order_that_backends_fuse(tmp_path):
    graph = load_model(tiny.write_gguf(tmp_path / "model.gguf", tied=True)).graph
    layer = "Norm Linear Linear Linear Rope Rope Attention Linear Add Norm Linear Linear Act Linear Add"
    assert " ".join(type(op).__name__ for op in graph.ops()) == f"Rows {layer} {layer} Norm Linear"
    assert len({op.rotation for op in graph.ops() if isinstance(op, Rope)} | {c.rotation for c in graph.caches}) == 1
    assert graph.head[-1].weight is graph.embed[0].table


def test_tied_table_may_be_stored_as_the_output(tmp_path):
    moved = {"model.embed_tokens.weight": None, "lm_head.weight": np.ones((tiny.VOCAB_SIZE, 64), np.float32)}
    graph = load_model(tiny.write_safetensors(tmp_path, tied=True, tensors=moved)).graph
    assert graph.head[-1].weight is graph.embed[0].table


def test_every_spelling_of_rope_settings_reads_alike(tmp_path):
    old = tiny.write_safetensors(tmp_path / "old", rope_base=5e5, rope_scaling=LLAMA3_ROPE)
    newer = {"rope_theta": None, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}}
    np.testing.assert_array_equal(frequencies(tiny.write_safetensors(tmp_path / "new", config=newer)), frequencies(old))

    plain = frequencies(tiny.write_gguf(tmp_path / "plain.gguf"))
    oldest = tiny.write_safetensors(tmp_path / "oldest", rope_scaling={"type": "linear", "factor": 2})
    np.testing.assert_array_equal(frequencies(oldest), plain / 2)
    legacy = tiny.write_gguf(tmp_path / "legacy.gguf", metadata={"llama.rope.scale_linear": 2.0})
    np.testing.assert_array_equal(frequencies(legacy), plain / 2)


def test_partial_rope_reorders_only_the_dimensions_that_turn(tmp_path):
    path = tiny.write_gguf(tmp_path / "model.gguf", heads=8, metadata={"llama.rope.dimension_count": 4})
    k = load_model(path).graph.layers[0][2]
    assert k.weight.row_order.tolist() == [0, 2, 1, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    "config, window",
    [
        ({"model_type": "llama", "sliding_window": 8}, None),
        ({"model_type": "mistral", "sliding_window": 8}, 8),
        ({"model_type": "mistral", "sliding_window": None}, None),
    ],
)
def test_only_mistral_has_a_window(tmp_path, config, window):
    assert load_model(tiny.write_safetensors(tmp_path, config=config)).graph.caches[0].window == window


def test_stored_rope_tables_of_old_checkpoints_are_ignored(tmp_path):
    table = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    assert len(load_model(tiny.write_safetensors(tmp_path, tensors=table)).graph.layers) == 2


@pytest.mark.slow
def test_real_weights_know_a_capital():
    model = load_model(tiny.smol_folder())
    prompt = model.tokenizer.encode("The capital of France is", add_special=True, parse_special=True)
    assert model.tokenizer.decode([logits_of(model, prompt)[-1].argmax()]) == " Paris"
    assert (model.name, model.context_length) == ("SmolLM2-135M-Instruct", 8192)
