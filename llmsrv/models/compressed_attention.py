"""Reads DeepSeek V4's attention: a sliding window in each layer, and in most of them compressed entries too."""

from collections import ChainMap
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from llmsrv.formats.fields import Fields
from llmsrv.graph import (
    Compress,
    CompressedAttention,
    EntryCache,
    HeadLinear,
    Norm,
    Ops,
    PairRope,
    Rotation,
    StateCache,
    TopEntries,
    Weight,
)
from llmsrv.models.checkpoint import Checkpoint, Names, reworked
from llmsrv.models.decoder import Decoder
from llmsrv.models.rope import read_rope
from llmsrv.system.errors import StartupError

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: "sliding_attention", 4: _SPARSE, 128: _HEAVY}  # by their usual ratios
_MOST_CHOSEN = 1 << 16


class _Compression(NamedTuple):
    ratio: int  # 0 in a layer that has only its window
    is_sparse: bool  # blocks overlap, and an indexer chooses among the entries


class CompressedAttentionReader:
    def __init__(self, model: Decoder) -> None:
        self._model, self._file = model, model.file
        file, size = model.file, model.heads.size
        if model.heads.kv_count != 1:
            raise file.unsupported(f"compressed attention with {model.heads.kv_count} KV heads")
        self._compressions = _read_compressions(file, model.layer_count)
        self._plain, self._stretched = _read_rotations(file, size)
        self._rank = file.count("attention.q_lora_rank", "q_lora_rank")

    def read(self, layer: int) -> Ops:
        """Gives the ops from "x" to "o"."""
        model, file, heads = self._model, self._file, self._model.heads
        compression = self._compressions[layer]
        rotation = self._stretched if compression.ratio else self._plain

        def names(gguf: str, hugging_face: str) -> Names:
            return model.names(layer, f"attn_{gguf}", f"attn.{hugging_face}")

        kv_norm = names("kv_a_norm", "kv_norm")
        if not file.has(kv_norm):
            kv_norm = names("kv_a_norm", "norm")  # as transformers saves it
        projections = (
            file.linear("q_low", "x", names("q_a", "wq_a"), self._rank, model.width),
            model.norm("q_low_normed", "q_low", names("q_a_norm", "q_norm"), self._rank),
            file.linear("q", "q_low_normed", names("q_b", "wq_b"), heads.count * heads.size, self._rank),
            Norm("q_normed", "q", Weight.from_floats("ones", np.ones(heads.size)), model.epsilon),
            PairRope("q_rope", "q_normed", rotation),
            file.linear("kv", "x", names("kv", "wkv"), heads.size, model.width),
            model.norm("kv_normed", "kv", kv_norm, heads.size),
            PairRope("kv_rope", "kv_normed", rotation),
        )
        entries = self._entries(layer, "entry", names("compressor", "compressor"), heads.size)
        indexer = self._indexer(layer) if compression.is_sparse else ()
        attention = CompressedAttention(
            *("attended", "q_rope", "kv_rope"),
            latest=entries[-1].out if entries else None,
            chosen=indexer[-1].out if indexer else None,
            cache=EntryCache(f"kv.{layer}", heads.size, 1, file.count("attention.sliding_window", "sliding_window")),
            compressed=EntryCache(f"entries.{layer}", heads.size, compression.ratio) if entries else None,
            scale=heads.size**-0.5,
            sinks=file.vector(names("sinks.weight", "attn_sink"), heads.count, ""),
        )
        # The values have gone through rope with the keys, so the result turns back by the token's own position.
        turn_back = PairRope("turned_back", "attended", Rotation(-rotation.frequencies, heads.size))
        return *projections, *entries, *indexer, attention, turn_back, *self._project_out(layer, turn_back.out)

    def _entries(self, layer: int, name: str, module: Names, size: int) -> Ops:
        """Reads a compressor, which gives each token its latest entry."""
        model, file, (ratio, overlaps) = self._model, self._file, self._compressions[layer]
        if not ratio:
            return ()

        def names(gguf: str, hugging_face: str) -> Names:
            return f"{module[0]}_{gguf}", f"{module[1]}.{hugging_face}"

        columns = 2 * size if overlaps else size
        # llama.cpp's quantizer takes this table for a matrix, so it may be of any type.
        bias = (file.stored if file.is_gguf else file.floats)(names("ape.weight", "ape"), ratio, columns, part="")
        state = StateCache(f"{name}.state.{layer}", Compress.state_floats(size, overlaps=overlaps))
        how = state, reworked(bias, ratio * columns, np.ravel), ratio, overlaps
        return (
            file.linear(f"{name}_x", "x", names("kv", "wkv"), columns, model.width),
            file.linear(f"{name}_gates", "x", names("gate", "wgate"), columns, model.width),
            Compress(name, f"{name}_x", f"{name}_gates", *how),
            model.norm(f"{name}_normed", name, names("norm", "norm"), size),
            PairRope(f"{name}_rope", f"{name}_normed", replace(self._stretched, head_size=size), ratio),
        )

    def _indexer(self, layer: int) -> Ops:
        """Leaves out the scales of the scores and the Hadamard rotation of both sides, which change no choice."""
        model, file = self._model, self._file
        heads = file.count("attention.indexer.head_count", "index_n_heads")
        size = file.count("attention.indexer.key_length", "index_head_dim")
        count = file.count("attention.indexer.top_k", "index_topk")
        if count > _MOST_CHOSEN or size < 2 * len(self._stretched.frequencies):
            raise file.unsupported(f"an indexer that chooses {count} entries by heads of {size}")

        def names(gguf: str, hugging_face: str) -> Names:
            return model.names(layer, f"indexer{gguf}", f"attn.indexer.{hugging_face}")

        keys = self._entries(layer, "index", names("_compressor", "compressor"), size)
        cache = EntryCache(f"index.{layer}", size, self._compressions[layer].ratio)
        return (
            *keys,
            file.linear("index_q", "q_low_normed", names(".attn_q_b", "wq_b"), heads * size, self._rank),
            PairRope("index_q_rope", "index_q", replace(self._stretched, head_size=size)),
            file.linear("index_weights", "x", names(".proj", "weights_proj"), heads, model.width),
            TopEntries("chosen", "index_q_rope", "index_weights", keys[-1].out, cache, count),
        )

    def _project_out(self, layer: int, x: str) -> Ops:
        model, file, heads = self._model, self._file, self._model.heads
        groups = file.count("attention.output_group_count", "o_groups")
        rank = file.count("attention.output_lora_rank", "o_lora_rank")
        if heads.count % groups:
            raise file.unsupported(f"dividing {heads.count} heads into {groups} groups")
        names, columns = model.names(layer, "attn_output_a", "attn.wo_a"), heads.count // groups * heads.size
        whole = file.weight(names, groups * rank, columns)
        matrices = tuple(whole.take(range(start, start + rank)) for start in range(0, whole.rows, rank))
        return (
            HeadLinear("o_low", x, matrices),
            file.linear("o", "o_low", model.names(layer, "attn_output_b", "attn.wo_b"), model.width, groups * rank),
        )


