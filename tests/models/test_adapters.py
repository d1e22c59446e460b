"""An adapter gives what its model gives once the two are merged, in either format, and one that cannot is refused."""

import re
from dataclasses import replace

import numpy as np
import pytest

from llmsrv.graph import Linear
from llmsrv.models import LoadOptions, load_model
from llmsrv.models.adapters.files import read_adapter
from llmsrv.models.adapters.fit import with_adapters
from llmsrv.system.errors import StartupError
from llmsrv_cpu import CpuBackend
from tests import tiny
from tests.models.adapter_files import random_pairs, write_gguf, write_peft
from tests.models.cases import logits_of
from tests.models.family_cases import IN_GGUF
from tests.models.family_files import folder_tensors, read_record, write_file, write_folder
from tests.models.recipes import rebuild

QUICK = ("llama3", "phi3", "qwen35", "falcon-40b", "gpt2")
# By case, the matrices whose adapters must be in the model's format.
NOT_ACROSS = {
    "qwen35|qwen3next": r"linear_attn\.",
    "qwen4|deepseek4": ".",
    "falcon": "query_key_value",
    "-fused|nemotron": r"\.[qkv]_proj",
    "granite4|granitehybrid": "shared_mlp",
}
Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj"
PAIRS = random_pairs({Q: (64, 64), UP: (128, 64)})


def adapted_logits(model, *paths, scales=(1,)):
    graph = with_adapters(model, [read_adapter(path) for path in paths]).graph
    return logits_of(replace(model, graph=graph), backend=CpuBackend(), scales=scales)


def plain_logits(path):
    return logits_of(load_model(path), backend=CpuBackend())


def linears_of(model):
    return {op.weight.name: op for block in model.graph.layers for op in block if isinstance(op, Linear)}


def halves(change):
    """Splits a matrix of rank 1."""
    return change[:1] / change[0, 0], change[:, :1]


def fits(model, path):
    try:
        with_adapters(model, [read_adapter(path)])
    except StartupError:
        return False
    return True


