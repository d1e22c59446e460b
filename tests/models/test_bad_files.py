"""Every bad model is one line that names the file, the cause and the fix."""

import copy
import json
import os
import random
import struct

import numpy as np
import pytest

from llmsrv.models import load_model
from llmsrv.system.errors import StartupError
from tests import tiny

SMALL = {"layers": 1, "width": 32, "ffn": 32}


def refusal(path):
    with pytest.raises(StartupError) as caught:
        load_model(path)
    message = str(caught.value)
    assert message.isprintable() and len(message) < 700 and "; " in message
    assert str(path.parent) in message
    return message


def ones(*shape):
    return np.ones(shape, np.float32)


def patched(data, offset, layout, value):
    data = bytearray(data)
    struct.pack_into(layout, data, offset, value)
    return bytes(data)


def after(data, text):
    return data.index(text) + len(text)


@pytest.fixture
def sound(tmp_path):
    return tiny.write_gguf(tmp_path / "sound.gguf", **SMALL).read_bytes()


DAMAGE = {
    "the file is empty": lambda data: b"",
    "cut short: its 2 bytes end within the metadata": lambda data: data[:2],
    "cut short: its 3,000 bytes end within the metadata": lambda data: data[:3000],
    "end before tensor 'token_embd.weight'": lambda data: data[:20000],
    "end before tensor 'output.weight'": lambda data: data[:-100],
    "not a GGUF file": lambda data: b"<!DOCTYPE html>\n<html>",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "big-endian": lambda data: patched(data, 4, ">I", 3),
    "version 1 is not supported": lambda data: patched(data, 4, "<I", 1),
    "claims 1,099,511,627,776 tensors": lambda data: patched(data, 8, "<Q", 2**40),
    "metadata keys": lambda data: patched(data, 16, "<Q", 2**64 - 1),
    "bytes of metadata": lambda data: patched(data, 24, "<Q", 2**63),
    "items in an array": lambda data: patched(data, after(data, b"ggml.tokens") + 8, "<Q", 2**31),
    "nested arrays": lambda data: patched(data, after(data, b"ggml.tokens") + 4, "<I", 9),
    "value of the unknown type 77": lambda data: patched(data, after(data, b"ggml.tokens"), "<I", 77),
    "claims 9 dimensions": lambda data: patched(data, after(data, b"token_embd.weight"), "<I", 9),
    "has the unknown type 999": lambda data: patched(data, after(data, b"token_embd.weight") + 20, "<I", 999),
    "which Q4_K cannot hold": lambda data: patched(data, after(data, b"token_embd.weight") + 20, "<I", 12),
    "out of place": lambda data: patched(data, after(data, b"token_embd.weight") + 20, "<I", 1),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_gguf(tmp_path, sound, cause):
    (path := tmp_path / "bad.gguf").write_bytes(DAMAGE[cause](sound))
    message = refusal(path)
    assert message.startswith(f"{path}: ") and cause in message


@pytest.mark.parametrize(
    "cause, metadata",
    [
        (
            "family 'mam\\nba' is not supported; use one that docs/models.md lists",
            {"general.architecture": "mam\nba"},
        ),
        ("llama.block_count is missing", {"llama.block_count": None}),
        ("llama.block_count has the wrong type", {"llama.block_count": "two"}),
        ("tensor blk.1.attn_q.weight is missing", {"llama.block_count": 2**31 - 1}),
        ("head_count is 0", {"llama.attention.head_count": 0}),
        ("sharing 3 KV heads among 2", {"llama.attention.head_count_kv": 3}),
        ("a head of 1073741824 dimensions", {"llama.attention.key_length": 2**30}),
        ("must be a positive number", {"llama.attention.layer_norm_rms_epsilon": float("nan")}),
        ("tensor blk.0.ffn_gate_inp.weight is missing", {"llama.expert_count": 8}),
        ("an adapter", {"general.type": "adapter"}),
        ("rope scaling of type 'wavy'", {"llama.rope.scaling.type": "wavy"}),
        ("rope over 64 dimensions", {"llama.rope.dimension_count": 64}),
        ("not positive numbers", {"llama.rope.scaling.factor": -1.0}),
        ("tokenizer model 'rwkv'", {"tokenizer.ggml.model": "rwkv"}),
        ("pre-tokenizer 'novel'", {"tokenizer.ggml.pre": "novel"}),
        ("names no pre-tokenizer", {"tokenizer.ggml.pre": None}),
        ("its tokenizer is not valid", {"tokenizer.ggml.merges": ["no such"]}),
        ("eos_token_id is 9999", {"tokenizer.ggml.eos_token_id": 9999}),
        ("token_type has 1 entries", {"tokenizer.ggml.token_type": [1]}),
        ("but its weights have", {"tokenizer.ggml.tokens": [*tiny.TOKENS, "extra"]}),
    ],
)
def test_bad_gguf_metadata(tmp_path, cause, metadata):
    assert cause in refusal(tiny.write_gguf(tmp_path / "bad.gguf", metadata=metadata, **SMALL))


@pytest.mark.parametrize(
    "cause, tensors",
    [
        ("tensor blk.0.ffn_up.weight is missing", {"blk.0.ffn_up.weight": None}),
        ("blk.0.ffn_up.weight is 16 x 32, but the settings make it 32 x 32", {"blk.0.ffn_up.weight": ones(16, 32)}),
        ("no use for tensor 'blk.0.attn_q_norm.weight'", {"blk.0.attn_q_norm.weight": ones(16)}),
        ("not positive numbers", {"rope_freqs.weight": 0 * ones(8)}),
    ],
)
def test_bad_gguf_tensors(tmp_path, cause, tensors):
    assert cause in refusal(tiny.write_gguf(tmp_path / "bad.gguf", tensors=tensors, **SMALL))


def test_paths_that_hold_no_model(tmp_path):
    assert "no such file" in refusal(tmp_path / "absent.gguf")
    assert "no such file" in refusal(tmp_path / "absent.safetensors")
    assert "cannot be read" in refusal(tmp_path / ("n" * 300))
    assert "has no config.json" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert f"such as {tiny.write_gguf(tmp_path / 'model.gguf', **SMALL)}" in refusal(tmp_path)


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads every file")
def test_unreadable_file(tmp_path):
    (path := tiny.write_gguf(tmp_path / "model.gguf", **SMALL)).chmod(0)
    assert "Permission denied" in refusal(path)


def test_bad_gguf_shards(tmp_path):
    first = tiny.write_gguf(tmp_path / "m.gguf", split_max_tensors=4, **SMALL)
    second, third = (tmp_path / f"m-0000{number}-of-00003.gguf" for number in (2, 3))
    second.write_bytes(third.read_bytes())
    assert f"{second}: this is not shard 2" in refusal(first)
    second.unlink()
    assert f"{second}: shard 2 of 3 is missing" in refusal(third)
    assert "one of 3 shards" in refusal(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    "cause, config",
    [
        ("family 'mamba' is not supported; use one that docs/models.md lists", {"model_type": "mamba"}),
        ("hidden_size is missing", {"hidden_size": None}),
        ("hidden_size has the wrong type", {"hidden_size": "32"}),
        ("quantized by 'gptq'", {"quantization_config": {"quant_method": "gptq"}}),
        ("activation 'relu2'", {"hidden_act": "relu2"}),
        ("rope scaling of type 'dynamic'", {"rope_scaling": {"type": "dynamic", "factor": 2}}),
        ("low_freq_factor is missing", {"rope_scaling": {"rope_type": "llama3"}}),
        ("differs between layers", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}),
        ("rope over 48 dimensions", {"partial_rotary_factor": 1.5, "head_dim": 32}),
        ("layer_types", {"layer_types": ["full_attention", "chunked_attention"]}),
    ],
)
def test_bad_config(tmp_path, cause, config):
    message = refusal(tiny.write_safetensors(tmp_path, config=config, **SMALL))
    assert "config.json: " in message and cause in message


