"""Stored KV names its model by the digest of the weights, so that digest may never change."""

from dataclasses import dataclass, field, fields, make_dataclass, replace

import pytest

from llmsrv.graph import Attention, Graph, KvFormat
from llmsrv.graph.caches import OPTIONAL
from llmsrv.graph.fingerprint import fingerprint
from llmsrv.models import load_model
from tests.models.family_files import write_file, write_folder
from tests.synthetic import transformer

# As earlier releases wrote them into slot files. Never change one; add new ones.
RELEASED = [
    ("llama3", write_file, "41b1f47dc8788f923c7d5bd9d708adb1"),
    ("llama3", write_folder, "5935ce08dce792505d8c81abedaf6aa7"),
    ("mixtral", write_file, "64f0aa095cacbf72affaefceef4a7785"),
    ("mixtral", write_folder, "39eb150232de71de96e9101a1346e226"),
    ("qwen3", write_file, "6171c568bd1ed65d084bc377acca3dd2"),
    ("qwen3", write_folder, "6171c568bd1ed65d084bc377acca3dd2"),
    ("qwen3moe", write_file, "064ed8dce732955667cc9c695d0728df"),
    ("qwen3moe", write_folder, "e5ae90ee6a3c914ab3239940ea3cbd46"),
    ("qwen35", write_file, "2ddf55915b0d4b4f9dd6f14339568974"),
    ("qwen35", write_folder, "3c6bfc41335eee3126a4d71e56ae7fb1"),
    ("qwen35moe", write_file, "dd5995aec7dd37a49870db08a6968790"),
    ("qwen35moe", write_folder, "6a36aa09406a19181c4a4eb759c41505"),
    ("gemma3", write_file, "f84247988ec6b00decf287358377ba36"),
    ("gemma3", write_folder, "f193411286d9253b339bd75be5e73da8"),
    ("gemma4-small", write_file, "b69abcdea1d64f4d4d3b55038113c489"),
    ("gemma4-small", write_folder, "b69abcdea1d64f4d4d3b55038113c489"),
    ("gemma4-moe", write_file, "85864ec603e7285e6e2946a7231b6294"),
    ("gemma4-moe", write_folder, "85864ec603e7285e6e2946a7231b6294"),
    ("phi3", write_file, "5da150c1690bfcfdea62185f3dbbbb6e"),
    ("phi3", write_folder, "be38c30b3965da436ac9dfbea08dfe16"),
    ("gpt-oss", write_file, "f67434833c820e1fa82583b0ef7288fe"),
    ("gpt-oss", write_folder, "f7b1cb86659144628f4edef9deb9080d"),
    ("qwen3next", write_file, "e2e87e795d53f9a17985370cb0a42b38"),
    ("qwen3next", write_folder, "0f1f13acbba15c0132999638c67aebc0"),
    ("qwen4exp", write_file, "5c741bad5d3e02af421ad954083fdabd"),
    ("qwen4exp", write_folder, "60e56cad99285fbfd21736f1f0db134d"),
    ("qwen2vl", write_file, "b47896847a9785c4d32e189479ab6a33"),
    ("qwen2vl", write_folder, "b47896847a9785c4d32e189479ab6a33"),
    ("qwen3vlmoe", write_file, "865d7f4d6f71cfbb5c8e0ee1cbf90d52"),
    ("qwen3vlmoe", write_folder, "8a3fc2d439b313dc449b352fcd942185"),
    ("ministral3", write_file, "3b4d79585ff7cceab99d5e90e0119073"),
    ("ministral3", write_folder, "3c74424fd2fb93ed89df53feeeceac23"),
    ("smollm3", write_file, "6dc280ac34593d38e4e5c6bdd36cd9e7"),
    ("smollm3", write_folder, "30007fac424edd24545b683902fde6fb"),
    ("granite", write_file, "fce6627efe2d7f0f1e1634d071d8dc73"),
    ("granite", write_folder, "642cd956395aa28bd6dbb85037408ba6"),
    ("granitehybrid", write_file, "5042ae25ebb699100b4491d518339f0b"),
    ("granitehybrid", write_folder, "3e47cb0227569bf2016eb12545d9bc9d"),
    ("granitehybrid-moe", write_file, "70563158503d38a87c564ca049976f47"),
    ("granitehybrid-moe", write_folder, "4c1684c37b48ce550359578609e1326b"),
    ("nemotron-h", write_file, "5f878a2f5c89cc06430910b1d6c31df4"),
    ("nemotron-h", write_folder, "9576b7447a7bda2d96cfddcc14df45a5"),
    ("nemotron-h-latent", write_file, "f3f0e41af138cf5595bb1949f54483be"),
    ("nemotron-h-latent", write_folder, "f3111e4c402e928e34c72ba69f3111fd"),
    ("lfm2", write_file, "e7b367816380a38de617f048e2a041eb"),
    ("lfm2", write_folder, "e7b367816380a38de617f048e2a041eb"),
    ("lfm2moe", write_file, "c7a887291ac1d25215286c2ad99119de"),
    ("lfm2moe", write_folder, "4c5a21bd991c5643775e6d62641e3646"),
    ("muse-glimmer", write_file, "0284fd10a095cea5b049e02b11a81f9e"),
    ("muse-glimmer", write_folder, "527cd2391abb9beac5410a1a1eaed943"),
    ("glm4moe", write_file, "7272be4856ad0b59da70a68266696f7a"),
    ("glm4moe", write_folder, "8c04b4d16ae8e710a8772f2036dbb666"),
    ("deepseek2-lite", write_file, "71162cd81082a07ae4aaf990825ddadc"),
    ("deepseek2-lite", write_folder, "41c35307c04696efdbf55d985cd67d8d"),
    ("deepseek3", write_file, "c2e5b5f7283ad3fb0d1b624b0acc2bee"),
    ("deepseek3", write_folder, "b44c7fb8576d029f587edbeb789b3a2e"),
    ("mistral4", write_file, "f7abdea49ea888e52047c18f06f47627"),
    ("mistral4", write_folder, "45a4651de41da92440452f81d0bb917a"),
    ("minimax-m2", write_file, "4c467b0de62236b9b0abe7ca83c5dd64"),
    ("minimax-m2", write_folder, "e74210ad37e2827a4ecd391be1b4e62a"),
    ("laguna", write_file, "7146f8c9b9d09515104d04465040e4f2"),
    ("laguna", write_folder, "4627a440f52b7e78338e63f30614e806"),
]


@pytest.mark.parametrize(("name", "write", "digest"), RELEASED)
def test_the_digest_of_the_weights_is_the_released_one(tmp_path, name, write, digest):
    graph = load_model(write(tmp_path / "model", name)).graph
    assert fingerprint(graph, KvFormat(), "").model.hex() == digest


def test_an_optional_field_counts_only_away_from_its_default():
    @dataclass(frozen=True)
    class Before:
        size: int

    after = make_dataclass("Before", ["size", ("limit", int, field(default=0, metadata=OPTIONAL))], frozen=True)
    marks = [fingerprint(Graph(1, (), (), (), part), KvFormat(), "") for part in (Before(1), after(1), after(1, 7))]
    assert marks[0] == marks[1] != marks[2]


def test_every_field_of_an_op_counts_in_the_numerics():
    graph = transformer(layers=1)
    op = replace(next(op for op in graph.ops() if isinstance(op, Attention)), causal=False)

    def numerics(**change):
        return fingerprint(replace(graph, head=(replace(op, **change),)), KvFormat(), "").numerics

    changes = [{field.name: "changed"} for field in fields(op) if field.name not in ("cache", "images_both_ways")]
    assert len({numerics(), *(numerics(**change) for change in changes)}) == len(changes) + 1