def _read_compressions(file: Checkpoint, layers: int) -> list[_Compression]:
    settings, key = file.settings, file.key("attention.compress_ratios", "compress_ratios")
    if "layer_types" in settings:
        key, expected = "layer_types", ", ".join(_KINDS.values())
        kinds = settings.get(key, list[str])[:layers]
    else:
        expected = ", ".join(map(str, _KINDS))
        kinds = [_KINDS.get(ratio, "") for ratio in settings.get(key, list[int])[:layers]]
    if len(kinds) < layers or not set(kinds) <= set(_KINDS.values()):
        raise settings.wrong(key, f"one of {expected} for each of {layers} layers")
    rates = settings.section("compress_rates")
    ratios = {
        _SPARSE: settings.count("compress_rate_csa", rates.count(_SPARSE, 4)),
        _HEAVY: settings.count("compress_rate_hca", rates.count(_HEAVY, 128)),
    }
    return [_Compression(ratios.get(kind, 0), kind == _SPARSE) for kind in kinds]


def _read_rotations(file: Checkpoint, head_size: int) -> tuple[Rotation, Rotation]:
    """Reads the rope of layers with only a window, which is never scaled, and that of the others, with its own base."""
    settings, flags = file.settings, file.options.rope
    if flags.yarn_attn_factor > 0 and flags.yarn_attn_factor != 1:
        raise StartupError(f"the {file.family} family's rope has no magnitude; leave out --yarn-attn-factor")
    base = file.positive("attention.compress_rope_freq_base", "compress_rope_theta")
    plain: dict[str, Any]
    stretched: dict[str, Any]
    if file.is_gguf:
        plain = {file.key("rope.scaling.type", ""): "none"}
        stretched = {file.key("rope.freq_base", ""): base}
    else:
        share = settings.positive("partial_rotary_factor", settings.count("qk_rope_head_dim") / head_size)
        given = settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
        main, compress = given.section("main").values, given.section("compress").values
        if not (main and compress):
            main, compress = {}, {**given.values, "rope_theta": base}
        if compress.get("attention_factor") not in (None, 1):
            raise file.unsupported("an attention_factor other than 1")
        both = {"rope_scaling": None, "partial_rotary_factor": share}
        plain, stretched = ({**both, "rope_parameters": each} for each in (main, compress))

    def read(changes: dict[str, Any], **own_flags: Any) -> Rotation:
        view = copy(file)
        view.settings = Fields(settings.path, ChainMap(changes, settings.values))  # type: ignore[arg-type]
        view.options = replace(file.options, rope=replace(type(flags)(), **own_flags))
        rotation = read_rope(view, head_size).rotation
        file.context_length, file.has_rope = max(file.context_length, view.context_length), True
        return rotation

    # As in llama.cpp, the flag for the base is for the first rope, and all the others are for the second.
    others = {name: value for name, value in vars(flags).items() if name != "rope_freq_base"}
    return read(plain, rope_freq_base=flags.rope_freq_base), read(stretched, **others)
