"""Encoders with what follows their pooling: a reranker's classifier, or EmbeddingGemma's dense layers."""

import json

from tests import tiny
from tests.models.cases import logits_of
from tests.models.family_cases import CONFIGS
from tests.models.family_files import folder_tensors, write_folder

_ONE_SCORE = {"id2label": {"0": "LABEL_0"}}
RERANKERS = {
    "xlm-roberta-reranker": CONFIGS["xlm-roberta"] | _ONE_SCORE,
    "modern-bert-reranker": CONFIGS["modern-bert"] | _ONE_SCORE,
    "modern-bert-mean-reranker": CONFIGS["modern-bert"] | _ONE_SCORE | {"classifier_pooling": "mean"},
}
DENSE = "gemma-embedding-dense"
DENSE_LAYOUT = {"dense_2.weight": {"shape": [160, 64]}, "dense_3.weight": {"shape": [64, 160]}}
HEAD_CONFIGS = RERANKERS | {DENSE: CONFIGS["gemma-embedding"]}


def write_modules(folder, dense, function="torch.nn.modules.linear.Identity"):
    """Adds the files of sentence-transformers, for mean pooling and then these dense layers."""
    paths = {"": "Transformer", "1_Pooling": "Pooling"}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    for number, values in enumerate(dense, 2):
        config = {"in_features": values.shape[1], "out_features": len(values), "activation_function": function}
        tiny.save_folder(folder / f"{number}_Dense", config, {"linear.weight": values}, tiny.Tiny())
        paths[f"{number}_Dense"] = "Dense"
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


def write_whole_folder(folder, name):
    tensors = folder_tensors(name)
    dense = [tensors.pop(key) for key in DENSE_LAYOUT if key in tensors]
    write_folder(folder, name, tensors=tensors)
    return write_modules(folder, dense) if dense else folder


def answer(model, backend=None):
    """Gives a reranker's score, in a list, or else the embedding."""
    states = logits_of(model, backend=backend)
    pooling = model.ranker.pooling if model.ranker else model.pooling
    pooled = {"cls": states[0], "mean": states.mean(axis=0)}[pooling]
    return [model.ranker.score(pooled)] if model.ranker else pooled