def written(folder, name, changes):
    """Writes these changes of a folder's matrices as a PEFT adapter, and as the converter would convert that."""
    folder.mkdir()
    record, flip = read_record(name), np.transpose if name == "gpt2" else np.asarray
    pairs = {key.removesuffix(".weight"): halves(flip(change)) for key, change in changes.items()}
    converted = {
        key.removesuffix(".weight"): halves(rebuild(recipe, changes))
        for key, recipe in record["gguf"].items()
        if "from" in recipe and set(recipe["from"]) <= changes.keys()
    }
    architecture = record["metadata"]["general.architecture"]
    return (
        write_peft(folder / "peft", pairs, r=1, lora_alpha=1),
        write_gguf(folder / "lora.gguf", converted, architecture, metadata={"adapter.lora.alpha": 1.0}),
    )


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in IN_GGUF]
)
def test_adapting_every_matrix_equals_merging(tmp_path, name):
    """The converter's own order of rows is in the records, so this checks all four pairings of the formats."""
    rng, tensors, recipes = np.random.default_rng(0), folder_tensors(name), read_record(name)["gguf"]
    folder, file = load_model(write_folder(tmp_path / "model", name)), load_model(write_file(tmp_path / "m.gguf", name))
    of_folder, of_file = linears_of(folder), linears_of(file)
    sources = {key: recipes[key]["from"] for key in of_file if "from" in recipes.get(key, {})}
    changes = {}
    for key in (each for names in sources.values() if set(names) <= of_folder.keys() for each in names):
        inputs = of_folder[key].weight.columns  # matrices that the converter joins share their A
        a, b = np.random.default_rng(inputs).standard_normal(inputs), rng.standard_normal(tensors[key].size // inputs)
        change = np.outer(*((a, b) if name == "gpt2" else (b, a))) * tensors[key].std() / 4
        changes[key] = change.astype(np.float32)

    def check(place, changes, *pairings):
        merged = write_folder(
            place / "merged", name, tensors=tensors | {key: tensors[key] + changes[key] for key in changes}
        )
        expected, adapters = plain_logits(merged), written(place / "adapters", name, changes)
        assert np.abs(expected - logits_of(folder, backend=CpuBackend())).max() > 0.2
        for model, adapter in pairings:
            np.testing.assert_allclose(adapted_logits(model, adapters[adapter]), expected, atol=0.02)

    check(tmp_path, changes, (folder, 0), (file, 1))
    refused = [part for case, part in NOT_ACROSS.items() if re.search(case, name)]
    crossing = {key: change for key, change in changes.items() if not any(re.search(part, key) for part in refused)}
    assert fits(file, tmp_path / "adapters/peft") == (len(crossing) == len(changes))
    if crossing:
        check(tmp_path / "across", crossing, (file, 0), (folder, 1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(tiny.write_safetensors(tmp_path_factory.mktemp("model"), tied=True))


@pytest.mark.parametrize(
    ("config", "factors"),
    [
        ({}, [2, 2]),
        ({"use_rslora": True}, [6 / 3**0.5] * 2),
        (
            {"alpha_pattern": {"proj": 1, r"1\.mlp\.up_proj": 9, "up_proj": 30}, "r": 8, "rank_pattern": {".*": 3}},
            [2, 3],
        ),
    ],
)
def test_the_factor_is_pefts(tmp_path, config, factors):
    pairs = read_adapter(write_peft(tmp_path / "peft", PAIRS, **config)).pairs
    assert [pairs[name].factor for name in (Q, UP)] == pytest.approx(factors)


def test_scales_add_up_in_any_order_of_the_flags(tmp_path, model):
    others = random_pairs({Q: (64, 64), "lm_head": (model.graph.logits.weight.rows, 64)}, seed=1)
    first, second = write_peft(tmp_path / "first", PAIRS), write_peft(tmp_path / "second", others)
    both = adapted_logits(model, first, second, scales=(0.5, 2))
    np.testing.assert_array_equal(adapted_logits(model, second, first, scales=(2, 0.5)), both)
    np.testing.assert_allclose(adapted_logits(model, first, second, first, scales=(1, 2, -0.5)), both, atol=1e-4)
    np.testing.assert_array_equal(adapted_logits(model, first, second, scales=(1, 0)), adapted_logits(model, first))


def test_a_quantized_adapter_on_a_model_that_is_quantized_as_it_loads(tmp_path, model):
    pairs = random_pairs({"blk.0.attn_q": (64, 64), "blk.1.attn_k": (32, 64)}, rank=32)
    exact, rounded = (write_gguf(tmp_path / f"{kind}.gguf", pairs, kind=kind) for kind in ("F32", "Q8_0"))
    expected = adapted_logits(model, exact, scales=(5,))
    found = adapted_logits(load_model(model.path, LoadOptions(quantize="q8_0")), rounded, scales=(5,))
    assert np.abs(found - expected).mean() < np.abs(plain_logits(model.path) - expected).mean() / 5


def test_an_untrained_part_for_a_vision_tower_is_left_out(tmp_path, model):
    tower = {"model.visual.blocks.0.attn.qkv": (PAIRS[Q][0], 0 * PAIRS[Q][1])}
    found = adapted_logits(model, write_peft(tmp_path / "both", PAIRS | tower))
    np.testing.assert_array_equal(found, adapted_logits(model, write_peft(tmp_path / "text", PAIRS)))


@pytest.mark.parametrize(
    ("pairs", "config", "message"),
    [
        (PAIRS, {"use_dora": True}, r"DoRA \(use_dora\) is not supported; merge"),
        (PAIRS, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (PAIRS, {"bias": "all"}, "biases"),
        (PAIRS, {"peft_type": "IA3"}, "'IA3' is not supported"),
        (PAIRS, {"init_lora_weights": "pissa"}, "'pissa' changes the model's own weights"),
        (PAIRS, {"alpha_pattern": {"(": 1}}, "regular expressions"),
        (PAIRS, {"lora_alpha": float("inf")}, "not a finite number"),
        (PAIRS, {"more": {"model.embed_tokens.lora_embedding_A": PAIRS[Q][0]}}, "cannot apply .*lora_embedding_A"),
        (PAIRS, {"more": {"model.norm.lora_A.weight": PAIRS[Q][0]}}, "'model.norm' lacks one of its two"),
        ({}, {}, "has no tensors"),
        ({Q: (PAIRS[Q][0], PAIRS[Q][1] * np.nan)}, {}, "not a finite number"),
        ({Q: PAIRS[UP]}, {}, "for another model: .*q_proj' is 128 x 64 there, and 64 x 64 in model"),
        ({Q.replace("0", "7"): PAIRS[Q]}, {}, "for another model: model[0-9]+ has no 'model.layers.7"),
        ({"model.embed_tokens": PAIRS[Q]}, {}, "cannot adapt 'model.embed_tokens'"),
        ({"model.visual.blocks.0.attn.qkv": PAIRS[Q]}, {}, "cannot adapt 'model.visual"),
    ],
)
def test_a_folder_is_refused_by_name(tmp_path, model, pairs, config, message):
    with pytest.raises(StartupError, match=f"wrong.*{message}"):
        adapted_logits(model, write_peft(tmp_path / "wrong", pairs, **config))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "qwen2"}, "for another model: its family is 'qwen2', and that of .* is 'llama'"),
        ({"general.type": "model"}, "this is not an adapter"),
        ({"adapter.type": "control"}, "'control' is not supported"),
        ({"adapter.alora.invocation_tokens": [1]}, "activated LoRA"),
    ],
)
def test_a_file_is_refused_by_name(tmp_path, model, metadata, message):
    path = write_gguf(tmp_path / "wrong.gguf", {"blk.0.attn_q": PAIRS[Q]}, metadata=metadata)
    for base in (model, load_model(tiny.write_gguf(tmp_path / "tiny.gguf"))):
        with pytest.raises(StartupError, match=f"wrong.gguf: .*{message}"):
            adapted_logits(base, path)
