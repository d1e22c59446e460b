"""Tiny seeded llama models with random weights, and the real SmolLM2, for tests.

`write_gguf` and `write_safetensors` take the fields of `Tiny` as keywords. Given the same ones, they write the same
model. Its tokens are the three specials, then the 256 bytes (byte b is token FIRST_BYTE + b), then common words.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from llmsrv.chat.template import CHATML
from llmsrv.formats.hub import repositories
from llmsrv.formats.tokenizer.tokenizer import BYTE_ALPHABET

SMOL_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BOS_ID, EOS_ID, FIRST_BYTE = 1, 2, 3

_WORDS = "user assistant system Hello| the| and| of| to| a| in| is| it| you| that| was| for| on| world| one| two| time"


def _vocabulary():
    tokens, merges = [*SPECIALS, *BYTE_ALPHABET], []
    first, *spaced = _WORDS.split("|")
    for word in (*first.split(), *spaced):
        spelled = "".join(BYTE_ALPHABET[byte] for byte in word.encode())
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in tokens:
                tokens.append(spelled[:end])
                merges.append(f"{spelled[: end - 1]} {spelled[end - 1]}")
    return tokens, merges


TOKENS, MERGES = _vocabulary()
VOCAB_SIZE = len(TOKENS)


@dataclass(frozen=True, kw_only=True)
class Tiny:
    layers: int = 2
    width: int = 64
    heads: int = 2
    kv_heads: int = 1
    ffn: int = 128
    context: int = 512
    weight_type: str = "F32"  # of the matrices: F32, F16 or BF16, and in GGUF also Q8_0, Q4_0, Q4_1, Q5_0 or Q5_1
    seed: int = 0
    head_size: int | None = None  # None is width / heads
    window: int | None = None  # makes it a Mistral
    tied: bool = False
    biases: bool = False
    rope_base: float = 10000.0
    rope_scaling: dict | None = None  # as in config.json: rope_type "linear" or "llama3"
    padding_rows: int = 0  # logits beyond the last token
    add_bos: bool = False
    chat_template: str | None = CHATML

    @property
    def head(self):
        return self.head_size or self.width // self.heads

    def tensors(self):
        """Yields (GGUF name, Hugging Face name, values in Hugging Face's layout)."""
        # RandomState's stream is frozen, so golden outputs outlive NumPy versions.
        random = np.random.RandomState(self.seed)
        rows, q, kv = VOCAB_SIZE + self.padding_rows, self.heads * self.head, self.kv_heads * self.head

        def normal(scale, *shape):
            return (random.standard_normal(shape) * scale).astype(np.float32)

        def norm(ours, theirs):
            return f"{ours}.weight", f"{theirs}.weight", 1 + normal(0.3, self.width)

        yield "token_embd.weight", "model.embed_tokens.weight", normal(0.25, rows, self.width)
        for index in range(self.layers):
            ours, theirs = f"blk.{index}.", f"model.layers.{index}."
            yield norm(ours + "attn_norm", theirs + "input_layernorm")
            yield norm(ours + "ffn_norm", theirs + "post_attention_layernorm")
            for a, b, outputs, inputs in (
                ("attn_q", "self_attn.q_proj", q, self.width),
                ("attn_k", "self_attn.k_proj", kv, self.width),
                ("attn_v", "self_attn.v_proj", kv, self.width),
                ("attn_output", "self_attn.o_proj", self.width, q),
                ("ffn_gate", "mlp.gate_proj", self.ffn, self.width),
                ("ffn_up", "mlp.up_proj", self.ffn, self.width),
                ("ffn_down", "mlp.down_proj", self.width, self.ffn),
            ):
                yield f"{ours}{a}.weight", f"{theirs}{b}.weight", normal(inputs**-0.5, outputs, inputs)
                if self.biases:
                    yield f"{ours}{a}.bias", f"{theirs}{b}.bias", normal(0.3, outputs)
        yield norm("output_norm", "model.norm")
        if not self.tied:
            yield "output.weight", "lm_head.weight", normal(2 * self.width**-0.5, rows, self.width)

    def encode(self, values):
        if values.dtype == np.uint8:
            return gguf.GGMLQuantizationType.I8, values
        if values.dtype == np.int64:
            return gguf.GGMLQuantizationType.I64, values
        kind = gguf.GGMLQuantizationType[self.weight_type if values.ndim == 2 else "F32"]
        return kind, gguf.quantize(values, kind)


def write_gguf(path, *, metadata=None, tensors=None, alignment=None, split_max_tensors=0, **options) -> Path:
    """Returns the file, or its first shard. `metadata` and `tensors` add or replace entries; None removes one."""
    tiny = Tiny(**options)
    encoded = {
        name: tiny.encode(each) for name, each in (_gguf_tensors(tiny) | (tensors or {})).items() if each is not None
    }
    return save_gguf(path, _gguf_metadata(tiny) | (metadata or {}), encoded, alignment, split_max_tensors)


def save_gguf(path, metadata, encoded, alignment=None, split_max_tensors=0) -> Path:
    path, values = Path(path), dict(metadata)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), split_max_tensors=split_max_tensors)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in values.items():
        if value is not None:
            unsigned = type(value) is int and value >= 0
            is_wide = type(value) is list and any(type(each) is int and each >= 2**31 for each in value)
            writer.add_key_value(
                key,
                value,
                gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value),
                gguf.GGUFValueType.UINT64 if is_wide else None,
            )
    for name, (kind, data) in encoded.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def write_safetensors(folder, *, config=None, tensors=None, shards=1, **options) -> Path:
    """Returns the folder. `config` and `tensors` add or replace entries; None removes a tensor."""
    tiny, folder = Tiny(**options), Path(folder)
    named = {name: values for _, name, values in tiny.tensors()} | (tensors or {})
    named = {name: values for name, values in named.items() if values is not None}
    return save_folder(folder, _config(tiny) | (config or {}), named, tiny, shards)


