"""--override-kv: a file with an override is the file with that value, and still the same model."""

import re

import pytest

from llmsrv.formats.overrides import Override
from llmsrv.graph import KvFormat
from llmsrv.graph.fingerprint import fingerprint
from llmsrv.models import LoadOptions, load_model
from llmsrv.system.errors import StartupError
from tests.tiny import BOS_ID, write_gguf, write_safetensors

# With rope on only some dimensions, its scale becomes a weight of the graph.
PARTIAL_ROPE = {"llama.rope.dimension_count": 16}


def overridden(path, values, **options):
    return load_model(path, LoadOptions(overrides=tuple(map(Override._make, values.items())), **options))


def identity(model):
    return fingerprint(model.graph, KvFormat(), "", model.stored_graph)


@pytest.mark.parametrize(
    "values",
    [
        {"llama.rope.freq_base": 500.0},
        {"llama.attention.layer_norm_rms_epsilon": 0.25},
        {"llama.attention.sliding_window": 8},
        {"llama.rope.scaling.attn_factor": 2.0},
    ],
    ids=str,
)
def test_an_override_changes_the_numerics_and_never_the_digest_of_the_weights(tmp_path, values):
    path = write_gguf(tmp_path / "a.gguf", metadata=PARTIAL_ROPE)
    plain, changed = identity(load_model(path)), identity(overridden(path, values))
    written = identity(load_model(write_gguf(tmp_path / "b.gguf", metadata=PARTIAL_ROPE | values)))
    assert changed.model == plain.model
    assert changed.numerics == written.numerics != plain.numerics


def test_the_tokenizer_and_the_sampling_take_overrides_and_keep_the_stored_kv(tmp_path):
    path = write_gguf(tmp_path / "a.gguf")
    model = overridden(path, {"tokenizer.ggml.add_bos_token": True, "general.sampling.temp": 1, "general.name": "b"})
    assert model.tokenizer.encode("one", add_special=True, parse_special=False)[0] == BOS_ID
    assert [(key.field, key.value) for key in model.sampling] == [("temperature", 1)]
    assert identity(model) == identity(load_model(path))
    assert len(model.warnings) == 1 and "'general.name'" in model.warnings[0]


def test_a_file_with_no_pre_tokenizer_loads_as_its_refusal_says(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", metadata={"tokenizer.ggml.pre": None})
    with pytest.raises(StartupError, match=r"--override-kv tokenizer\.ggml\.pre=str:NAME .*gpt-2"):
        load_model(path)
    tokenizer = overridden(path, {"tokenizer.ggml.pre": "gpt-2"}).tokenizer
    assert len(tokenizer.encode(" the world", add_special=False, parse_special=False)) == 2


def test_an_override_can_supply_a_setting_that_the_graph_needs(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", metadata={"llama.context_length": None})
    assert overridden(path, {"llama.context_length": 96}).context_length == 96


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"llama.context_lenght": 9}, "try llama.context_length"),
        ({"general.alignment": 64}, "does not read 'general.alignment'"),
        ({"llama.context_length": "9"}, "has the type int, not str"),
        ({"llama.block_count": 3}, "or correct --override-kv"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(tmp_path, values, said):
    with pytest.raises(StartupError, match=re.escape(said)):
        overridden(write_gguf(tmp_path / "a.gguf"), values)


def test_a_folder_takes_none_unless_it_is_a_draft_model(tmp_path):
    folder, values = write_safetensors(tmp_path / "folder"), {"tokenizer.ggml.pre": "gpt-2"}
    with pytest.raises(StartupError, match=r"edit config\.json"):
        overridden(folder, values)
    assert overridden(folder, values, is_draft=True).writes_text
