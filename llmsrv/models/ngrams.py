"""Qwen4's n-gram embeddings, which some layers add to their residual streams. Its files call them PLE."""

from functools import partial
from itertools import count, takewhile

import numpy as np

from llmsrv.formats.files import BadFileError
from llmsrv.graph import INPUT, Act, Add, CausalConv, Floats, NgramRows, Ops, RootedDots, StateCache, Weight
from llmsrv.models.checkpoint import NOT_THIS_FAMILY, Names, reworked
from llmsrv.models.decoder import Decoder
from llmsrv.models.streams import Streams

_LONGEST_NGRAM = 16


def ngram_layers(model: Decoder) -> set[int]:
    """Gives the numbers of the layers that have n-gram embeddings. config.json counts them from 1."""
    file = model.file
    key = file.key("ple.layers", "ple_layer_ids")
    layers = {number - file.pick(0, 1) for number in file.settings.get(key, list[int], [])}
    if not all(0 <= number < model.layer_count for number in layers):
        raise file.settings.wrong(key, f"among the {model.layer_count} layers")
    if file.is_gguf and len(layers) > 1:  # it has names for one table and one hash only
        raise file.unsupported("a GGUF file with n-gram embeddings in several layers")
    return layers


def image_token(model: Decoder, vocabulary: int) -> int:
    """Reads the token that n-grams have for each row of an image. Without one it is the boundary, as in llama.cpp."""
    token = model.file.count_or_zero("ple.image_token_id", "image_token_id")
    return token if 0 < token < vocabulary else min(_read_boundary(model), vocabulary - 1)


def add_ngrams(out: str, streams: Streams, layer: int) -> Ops:
    """Adds the embeddings to each stream of the layer's input, gated by how well they match that stream."""
    model, file = streams.model, streams.model.file

    def names(gguf: str, hugging_face: str) -> Names:
        return model.names(layer, f"ple_{gguf}", f"ple.{hugging_face}")

    rows = _read_rows(model, layer)
    return (
        rows,
        file.linear("ngram.key", rows.out, names("key", "key_proj"), streams.width, rows.width({})),
        file.linear("ngram.value", rows.out, names("value", "value_proj"), model.width, rows.width({})),
        *streams.norm("ngram.keys", "ngram.key", names("norm_key", "norm_key")),
        *streams.norm("ngram.queries", INPUT, names("norm_query", "norm_query")),
        RootedDots("ngram.gates", "ngram.keys", "ngram.queries", streams.count),
        *streams.repeat("ngram.values", "ngram.value"),
        Act("ngram.gated", "ngram.gates", "ngram.values", "sigmoid"),
        *streams.norm("ngram.normed", "ngram.gated", names("norm_conv", "norm_conv")),
        _read_convolution(streams, layer, names("conv1d", "conv1d"), len(rows.multipliers)),
        Act("ngram.active", "ngram.convolved", None, "silu"),
        Add("ngram.sum", "ngram.gated", "ngram.active"),
        Add(out, INPUT, "ngram.sum"),
    )


def _read_convolution(streams: Streams, layer: int, names: Names, dilation: int) -> CausalConv:
    """Reads a dilated convolution as a longer one, with zeros between its taps."""
    file, channels = streams.model.file, streams.width
    size = file.count("ple.conv_kernel", "ple_conv_kernel_size")
    kernel = file.floats(names, channels, *file.pick((), (1,)), size)
    taps = (size - 1) * dilation + 1

    def spread(values: Floats) -> Floats:
        factors = np.zeros((taps, channels), np.float32)
        factors[::dilation] = values.reshape(channels, size).T
        return factors

    cache = StateCache(f"ngram_conv.{layer}", (taps - 1) * channels)
    return CausalConv("ngram.convolved", "ngram.normed", cache, reworked(kernel, taps * channels, spread), taps)


def _read_rows(model: Decoder, layer: int) -> NgramRows:
    file = model.file
    length = file.count("ple.ngram_size", "ngram_size")
    if not 2 <= length <= _LONGEST_NGRAM:
        raise file.settings.wrong(file.key("ple.ngram_size", "ngram_size"), f"between 2 and {_LONGEST_NGRAM}")
    heads = (length - 1) * file.count("ple.heads_per_ngram", "heads_per_ngram")
    integers = partial(_read_integers, model, layer)
    sizes = integers("head_vocab_sizes", "ngram_heads_vocab_sizes", heads)
    offsets = integers("head_offsets", "ngram_heads_offsets", heads)
    table = _read_table(model, layer)
    rows = sum(part.rows for part in table)
    if not all(0 < size <= rows - offset for size, offset in zip(sizes, offsets, strict=True)):
        raise BadFileError(file.path, f"the n-gram heads do not fit the {rows:,} rows of their table", NOT_THIS_FAMILY)
    multipliers = integers("layer_multipliers", "layer_multipliers", length)
    cache = StateCache(f"ngram.{layer}", length - 1)
    return NgramRows("ngram.rows", cache, table, multipliers, sizes, offsets, _read_boundary(model))


def _read_integers(model: Decoder, layer: int, key: str, tensor: str, size: int) -> tuple[int, ...]:
    """Reads constants of the hash, which are metadata in GGUF and a tensor in safetensors."""
    file = model.file
    if file.is_gguf:
        name = file.key(f"ple.{key}", "")
        values = file.settings.get(name, list[int])
    else:
        weight = file.stored(model.names(layer, "", f"ple.ple_embedding.{tensor}"), size, part="")
        name, values = weight.name, weight.data.view("<i8").ravel().tolist() if weight.type == "I64" else []
    if len(values) < size or min(values) < 0:
        raise BadFileError(file.path, f"{name} must be {size} whole numbers, none below 0", NOT_THIS_FAMILY)
    return tuple(values[:size])


def _read_table(model: Decoder, layer: int) -> tuple[Weight, ...]:
    """Reads the table, which --quantize leaves alone because it stays in its file."""
    file = model.file
    whole = "per_layer_token_embd", model.names(layer, "", "ple.ple_embedding.ngram_embedding")[1]
    shards = list(takewhile(file.has, (("", f"{whole[1]}.shard_{number}") for number in count())))
    first = file.unpacked(shards[0] if shards else whole, None, None)
    table = first, *(file.unpacked(names, None, first.columns) for names in shards[1:])
    if any(part.type != first.type for part in table):
        raise BadFileError(file.path, "the shards of the n-gram table differ in type", NOT_THIS_FAMILY)
    return table


def _read_boundary(model: Decoder) -> int:
    """Reads the token that no n-gram reaches across. Of a list, transformers takes the first."""
    settings, key = model.file.settings, model.file.key("ple.eos_token_id", "eos_token_id")
    tokens = settings.get(key, list[int]) if isinstance(settings.values.get(key), list) else [settings.get(key, int)]
    if not tokens or not 0 <= tokens[0] < 2**31:
        raise settings.wrong(key, "a token")
    return tokens[0]
