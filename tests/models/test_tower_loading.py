"""What projectors' files hold in practice, the settings that they give, and those that are refused."""

import json
from dataclasses import replace

import numpy as np
import pytest

from llmsrv.media.processor import ImageProcessor
from llmsrv.media.sizes import Size
from llmsrv.models import load_model
from llmsrv.models.towers.load import has_tower, load_projector
from llmsrv.system.errors import StartupError
from llmsrv_cpu import CpuBackend
from tests.models import family_files
from tests.models.tower_cases import CASES
from tests.models.tower_files import mmproj_tensors, read_record, write_folder, write_mmproj
from tests.models.tower_runs import embeddings_of, pixels_of, sampled


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    models = {}

    def model_of(name):
        if name not in models:
            models[name] = load_model(write_folder(tmp_path_factory.mktemp(name), name))
        return models[name]

    return model_of


@pytest.fixture
def load(model_of, tmp_path):
    """Loads a case's mmproj file, changed as `write_mmproj` does it."""

    def load(name, *arguments, model=None, flags=None, **changes):
        path = write_mmproj(tmp_path / f"mmproj-{len(list(tmp_path.iterdir()))}.gguf", name, *arguments, **changes)
        return load_projector(path, model_of(model or name), **flags or {})

    return load


def embedded(projector, name, **options):
    return embeddings_of(projector.tower, pixels_of(name), CpuBackend(), **options)


@pytest.mark.parametrize("name", ["qwen3vl", "gemma4-small"])
def test_the_bits_do_not_depend_on_the_steps(load, name):
    projector = load(name)
    np.testing.assert_array_equal(embedded(projector, name, chunk=7), embedded(projector, name, chunk=512))


@pytest.mark.parametrize(
    "name, weight_type",
    [("qwen3vl", "Q8_0"), ("gemma3", "Q8_0"), ("mistral3", "Q8_0"), ("gemma4", "BF16"), ("qwen25vl", "F16")],
)
def test_other_weight_types_give_nearly_the_same(load, name, weight_type):
    projector = load(name, weight_type)
    assert weight_type in {weight.type for weight in projector.tower.graph.weights()}
    np.testing.assert_allclose(sampled(embedded(projector, name)), read_record(name)["embeddings"], atol=0.1)


def test_an_old_file_has_up_and_down_swapped(load):
    swapped = {
        key.replace("ffn_up", "?").replace("ffn_down", "ffn_up").replace("?", "ffn_down"): values
        for key, values in mmproj_tensors("idefics3").items()
    }
    old = load("idefics3", tensors=swapped, metadata={"clip.vision.preproc_image_size": None})
    np.testing.assert_allclose(sampled(embedded(old, "idefics3")), read_record("idefics3")["embeddings"], atol=1e-4)
    assert old.processor.longest_side == 0


def test_pixtral_takes_the_break_between_rows_from_its_file(load):
    marker = np.arange(64, dtype=np.float32)
    found = embedded(load("pixtral", tensors={"v.token_embd.img_break": marker}), "pixtral")
    assert [row for row, each in enumerate(found) if (each == marker).all()] == [3, 7, 11, 15]


def test_a_layer_of_gemma_4_may_scale_its_result(load):
    negated = load("gemma4-small", tensors={"v.blk.0.out_scale.weight": np.array([-1.0])})
    expected = -np.array(read_record("gemma4-small")["embeddings"])
    np.testing.assert_allclose(sampled(embedded(negated, "gemma4-small")), expected, atol=1e-4)


def test_an_audio_tower_is_left_unread(load):
    assert "mm.a.input_projection.weight" in mmproj_tensors("gemma4-unified")
    projector = load("gemma4-unified", tensors={"a.blk.0.attn_q.weight": np.ones((4, 4))})
    assert not any(weight.name.startswith(("a.", "mm.a.")) for weight in projector.tower.graph.weights())


@pytest.mark.parametrize(
    "name, in_folder, in_file",
    [
        ("idefics3", ImageProcessor("idefics3", 8, tile_side=24, longest_side=72), {}),
        ("gemma3", ImageProcessor("gemma3", 8, tile_side=24), {}),
        (
            "qwen3vl",
            ImageProcessor("qwen3vl_merger", 8, min_tokens=4, max_tokens=100),
            {"min_tokens": 64, "max_tokens": 4096},
        ),
        ("qwen25vl", ImageProcessor("qwen2.5vl_merger", 28, min_tokens=4, max_tokens=100), {"max_tokens": 4096}),
        ("gemma4", ImageProcessor("gemma4v", 12, max_tokens=70), {}),
        ("mistral3", ImageProcessor("pixtral", 8, longest_side=64, max_tokens=64), {}),
    ],
)
def test_the_processor_follows_the_files(load, model_of, name, in_folder, in_file):
    assert load_projector(model_of(name).path, model_of(name)).processor == in_folder
    assert load(name).processor == replace(in_folder, **in_file)


