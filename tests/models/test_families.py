"""Every family against what the two oracles gave; test_family_oracles.py asks them afresh."""

import gguf
import numpy as np
import pytest

from llmsrv.graph import KvFormat
from llmsrv.graph.fingerprint import fingerprint
from llmsrv.models import LoadOptions, RopeFlags, load_model
from llmsrv.system.errors import StartupError
from llmsrv_cpu import CpuBackend
from tests import tiny
from tests.models.cases import SAMPLED_ROWS, log_probabilities, logits_of
from tests.models.family_cases import CONFIGS, ENCODERS, IN_GGUF, LLAMA_CPP_ROWS
from tests.models.family_files import file_tensors, folder_tensors, read_record, write_file, write_folder

TOLERANCES = {"transformers": 1e-3, "llama.cpp": 0.02}


def comparable(name, outputs):
    return outputs if name in ENCODERS else log_probabilities(outputs)


def sampled(outputs, rows=SAMPLED_ROWS):
    """Gives the few outputs that a record keeps."""
    return [round(float(each), 5) for each in outputs[rows, :: outputs.shape[1] // 12].ravel()]


def check_family(name, backend, folder):
    """For any backend that computes in float32."""
    paths = {"transformers": write_folder(folder / "model", name)}
    paths |= {"llama.cpp": write_file(folder / "model.gguf", name)} if name in IN_GGUF else {}
    for oracle, path in paths.items():
        rows = LLAMA_CPP_ROWS.get(name, SAMPLED_ROWS) if oracle == "llama.cpp" else SAMPLED_ROWS
        found = sampled(comparable(name, logits_of(load_model(path), backend=backend)), rows)
        np.testing.assert_allclose(found, read_record(name)[oracle], atol=TOLERANCES[oracle], err_msg=oracle)


def on_cpu(path, options=None):
    return logits_of(load_model(path, options or LoadOptions()), backend=CpuBackend())


@pytest.mark.parametrize("name", CONFIGS)
def test_the_cpu_gives_what_both_oracles_gave(tmp_path, name):
    check_family(name, CpuBackend(), tmp_path)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_in_the_older_spelling_gives_the_same_model(tmp_path, name):
    """transformers rewrites a case's config as it saves it, while many published ones are spelled as the case is."""
    found = sampled(comparable(name, on_cpu(write_folder(tmp_path, name, config=CONFIGS[name]))))
    np.testing.assert_allclose(found, read_record(name)["transformers"], atol=TOLERANCES["transformers"])


def test_mixtral_with_a_tensor_for_each_expert(tmp_path):
    stacks = {name: values for name, values in file_tensors("mixtral").items() if "_exps" in name}
    apart = dict.fromkeys(stacks) | {
        name.replace("_exps", f".{number}"): matrix
        for name, stack in stacks.items()
        for number, matrix in enumerate(stack)
    }
    assert "blk.1.ffn_down.3.weight" in apart
    np.testing.assert_array_equal(
        on_cpu(write_file(tmp_path / "apart.gguf", "mixtral", tensors=apart)),
        on_cpu(write_file(tmp_path / "merged.gguf", "mixtral")),
    )


def test_a_shared_experts_gate_may_be_a_vector(tmp_path):
    """Older converters dropped every dimension of 1."""
    gates = {name: values[0] for name, values in file_tensors("qwen35moe").items() if "gate_inp_shexp" in name}
    assert gates
    np.testing.assert_array_equal(
        on_cpu(write_file(tmp_path / "vector.gguf", "qwen35moe", tensors=gates)),
        on_cpu(write_file(tmp_path / "matrix.gguf", "qwen35moe")),
    )


def test_qwen3_next_with_the_fused_projection_of_early_files(tmp_path):
    fused = {f"blk.{layer}.{name}.weight": None for layer in range(3) for name in ("attn_qkv", "attn_gate")}
    stored = folder_tensors("qwen3next")
    for layer in range(3):
        fused[f"blk.{layer}.ssm_in.weight"] = stored[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
    np.testing.assert_array_equal(
        on_cpu(write_file(tmp_path / "early.gguf", "qwen3next", tensors=fused)),
        on_cpu(write_file(tmp_path / "model.gguf", "qwen3next")),
    )


def test_qwen3_vls_experts_load_in_either_layout(tmp_path):
    tensors = folder_tensors("qwen3vlmoe")
    turned = {name: np.ascontiguousarray(each.swapaxes(1, 2)) for name, each in tensors.items() if ".experts." in name}
    assert turned
    np.testing.assert_array_equal(
        on_cpu(write_folder(tmp_path / "turned", "qwen3vlmoe", tensors=tensors | turned)),
        on_cpu(write_folder(tmp_path / "model", "qwen3vlmoe")),
    )


def test_ministrals_queries_grow_to_the_end_of_a_context_that_a_flag_lengthens(tmp_path):
    path = write_file(tmp_path / "model.gguf", "ministral3")
    usual, longer = (load_model(path, LoadOptions(flags)) for flags in (RopeFlags(), RopeFlags(rope_scale=128)))
    first, second = (fingerprint(model.graph, KvFormat(), "") for model in (usual, longer))
    assert first.model == second.model and first.numerics != second.numerics
    tokens = [7] * longer.context_length
    assert len(tokens) == 2 * usual.context_length
    assert np.isfinite(logits_of(longer, tokens, CpuBackend())).all()


def test_gpt_oss_as_published_in_mxfp4(tmp_path):
    config = CONFIGS["gpt-oss"] | {"quantization_config": {"quant_method": "mxfp4"}}
    plain, packed, kind = folder_tensors("gpt-oss"), {}, gguf.GGMLQuantizationType.MXFP4
    for name in [name for name in plain if name.endswith("_proj")]:
        blocks = gguf.quantize(np.ascontiguousarray(plain[name].swapaxes(1, 2)), kind)
        plain[name] = np.ascontiguousarray(gguf.dequantize(blocks, kind).swapaxes(1, 2))
        blocks = blocks.reshape(*blocks.shape[:2], -1, 17)
        codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
        packed |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": blocks[..., 0].copy()}
    packed |= {name: values for name, values in plain.items() if not name.endswith("_proj")}
    model = load_model(write_folder(tmp_path / "packed", "gpt-oss", config=config, tensors=packed))
    assert "MXFP4" in {weight.type for weight in model.graph.weights()}
    np.testing.assert_allclose(
        logits_of(model), logits_of(load_model(write_folder(tmp_path / "plain", "gpt-oss", tensors=plain))), atol=1e-5
    )


@pytest.mark.parametrize(
    "name, outer, prefix, other",
    [
        ("gemma3", "gemma3", "language_model.model.", "vision_tower.patch.weight"),
        ("gemma4-small", "gemma4", "model.language_model.", "model.audio_tower.conv.weight"),
        ("qwen35", "qwen3_5", "model.language_model.", "mtp.fc.weight"),
    ],
)
def test_the_text_model_is_taken_from_one_that_sees_and_hears(tmp_path, name, outer, prefix, other):
    config = CONFIGS[name]
    tensors = {key.replace("model.", prefix, 1): values for key, values in folder_tensors(name).items()}
    whole = write_folder(
        tmp_path / "whole",
        name,
        config={"model_type": outer, "text_config": config},
        tensors=tensors | {other: np.ones(3, np.float32)},
    )
    np.testing.assert_array_equal(on_cpu(whole), on_cpu(write_folder(tmp_path / "text", name)))


def test_layers_that_predict_further_tokens_are_left_out(tmp_path):
    more = {
        "metadata": {
            "qwen35.block_count": 5,
            "qwen35.nextn_predict_layers": 1,
            "qwen35.attention.recurrent_layers": [True] * 3 + [False] * 2,
        },
        "tensors": {"blk.4.nextn.enorm.weight": np.ones(64)},
    }
    np.testing.assert_array_equal(
        *(on_cpu(write_file(tmp_path / f"{at}.gguf", "qwen35", **own)) for at, own in enumerate(({}, more)))
    )


def test_glms_prediction_layer_is_left_out_of_both_formats(tmp_path):
    metadata, ones = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}, np.ones(64, np.float32)
    file = write_file(tmp_path / "model.gguf", "glm4moe", metadata=metadata, tensors={"blk.2.nextn.enorm.weight": ones})
    config = CONFIGS["glm4moe"] | {"num_nextn_predict_layers": 1}
    tensors = folder_tensors("glm4moe") | {"model.layers.2.enorm.weight": ones}
    for path in (file, write_folder(tmp_path / "model", "glm4moe", config=config, tensors=tensors)):
        assert len(load_model(path).graph.layers) == 2


def test_a_file_of_prediction_layers_alone_is_refused_as_such(tmp_path):
    """The converter's --mtp counts the model's own layers, and leaves their tensors out."""
    metadata = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    tensors = {name: None for name in file_tensors("qwen35") if name.startswith("blk.")}
    with pytest.raises(StartupError, match=r"only prediction layers.*main file"):
        load_model(write_file(tmp_path / "mtp.gguf", "qwen35", metadata=metadata, tensors=tensors))


def test_a_decoder_that_attends_both_ways_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"qwen3\.attention\.causal"):
        load_model(write_file(tmp_path / "model.gguf", "qwen3", metadata={"qwen3.attention.causal": False}))


@pytest.mark.parametrize("name", IN_GGUF)
def test_a_tensor_left_over_is_refused_by_name(tmp_path, name):
    with pytest.raises(StartupError, match=r"no use for tensor .blk\.1\.gadget\.weight"):
        load_model(write_file(tmp_path / "model.gguf", name, tensors={"blk.1.gadget.weight": np.ones(4)}))


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("falcon-7b", {"alibi": True}, "alibi"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
        ("mistral3", {"text_config": CONFIGS["mistral3"]["text_config"] | {"model_type": "qwen2"}}, "qwen2"),
        ("glm4moe", {"n_group": 3, "topk_group": 1}, "1 of 3 groups of 8 experts"),
        ("glm4moe", {"n_group": 4, "topk_group": 1}, "using 3 of 2 experts"),
        ("minimax-m2", {"scoring_func": "softmax"}, "scoring_func"),
        ("gpt-oss", {"swiglu_limit": 9.0}, "swiglu_limit"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("mixtral", {"num_experts_per_tok": 5}, "using 5 of 4 experts"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ("qwen35", {"layer_types": ["mamba"] * 4}, "layer_types"),
        ("gemma4", {"num_kv_shared_layers": 1}, "no KV to borrow"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, name, change, message):
    with pytest.raises(StartupError, match=message):
        load_model(write_folder(tmp_path, name, config=CONFIGS[name] | change))


@pytest.mark.parametrize("name", ["qwen3", "qwen35moe", "gpt-oss", "gpt2"])
@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_quantize_packs_as_gguf_would(tmp_path, name, kind):
    folder = write_folder(tmp_path / "model", name)
    plain, packed = load_model(folder), load_model(folder, LoadOptions(quantize=kind))
    file = load_model(write_file(tmp_path / "model.gguf", name, kind.upper()))
    assert CpuBackend().weight_bytes(packed.graph) == CpuBackend().weight_bytes(file.graph)
    np.testing.assert_allclose(logits_of(packed), logits_of(file), atol=1e-3)
    first, second = (fingerprint(model.graph, KvFormat(), "") for model in (plain, packed))
    assert first.model == second.model and first.numerics != second.numerics  # so slots restore, by computing


def test_quantize_is_refused_for_gguf(tmp_path):
    with pytest.raises(StartupError, match="--quantize is for safetensors"):
        load_model(tiny.write_gguf(tmp_path / "model.gguf"), LoadOptions(quantize="q8_0"))


def test_longrope_takes_its_short_table_if_no_sequence_can_be_long(tmp_path):
    for path in (
        write_file(tmp_path / "model.gguf", "phi3"),
        write_folder(tmp_path / "model", "phi3"),
    ):
        tables = [
            load_model(path, LoadOptions(context=size)).graph.caches[0].rotation.frequencies for size in (32, 33, 0)
        ]
        assert [round(1 / table[0], 3) for table in tables] == [1, 1.5, 1.5]


def test_scaling_by_flags_lengthens_the_context(tmp_path):
    path = write_file(tmp_path / "model.gguf", "qwen2")
    assert load_model(path, LoadOptions(RopeFlags("yarn", 4))).context_length == 2048
    with pytest.raises(StartupError, match="gpt2 family has no rope"):
        load_model(write_file(tmp_path / "gpt2.gguf", "gpt2"), LoadOptions(RopeFlags("yarn", 4)))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (RopeFlags("yarn", 4, yarn_orig_ctx=128), None),
        (RopeFlags("yarn"), "add --rope-scale"),
        (RopeFlags("none", 4), "does nothing"),
        (RopeFlags(rope_scale=0.25), "shrinks"),
        (RopeFlags(yarn_orig_ctx=128), "add --rope-scaling yarn"),
        (RopeFlags("yarn", 4, yarn_orig_ctx=32768), "above this model's 512 tokens"),
    ],
)
def test_rope_flags_that_look_like_a_mistake_get_a_warning(tmp_path, flags, said):
    warnings = load_model(write_file(tmp_path / "model.gguf", "qwen2"), LoadOptions(flags)).warnings
    assert [said in each for each in warnings] == [True] * bool(said)