@pytest.mark.parametrize(
    "name, cause, damage",
    [
        ("config.json", "not valid JSON", lambda data: data[:-9]),
        ("config.json", "not valid JSON", lambda data: b"[" * 100_000),
        ("config.json", "not hold a JSON object", lambda data: b"[]"),
        ("config.json", "not UTF-8", lambda data: data.replace(b"{", b'{"caf\xe9": 1,', 1)),
        ("tokenizer.json", "not a valid tokenizer", lambda data: data[:-9]),
        ("tokenizer.json", "'WordLevel' tokenizer", lambda data: data.replace(b'"BPE"', b'"WordLevel"')),
        ("tokenizer.json", "has id 4000000000", lambda data: data.replace(b'"~": 129', b'"~": 4000000000')),
        ("tokenizer_config.json", "the file is empty", lambda data: b""),
        ("model.safetensors", "Git LFS pointer", lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
        ("model.safetensors", "not a safetensors file", lambda data: b"<!DOCTYPE html>"),
        ("model.safetensors", "end within the header", lambda data: data[:100]),
        ("model.safetensors", "end before tensor 'lm_head.weight'", lambda data: data[:-1]),
        ("model.safetensors", "has type 'I32'", lambda data: data.replace(b'"F32"', b'"I32"', 1)),
        ("model.safetensors", "out of place", lambda data: data.replace(b'"F32"', b'"F16"', 1)),
    ],
)
def test_damaged_file_in_a_folder(tmp_path, name, cause, damage):
    path = tiny.write_safetensors(tmp_path, **SMALL) / name
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(tmp_path)
    assert message.startswith(f"{path}: ") and cause in message


@pytest.mark.parametrize("name", ["tokenizer.json", "model-00002-of-00002.safetensors"])
def test_file_missing_from_a_folder(tmp_path, name):
    (tiny.write_safetensors(tmp_path, shards=2, **SMALL) / name).unlink()
    assert refusal(tmp_path).startswith(f"{tmp_path / name}: ")


def test_untied_model_needs_its_output(tmp_path):
    folder = tiny.write_safetensors(tmp_path, tensors={"lm_head.weight": None}, **SMALL)
    assert "tensor lm_head.weight is missing" in refusal(folder)


def test_index_cannot_point_outside_its_folder(tmp_path):
    tiny.write_safetensors(tmp_path, **SMALL)
    folder = tiny.write_safetensors(tmp_path / "inner", **SMALL)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    assert "files in this folder" in refusal(folder)


ROUNDS = int(os.environ.get("LLMSRV_FUZZ_ROUNDS", 300))
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**64, 10**400, 0.5, 1e308, float("nan"), "", "x", "\ud800", [], [[]], {}]