def test_newer_folders_nest_the_processor(tmp_path, model_of):
    folder = write_folder(tmp_path, "idefics3")
    settings = CASES["idefics3"].processor | {"resample": 2, "do_image_splitting": False}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    processor = load_projector(folder, model_of("idefics3")).processor
    assert (processor.filter_name, processor.longest_side) == ("BILINEAR", 0)


@pytest.mark.parametrize(
    "name, flags, limits, warning",
    [
        ("qwen35", {"max_tokens": 20}, (20, 20), None),
        ("qwen35", {"min_tokens": 5000}, (5000, 5000), None),
        ("mistral3", {"min_tokens": 200}, (200, 200), None),
        ("mistral3", {}, (0, 64), None),
        ("gemma4", {"min_tokens": 9, "max_tokens": 30}, (0, 30), "--image-min-tokens has no effect"),
        ("gemma3", {"max_tokens": 4}, (0, 4), "--image-max-tokens cannot be met"),
    ],
)
def test_flags_set_the_limits_and_no_tile_passes_them(load, name, flags, limits, warning):
    projector = load(name, flags=flags)
    processor = projector.processor
    assert (processor.min_tokens, processor.max_tokens) == limits
    assert [warning in each for each in projector.warnings if each.startswith("--")] == ([True] if warning else [])
    for size in (1, 1), (1, 9000), (9000, 1), (7, 60), (3000, 3000), (333, 777):
        for tile in processor.plan(Size(*size)).tile_sizes:
            columns, rows = (length // processor.token_side for length in tile)
            assert rows * columns + (rows - 1 if processor.row_breaks else 0) <= projector.tower.most_tokens


def test_a_vocabulary_without_the_markers_gets_a_warning(load):
    assert "no token '<end_of_image>'" in load("gemma3").warnings[0]


def _with(key, value):
    return {"metadata": {key: value}}


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("gemma3", _with("clip.projector_type", "internvl"), "type 'internvl' is not supported.*gemma4v.*--no-mmproj"),
        ("gemma3", _with("clip.has_vision_encoder", False), "not for images"),
        ("gemma3", _with("general.architecture", "llama"), "no projector"),
        ("qwen3vl", {"model": "qwen35"}, "gives 192 floats a token, but .* takes 64.*published with this model"),
        ("gemma3", {"model": "qwen35"}, "gemma3 projector is not for the family"),
        ("qwen35", {"model": "gemma3"}, "qwen3vl_merger projector is not for the family"),
        ("gemma3", {"tensors": {"v.class_embd": np.ones(32)}}, "no use for tensor 'v.class_embd'"),
        ("gemma3", {"tensors": {"v.post_ln.bias": None}}, "v.post_ln.bias is missing"),
        ("gemma3", _with("clip.vision.image_std", [0.0, 1.0, 1.0]), "image_std"),
        ("gemma3", _with("clip.vision.projector.scale_factor", 5), "a tile of 24 pixels with tokens of 20"),
        ("gemma3", _with("clip.vision.attention.head_count", 64), "heads"),
        ("gemma3", _with("clip.vision.block_count", 2**31 - 1), "v.blk.2.ln1.weight is missing"),
        ("idefics3", _with("clip.vision.preproc_image_size", 10**6), "1000000 pixels a side"),
        ("qwen25vl", _with("clip.vision.window_size", 5), "a window of 0 patches"),
        ("gemma4-small", {"tensors": {"v.blk.0.attn_q.input_min": np.array([9.0])}}, "clamped between 9.0"),
        ("gemma4", {"flags": {"max_tokens": 71}}, "--image-max-tokens are 70 at most"),
        ("qwen35", {"flags": {"min_tokens": 9, "max_tokens": 8}}, "--image-min-tokens is more than"),
    ],
)
def test_a_wrong_projector_is_refused(load, name, changes, message):
    with pytest.raises(StartupError, match=message):
        load(name, **changes)


def test_only_a_folder_with_a_known_tower_and_its_weights_has_one(tmp_path, model_of):
    text = {key: each for key, each in family_files.folder_tensors("tower-gemma3").items() if "language" in key}
    unknown = family_files.write_folder(tmp_path / "unknown", "muse-glimmer")
    assert has_tower(model_of("gemma3").path)
    assert not has_tower(write_folder(tmp_path / "stripped", "gemma3", tensors=text))
    assert not has_tower(unknown)
    with pytest.raises(StartupError, match="'muse_glimmer' has no tower that is supported"):
        load_projector(unknown, model_of("gemma3"))
