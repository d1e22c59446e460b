"""A model's own sampling settings lie between the flags and the built-in defaults."""

import json
import logging

import gguf
import pytest

from llmsrv.cli.parse import parse_settings
from llmsrv.models import load_model
from llmsrv.runtime.defaults import read_defaults
from llmsrv.sampling.settings import Sampling
from tests.server.running import CHAT, serve, user
from tests.tiny import BOS_ID, EOS_ID, FIRST_BYTE, VOCAB_SIZE, write_gguf, write_safetensors

CONFIG = {
    "sequence": "top_k;min-p;temperature",
    "temperature": 0.6,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0,
    "xtc_probability": 0.3,
    "xtc_threshold": 0.2,
    "penalty_last_n": 32,
    "penalty_repeat": 1.05,
    "mirostat": 2,
    "mirostat_tau": 4.1,
    "mirostat_eta": 0.15,
}


def defaults(path, line="", **environment):
    return read_defaults(parse_settings(line.split(), environment).model, load_model(path)).request


def folder_with(tmp_path, config):
    folder = write_safetensors(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


def converted(folder):
    """Gives the sampling keys that the gguf package writes for this folder."""
    writer = gguf.GGUFWriter(None, "llama")
    gguf.Metadata.load(model_path=folder).set_gguf_meta_model(writer)
    return {key: entry.value for key, entry in writer.kv_data[0].items() if key.startswith("general.sampling.")}


def test_a_folder_and_its_gguf_give_every_value_as_it_was_written(tmp_path):
    folder = folder_with(tmp_path, CONFIG | {"do_sample": True, "suppress_tokens": [7, 9]})
    metadata = converted(folder) | {"tokenizer.ggml.suppress_tokens": [7, 9]}
    expected = Sampling(
        samplers=("top_k", "min_p", "temperature"),
        repeat_last_n=32,
        repeat_penalty=1.05,
        **{key: value for key, value in CONFIG.items() if not key.startswith(("sequence", "penalty"))},
    )
    for path in (folder, write_gguf(tmp_path / "model.gguf", metadata=metadata)):
        request = defaults(path)
        assert (request.sampling, request.suppressed_ids) == (expected, {7, 9})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"repetition_penalty": 1.1}, Sampling(repeat_penalty=1.1)),
        ({"repetition_penalty": 1.1, "penalty_repeat": 1.2}, Sampling(repeat_penalty=1.2)),
        ({"top_k": 20.0, "top_p": "0.5", "temperature": None}, Sampling(top_k=20, top_p=0.5)),
        ({"sequence": "TopK;temp"}, Sampling(samplers=("top_k", "temperature"))),
        ({"do_sample": False, "max_new_tokens": 5}, Sampling()),
    ],
)
def test_other_spellings(tmp_path, config, expected):
    assert defaults(folder_with(tmp_path, config)).sampling == expected


def test_a_flag_or_a_variable_beats_the_file_even_with_the_usual_value(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder = folder_with(tmp_path, {"temperature": 0.6, "top_k": 20, "top_p": 0.9})
    assert defaults(folder, "--temp 0.8", LLAMA_ARG_TOP_K="40").sampling == Sampling(top_p=0.9)
    assert caplog.messages == ["sampling top_p 0.9, from generation_config.json"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("top_p", 95),
        ("top_p", "0,9"),
        ("top_p", True),
        ("temperature", float("nan")),
        ("temperature", 1e300),
        ("temperature", 10**400),
        ("top_k", 0.5),
        ("top_k", 2**64),
        ("top_k", [20]),
        ("repetition_penalty", 0),
        ("mirostat", 3),
        ("sequence", "top_k;abacus"),
        ("sequence", ";"),
        ("sequence", 5),
        ("suppress_tokens", "7"),
        ("suppress_tokens", [[7]]),
        ("suppress_tokens", [-1, VOCAB_SIZE]),
        ("suppress_tokens", list(range(VOCAB_SIZE))),
    ],
)
def test_nonsense_is_left_out_with_a_warning(tmp_path, caplog, key, value):
    request = defaults(folder_with(tmp_path, {key: value, "min_p": 0.2}))
    assert (request.sampling, request.suppressed_ids) == (Sampling(min_p=0.2), frozenset())
    (warning,) = (record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    assert f"generation_config.json: {key} " in warning and "left out" in warning


A, B = FIRST_BYTE + ord("a"), FIRST_BYTE + ord("b")
SUPPRESSED = [0, BOS_ID, A, *range(FIRST_BYTE + 128, VOCAB_SIZE)]  # the first is also an end token


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its draft model is the same one without the suppressed tokens, and so drafts them."""
    folder = tmp_path_factory.mktemp("models")
    metadata = {"general.sampling.top_k": 20, "general.sampling.top_p": 0.9, "general.sampling.temp": 0.6}
    model = write_gguf(folder / "own.gguf", metadata=metadata | {"tokenizer.ggml.suppress_tokens": SUPPRESSED})
    with serve(model, "--temp", 0.8, "-md", write_gguf(folder / "draft.gguf")) as running:
        yield running


def test_the_values_in_force_are_shown(server):
    def values(settings):
        return [settings[name] for name in ("temperature", "top_k", "top_p", "min_p")]

    assert values(server.get("/props").json()["default_generation_settings"]["params"]) == [0.8, 20, 0.9, 0.05]
    reply = server.call("/completion", prompt="one", n_predict=1, top_k=40, temperature=0.1)
    assert values(reply["generation_settings"]) == [0.1, 40, 0.9, 0.05]
    assert "top_k 20, top_p 0.9, from own.gguf" in server.log


@pytest.mark.parametrize(
    "fields", [{}, {"mirostat": 2, "temperature": 1}, {"grammar": "root ::= [ab]+"}], ids=["plain", "hot", "grammar"]
)
def test_no_bias_brings_a_suppressed_token_back(server, fields):
    reply = server.complete("a" * 20, 12, logit_bias=[[A, 200], [B, 100]], **fields)
    assert reply["tokens"] == [B] * 12
    chat = server.call(CHAT, messages=user("a"), max_tokens=3, logit_bias={A: 200, B: 100}, **fields)
    assert chat["choices"][0]["message"]["content"] == "bbb"


def test_a_suppressed_token_is_not_taken_from_a_draft(server):
    reply = server.complete("one two", 100)
    likeliest = {step["top_logprobs"][0]["id"] for step in reply["completion_probabilities"]}
    assert likeliest & set(SUPPRESSED) and not set(reply["tokens"]) & set(SUPPRESSED)


def test_a_complete_grammar_does_not_end_with_a_suppressed_end_token(server):
    assert server.complete("one", 5, grammar='root ::= "b"', logit_bias=[[0, 100]])["tokens"] == [B, EOS_ID]