def works_or_is_refused(path):
    """True if it loads. Any error but a one-line StartupError fails the test."""
    try:
        tokenizer = load_model(path).tokenizer
    except StartupError as error:
        assert str(error).isprintable()
        return False
    ids = tokenizer.encode("Hello <|im_end|> wörld\0", add_special=True, parse_special=True)
    assert all(0 <= index < len(tokenizer.pieces) for index in (*ids, *tokenizer.end_ids, *tokenizer.control_ids))
    return True


def scrambled(data, span, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        start = rng.randrange(*span)
        change = rng.choice([bytes([data[start] ^ 1 << rng.randrange(8)]), b"\0", b"\xff" * 8, rng.randbytes(4)])
        data[start : start + len(change)] = change
    return bytes(data)


def with_an_odd_value(document, rng):
    parent = document = copy.deepcopy(document)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.8):
            parent[key] = rng.choice(ODD_VALUES)
            return document
        parent = parent[key]


@pytest.mark.parametrize("tokenizer_model", ["gpt2", "llama"])
@pytest.mark.slow
def test_fuzzed_gguf(tmp_path, tokenizer_model):
    path = tiny.write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.ggml.model": tokenizer_model}, **SMALL)
    data, rng, outcomes = path.read_bytes(), random.Random(0), set()
    tail = (data.index(b"bos_token_id"), after(data, b"output_norm.weight") + 80)
    for _ in range(ROUNDS):
        path.unlink()  # an earlier model may still map it
        path.write_bytes(scrambled(data, rng.choice([(0, data.index(b"ggml.tokens")), tail, (0, tail[1])]), rng))
        outcomes.add(works_or_is_refused(path))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
@pytest.mark.slow
def test_fuzzed_folder(tmp_path, name):
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    rope["original_max_position_embeddings"] = 64
    path = tiny.write_safetensors(tmp_path, window=8, rope_scaling=rope, add_bos=True, **SMALL) / name
    data, rng, outcomes = path.read_bytes(), random.Random(0), set()
    start, end = (0, len(data)) if name.endswith(".json") else (8, 8 + int.from_bytes(data[:8], "little"))
    document = json.loads(data[start:end])
    for _ in range(ROUNDS):
        text = json.dumps(with_an_odd_value(document, rng)).encode()
        odd = len(text).to_bytes(8, "little")[:start] + text + data[end:]
        path.unlink()
        path.write_bytes(odd if rng.random() < 0.7 else scrambled(data, (0, end), rng))
        outcomes.add(works_or_is_refused(tmp_path))
    assert outcomes == {True, False}