def save_folder(folder, config, named, tiny, shards=1) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: files[index % shards] for index, name in enumerate(named)}
    for file in files:
        _write_tensor_file(folder / file, {name: tiny.encode(named[name]) for name in named if homes[name] == file})
    documents = {
        "config.json": config,
        "tokenizer.json": _tokenizer_json(),
        "tokenizer_config.json": {
            "bos_token": SPECIALS[BOS_ID],
            "eos_token": SPECIALS[EOS_ID],
            "add_bos_token": tiny.add_bos,
            "chat_template": tiny.chat_template,
        },
    }
    if shards > 1:
        documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": homes}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=1))
    return folder


def smol_folder() -> Path:
    """The real SmolLM2-135M-Instruct; 270 MB to download the first time."""
    return repositories.download(SMOL_REPO)


def _gguf_metadata(tiny):
    linear = tiny.rope_scaling and tiny.rope_scaling["rope_type"] == "linear"
    return {
        "general.architecture": "llama",
        "llama.block_count": tiny.layers,
        "llama.context_length": tiny.context,
        "llama.embedding_length": tiny.width,
        "llama.feed_forward_length": tiny.ffn,
        "llama.attention.head_count": tiny.heads,
        "llama.attention.head_count_kv": tiny.kv_heads,
        "llama.attention.key_length": tiny.head_size,
        "llama.attention.value_length": tiny.head_size,
        "llama.attention.sliding_window": tiny.window,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.dimension_count": tiny.head,
        "llama.rope.freq_base": float(tiny.rope_base),
        "llama.rope.scaling.type": "linear" if linear else None,
        "llama.rope.scaling.factor": float(tiny.rope_scaling["factor"]) if linear else None,
    } | tokenizer_metadata(tiny)


def tokenizer_metadata(tiny):
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [int(gguf.TokenType["CONTROL" if t in SPECIALS else "NORMAL"]) for t in TOKENS],
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": BOS_ID,
        "tokenizer.ggml.eos_token_id": EOS_ID,
        "tokenizer.ggml.add_bos_token": tiny.add_bos,
        "tokenizer.chat_template": tiny.chat_template,
    }


def paired(values, head_size):
    """GGUF's llama keeps the two dimensions that turn together side by side."""
    heads = values.reshape(-1, head_size, *values.shape[1:])
    return np.stack(np.split(heads, 2, axis=1), axis=2).reshape(values.shape)


def llama3_divisors(scaling, base, head_size):
    turns = scaling["original_max_position_embeddings"] / (2 * np.pi * base ** (np.arange(0, head_size, 2) / head_size))
    speeds = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [1 / scaling["factor"], 1])
    return (1 / speeds).astype(np.float32)


def _gguf_tensors(tiny):
    tensors = {}
    for name, _, values in tiny.tensors():
        if ".attn_q." in name or ".attn_k." in name:
            values = paired(values, tiny.head)
        tensors[name] = values
    if (scaling := tiny.rope_scaling) and scaling["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = llama3_divisors(scaling, tiny.rope_base, tiny.head)
    return tensors


def _config(tiny):
    return {
        "model_type": "mistral" if tiny.window else "llama",
        "vocab_size": VOCAB_SIZE + tiny.padding_rows,
        "num_hidden_layers": tiny.layers,
        "max_position_embeddings": tiny.context,
        "hidden_size": tiny.width,
        "intermediate_size": tiny.ffn,
        "num_attention_heads": tiny.heads,
        "num_key_value_heads": tiny.kv_heads,
        "head_dim": tiny.head_size,
        "sliding_window": tiny.window,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": tiny.rope_base,
        "rope_scaling": tiny.rope_scaling,
        "tie_word_embeddings": tiny.tied,
        "attention_bias": tiny.biases,
        "mlp_bias": tiny.biases,
        "bos_token_id": BOS_ID,
        "eos_token_id": EOS_ID,
    }


def _tokenizer_json():
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": text, **flags} for index, text in enumerate(SPECIALS)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(TOKENS)}, "merges": MERGES},
    }


def _write_tensor_file(path, encoded):
    header, position = {"__metadata__": {"format": "pt"}}, 0
    for name, (kind, data) in encoded.items():
        shape = gguf.quant_shape_from_byte_shape(data.view(np.uint8).shape, kind) if data.ndim else ()
        header[name] = {
            "dtype": kind.name.replace("I8", "U8"),
            "shape": shape,
            "data_offsets": [position, position + data.nbytes],
        }
        position += data.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(data.tobytes() for _, data in encoded.values()))
