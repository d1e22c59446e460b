"""Stored KV names its model by the digest of the weights, so that digest may never change."""

from dataclasses import fields, replace

import pytest

from llmsrv.graph import Attention, KvFormat
from llmsrv.graph.fingerprint import fingerprint
from llmsrv.models import load_model
from tests.models.family_cases import CONFIGS
from tests.models.family_gguf import write_file
from tests.models.family_tensors import write_folder
from tests.synthetic import transformer

# As earlier releases wrote them into slot files. Never change one; add new ones.
RELEASED = [
    ("qwen3", write_file, "ca056332230cea651bda4f00d24d1c8b"),
    ("qwen3moe", write_file, "fc914d38f61efc085407415732bcb28e"),
    ("qwen3moe", write_folder, "72eda693fca6f061c8a468df24a53f18"),
    ("gpt-oss", write_folder, "50405c0fbe3f72a03ccd5feae849af9f"),
    ("qwen35", write_folder, "4c2a1ec6f64ea1ae357e425c80eaffab"),
    ("gemma4-small", write_file, "df0e3fbf3ea95b78fd117fe58674d785"),
    ("gemma4-moe", write_file, "a4f7408facbb55e7524b1facf9e14b7c"),
]


@pytest.mark.parametrize(("name", "write", "digest"), RELEASED)
def test_the_digest_of_the_weights_is_the_released_one(tmp_path, name, write, digest):
    graph = load_model(write(tmp_path / "model", CONFIGS[name])).graph
    assert fingerprint(graph, KvFormat(), "").model.hex() == digest


def test_every_field_of_an_op_counts_in_the_numerics():
    graph = transformer(layers=1)
    op = next(op for op in graph.ops() if isinstance(op, Attention))

    def numerics(**change):
        return fingerprint(replace(graph, head=(replace(op, **change),)), KvFormat(), "").numerics

    changes = [{field.name: "changed"} for field in fields(op) if field.name != "cache"]
    assert len({numerics(), *(numerics(**change) for change in changes)}) == len(changes) + 1
