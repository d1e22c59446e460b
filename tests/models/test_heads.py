"""Rerankers and dense layers against what the two oracles gave; test_head_oracles.py asks them afresh."""

import numpy as np
import pytest

from llmsrv.models import load_model
from llmsrv.system.errors import StartupError
from llmsrv_cpu import CpuBackend
from tests.models.family_files import file_tensors, folder_tensors, read_record, write_file, write_folder
from tests.models.head_cases import DENSE, HEAD_CONFIGS, answer, write_modules, write_whole_folder
from tests.models.test_families import TOLERANCES, on_cpu


def check_head(name, backend, folder):
    paths = {
        "transformers": write_whole_folder(folder / "model", name),
        "llama.cpp": write_file(folder / "m.gguf", name),
    }
    for oracle, path in paths.items():
        found = answer(load_model(path), backend)
        np.testing.assert_allclose(found, read_record(name)[oracle], atol=TOLERANCES[oracle], err_msg=oracle)


@pytest.mark.parametrize("name", HEAD_CONFIGS)
def test_the_cpu_gives_what_both_oracles_gave(tmp_path, name):
    check_head(name, CpuBackend(), tmp_path)


def test_a_file_without_the_dense_layers_gets_a_warning(tmp_path):
    (warning,) = load_model(write_file(tmp_path / "bare.gguf", "gemma-embedding")).warnings
    assert "dense layers" in warning
    assert not load_model(write_file(tmp_path / "whole.gguf", DENSE)).warnings


@pytest.mark.parametrize(
    "name, function, message",
    [("gemma-embedding", "torch.nn.Tanh", "Dense module with 'Tanh'"), ("bert", "torch.nn.Identity", "dense_2")],
)
def test_other_dense_layers_are_refused(tmp_path, name, function, message):
    write_modules(write_folder(tmp_path, name), [np.eye(64, dtype=np.float32)] * 2, function)
    with pytest.raises(StartupError, match=message):
        load_model(tmp_path)


def test_a_head_that_fills_in_masked_words_is_left_out(tmp_path):
    name = "modern-bert-reranker"
    tensors = {key.replace("classifier.", "decoder."): values for key, values in folder_tensors(name).items()}
    assert load_model(write_folder(tmp_path / "model", name, tensors=tensors)).ranker is None
    unclassified = dict.fromkeys(("cls.output.weight", "cls.output.bias"))
    assert load_model(write_file(tmp_path / "model.gguf", name, tensors=unclassified)).ranker is None


def test_an_encoders_classifier_without_its_pooler_is_refused(tmp_path):
    """Of BERT's head, llama.cpp's converter keeps only the classifier. A tagger of tokens has no more than that."""
    weight = np.ones((1, 64), np.float32)
    with pytest.raises(StartupError, match=r"(?s)no pooler.*safetensors"):
        load_model(write_file(tmp_path / "model.gguf", "bert", tensors={"cls.output.weight": weight}))
    tensors = {key: values for key, values in folder_tensors("bert").items() if "pooler" not in key}
    with pytest.raises(StartupError, match=r"(?s)no pooler.*cross-encoder"):
        load_model(write_folder(tmp_path / "model", "bert", tensors=tensors | {"classifier.weight": weight}))


def test_robertas_one_token_type_may_be_a_vector(tmp_path):
    """llama-quantize drops a dimension of 1."""
    (row,) = file_tensors("xlm-roberta")["token_types.weight"]
    flat = write_file(tmp_path / "flat.gguf", "xlm-roberta", tensors={"token_types.weight": row})
    np.testing.assert_array_equal(on_cpu(flat), on_cpu(write_file(tmp_path / "model.gguf", "xlm-roberta")))


@pytest.mark.parametrize("name", ["xlm-roberta", "mpnet"])
def test_the_context_leaves_out_the_positions_that_are_skipped(tmp_path, name):
    model = load_model(write_folder(tmp_path, name))
    assert model.context_length == model.graph.longest_input == 510
