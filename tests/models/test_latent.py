"""What latent attention's files hold beyond the recorded cases, and what its cache takes."""

import re

import numpy as np
import pytest

from llmsrv.backend import BackendError
from llmsrv.graph import KvFormat
from llmsrv.models import load_model
from llmsrv.system.errors import StartupError
from tests import tiny
from tests.models import oracles
from tests.models.cases import SAMPLED_ROWS, log_probabilities, logits_of
from tests.models.family_cases import CONFIGS, PEER_FLAGS
from tests.models.family_files import file_tensors, folder_tensors, read_record, write_file, write_folder
from tests.models.test_families import TOLERANCES, on_cpu, sampled
from tests.models.test_family_oracles import SOURCE

# The bytes a token of the deepseek3 case, by llama-server's log: 2 layers of 64 + 32 dimensions, and no values.
LLAMA_CPP_CELL_BYTES = {"f32": 768, "f16": 384, "q8_0": 204}
GROWTH = {
    "mistral4.rope.scaling.factor": 64.0,
    "mistral4.rope.scaling.original_context_length": 8,
    "mistral4.attention.temperature_scale": 0.3,
    "mistral4.attention.temperature_length": 8,
}

needs_peer = pytest.mark.skipif(not (SOURCE and oracles.PEER), reason="it needs llama.cpp's source and server")


def write_unsplit(path, weight_type="F32"):
    """Writes the deepseek2-lite case as the first converters did."""
    stored, tensors = folder_tensors("deepseek2-lite"), {}
    for layer in range(2):
        tensors |= {f"blk.{layer}.attn_{part}_b.weight": None for part in "kv"}
        tensors[f"blk.{layer}.attn_kv_b.weight"] = stored[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
    attention = {"key_length": 96, "value_length": 48, "head_count_kv": 4}
    attention |= dict.fromkeys(("key_length_mla", "value_length_mla"))
    metadata = {f"deepseek2.attention.{key}": value for key, value in attention.items()}
    metadata["deepseek2.expert_gating_func"] = None
    return write_file(path, "deepseek2-lite", weight_type, metadata=metadata, tensors=tensors)


@pytest.mark.parametrize("kind", LLAMA_CPP_CELL_BYTES)
def test_a_token_takes_the_bytes_that_it_does_in_llama_cpp(tmp_path, kind):
    graph = load_model(write_file(tmp_path / "model.gguf", "deepseek3")).graph
    assert KvFormat(kind, kind).cell_bytes(graph) == KvFormat(kind).cell_bytes(graph) == LLAMA_CPP_CELL_BYTES[kind]


@pytest.mark.oracle
@needs_peer
@pytest.mark.parametrize("kind", LLAMA_CPP_CELL_BYTES)
def test_llama_cpp_still_takes_those_bytes(tmp_path, kind):
    path, log, tokens = write_file(tmp_path / "model.gguf", "deepseek3"), tmp_path / "log", 1 << 16
    flags = f"-c {tokens} -ctk {kind} -ctv {kind} -fa on"
    with oracles.llama_server(path, *flags.split(), log=log):
        mebibytes = re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log.read_text())[-1]
    assert float(mebibytes) * (1 << 20) / tokens == LLAMA_CPP_CELL_BYTES[kind]


def test_a_type_for_values_alone_is_refused(tmp_path):
    graph = load_model(write_file(tmp_path / "model.gguf", "deepseek3")).graph
    with pytest.raises(BackendError, match="-ctv q8_0 needs -ctk q8_0"):
        KvFormat("f16", "q8_0").cell_bytes(graph)


def test_the_first_files_have_keys_and_values_in_one_matrix(tmp_path):
    expected = on_cpu(write_file(tmp_path / "split.gguf", "deepseek2-lite"))
    old = write_unsplit(tmp_path / "old.gguf")
    np.testing.assert_array_equal(on_cpu(old), expected)
    assert KvFormat().cell_bytes(load_model(old).graph) == LLAMA_CPP_CELL_BYTES["f16"]
    errors = np.abs(on_cpu(write_unsplit(tmp_path / "quantized.gguf", "Q8_0")) - expected)
    assert np.median(errors) < 0.03 * expected.std()


def test_a_file_may_say_that_queries_grow(tmp_path):
    found = sampled(log_probabilities(on_cpu(write_file(tmp_path / "model.gguf", "mistral4", metadata=GROWTH))))
    np.testing.assert_allclose(found, read_record("mistral4-growth")["transformers"], atol=TOLERANCES["transformers"])


@pytest.mark.oracle
@needs_peer
@pytest.mark.parametrize(("which", "flags"), [("unsplit", PEER_FLAGS["deepseek2-lite"]), ("growth", [])])
def test_those_files_give_what_llama_cpp_does(tmp_path, which, flags):
    path = tmp_path / "model.gguf"
    path = write_unsplit(path) if which == "unsplit" else write_file(path, "mistral4", metadata=GROWTH)
    expected = oracles.ask_llama_cpp(path, tiny.VOCAB_SIZE, *flags)
    distance = np.abs(log_probabilities(logits_of(load_model(path))) - expected)[SAMPLED_ROWS].max()
    print(f"{which}: {distance:.1e} from llama.cpp")
    assert distance < TOLERANCES["llama.cpp"]


def test_glm_as_published_has_an_mtp_layer_and_names_no_routing_function(tmp_path):
    expected = on_cpu(write_file(tmp_path / "plain.gguf", "glm4moe-lite"))
    mtp = {name.replace("blk.1.", "blk.2."): each for name, each in file_tensors("glm4moe-lite").items()}
    mtp["blk.2.nextn.eh_proj.weight"] = np.ones((64, 128))
    metadata = {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1, "deepseek2.expert_gating_func": None}
    found = on_cpu(write_file(tmp_path / "mtp.gguf", "glm4moe-lite", metadata=metadata, tensors=mtp))
    np.testing.assert_array_equal(found, expected)
    config = CONFIGS["glm4moe-lite"] | {"num_nextn_predict_layers": 1, "scoring_func": None}
    tensors = folder_tensors("glm4moe-lite") | {"model.layers.2.eh_proj.weight": np.ones((64, 128), np.float32)}
    found = on_cpu(write_folder(tmp_path / "mtp", "glm4moe-lite", config=config, tensors=tensors))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}, "within groups .* set n_group to 1"),
        ({"scoring_func": "sigmoid"}, "scoring_func 'sigmoid' is not supported"),
        ({"qk_rope_head_dim": 24}, "a latent of 64 dimensions, for heads of 24 with rope"),
    ],
)
def test_settings_that_the_graph_would_not_follow_are_refused(tmp_path, change, words):
    with pytest.raises(StartupError, match=words):
        load_model(write_folder(tmp_path, "deepseek2-lite", config=CONFIGS["deepseek2-lite"] | change))


def test_kimis_own_tokenizer_is_refused_with_the_fix(tmp_path):
    folder = write_folder(tmp_path, "deepseek3", config=CONFIGS["deepseek3"] | {"model_type": "kimi_k2"})
    (folder / "tokenizer.json").rename(folder / "tiktoken.model")
    with pytest.raises(StartupError, match=r"tiktoken\.model is not supported.* GGUF"):
        load_model(folder)
