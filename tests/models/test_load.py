"""The ways in which a sound model can lie on disk."""

import codecs
import struct

import numpy as np
import pytest

from llmsrv.models import load_model
from tests import tiny


def contents(model):
    return {weight.name: weight.data.tobytes() for weight in model.graph.weights()}


def test_weights_are_read_only_views_of_the_file(tmp_path):
    model = load_model(path := tiny.write_gguf(tmp_path / "model.gguf", context=96))
    assert (model.name, model.path, model.context_length) == ("model.gguf", path, 96)
    assert model.chat_template == tiny.Tiny().chat_template
    stored = path.read_bytes()
    for weight in model.graph.weights():
        assert not weight.data.flags.writeable and not weight.data.flags.owndata
        assert stored[weight.origin.offset :].startswith(weight.data.tobytes())


def test_split_gguf_loads_from_any_shard(tmp_path):
    whole = contents(load_model(tiny.write_gguf(tmp_path / "whole.gguf")))
    first = tiny.write_gguf(tmp_path / "split.gguf", split_max_tensors=8)
    shards = sorted(tmp_path.glob("split-*"))
    assert len(shards) == 3
    for model in map(load_model, shards):
        assert (model.name, model.path) == ("split-00001-of-00003.gguf", first)
        assert contents(model) == whole


@pytest.mark.parametrize("alignment", [8, 4096])
def test_custom_alignment(tmp_path, alignment):
    aligned = load_model(tiny.write_gguf(tmp_path / "aligned.gguf", alignment=alignment, weight_type="Q8_0"))
    assert contents(aligned) == contents(load_model(tiny.write_gguf(tmp_path / "plain.gguf", weight_type="Q8_0")))


def test_version_two(tmp_path):
    three = tiny.write_gguf(tmp_path / "three.gguf")
    (two := tmp_path / "two.gguf").write_bytes(b"GGUF" + struct.pack("<I", 2) + three.read_bytes()[8:])
    assert contents(load_model(two)) == contents(load_model(three))


@pytest.mark.parametrize(
    "entry", [".", "config.json", "model.safetensors.index.json", "model-00002-of-00003.safetensors"]
)
def test_sharded_folder_loads_from_any_of_its_files(tmp_path, entry):
    model = load_model(tiny.write_safetensors(tmp_path / "sharded", shards=3) / entry)
    assert model.name == "sharded"
    assert contents(model) == contents(load_model(tiny.write_safetensors(tmp_path / "single")))


def test_shards_need_no_index(tmp_path):
    indexed = contents(load_model(tiny.write_safetensors(tmp_path, shards=2)))
    (tmp_path / "model.safetensors.index.json").unlink()
    assert contents(load_model(tmp_path)) == indexed


def test_a_named_file_wins_over_the_usual_one(tmp_path):
    other = tiny.write_safetensors(tmp_path / "other", seed=5)
    expected = contents(load_model(other))
    folder = tiny.write_safetensors(tmp_path / "model")
    tuned = (other / "model.safetensors").rename(folder / "tuned.safetensors")
    assert contents(load_model(tuned)) == expected != contents(load_model(folder))


def test_files_saved_on_windows(tmp_path):
    folder = tiny.write_safetensors(tmp_path)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_model(folder).chat_template == "{{ messages }}"


@pytest.mark.parametrize("write", [tiny.write_gguf, tiny.write_safetensors])
def test_padding_rows_and_no_template(tmp_path, write):
    model = load_model(write(tmp_path / "model", padding_rows=6, chat_template=None))
    assert model.chat_template is None
    assert len(model.tokenizer.pieces) == model.graph.head[-1].weight.rows
    assert np.flatnonzero([not piece for piece in model.tokenizer.pieces]).tolist() == [
        tiny.VOCAB_SIZE + row for row in range(6)
    ]
