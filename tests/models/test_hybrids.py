"""What published files with Mamba-2 or short convolutions hold, beyond the cases of family_cases.py."""

import math

import numpy as np
import pytest

from llmsrv.models import load_model
from llmsrv.system.errors import StartupError
from tests.models.family_cases import CONFIGS
from tests.models.family_files import file_tensors, folder_tensors, write_file, write_folder
from tests.models.test_families import on_cpu

MOE = "nemotron-h-moe"


def test_nemotrons_prediction_layer_is_left_out_of_both_formats(tmp_path):
    metadata = {
        "nemotron_h_moe.block_count": 4,
        "nemotron_h_moe.nextn_predict_layers": 1,
        "nemotron_h_moe.attention.head_count_kv": [0, 2, 0, 2],
        "nemotron_h_moe.feed_forward_length": [0, 0, 32, 32],
    }
    ones = np.ones(64, np.float32)
    file = write_file(tmp_path / "model.gguf", MOE, metadata=metadata, tensors={"blk.3.nextn.enorm.weight": ones})
    config = CONFIGS[MOE] | {"num_nextn_predict_layers": 1}
    tensors = folder_tensors(MOE) | {"mtp.layers.0.enorm.weight": ones}
    for path in (file, write_folder(tmp_path / "model", MOE, config=config, tensors=tensors)):
        assert len(load_model(path).graph.layers) == 3


def test_the_norm_of_a_single_group_may_be_a_vector(tmp_path):
    """The converter writes it as 1 x N, and llama-quantize drops the 1."""
    (row,) = file_tensors("granitehybrid")["blk.0.ssm_norm.weight"]
    np.testing.assert_array_equal(
        on_cpu(write_file(tmp_path / "vector.gguf", "granitehybrid", tensors={"blk.0.ssm_norm.weight": row})),
        on_cpu(write_file(tmp_path / "matrix.gguf", "granitehybrid")),
    )


def test_nemotrons_experts_may_be_described_for_each_layer(tmp_path):
    metadata = {"nemotron_h_moe.expert_used_count": [0, 0, 2], "nemotron_h_moe.expert_feed_forward_length": [0, 0, 32]}
    np.testing.assert_array_equal(
        on_cpu(write_file(tmp_path / "listed.gguf", MOE, metadata=metadata)),
        on_cpu(write_file(tmp_path / "model.gguf", MOE)),
    )


@pytest.mark.parametrize(
    "name, renames, settings",
    [
        (MOE, {"backbone.": "model."}, {"time_step_limit": [0.0, math.inf]}),
        (MOE, {}, {"time_step_limit": [0.0, None]}),
        (
            "granitehybrid-moe",
            {
                "moe.input_linear.weight": "moe.experts.gate_up_proj",
                "moe.output_linear.weight": "moe.experts.down_proj",
                "router.layer": "router",
            },
            {"mamba_d_head": "auto"},
        ),
    ],
)
def test_other_spellings_give_the_same_model(tmp_path, name, renames, settings):
    tensors = folder_tensors(name)
    for old, new in renames.items():
        assert any(old in key for key in tensors)
        tensors = {key.replace(old, new): values for key, values in tensors.items()}
    np.testing.assert_array_equal(
        on_cpu(write_folder(tmp_path / "other", name, config=CONFIGS[name] | settings, tensors=tensors)),
        on_cpu(write_folder(tmp_path / "model", name)),
    )


@pytest.mark.parametrize(
    "name, settings, words",
    [
        (MOE, {"time_step_limit": [0.001, 0.1]}, "time_step_limit .* is not supported"),
        (MOE, {"mlp_hidden_act": "gelu"}, "mlp_hidden_act .* is not supported"),
        (MOE, {"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern .* for each of 3 layers"),
        (MOE, {"n_groups": 3}, "8 heads and 3 groups"),
        ("granitehybrid", {"layer_types": ["mamba"]}, "layer_types .* for each of 2 layers"),
        ("lfm2", {"conv_L_cache": 1}, "a convolution over one token"),
        ("lfm2moe", {"use_expert_bias": False}, "use_expert_bias .* is not supported"),
    ],
)
def test_a_setting_that_the_graph_would_not_follow_is_refused(tmp_path, name, settings, words):
    with pytest.raises(StartupError, match=words):
        load_model(write_folder(tmp_path, name, config=CONFIGS[name] | settings))
