"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, sparse attention and n-gram embeddings."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from llmsrv.graph import (
    INPUT,
    Activation,
    Attention,
    AttentionCache,
    CausalConv,
    DelayedRope,
    Graph,
    Linear,
    Op,
    Ops,
    Rope,
    Rows,
    SparseAttention,
    StateCache,
    TopBlocks,
)
from llmsrv.graph.caches import LATENT_MULTIPLE
from llmsrv.models.checkpoint import Checkpoint, reworked
from llmsrv.models.decoder import Heads
from llmsrv.models.families.qwen35 import Qwen35
from llmsrv.models.ngrams import add_ngrams, image_token, ngram_layers
from llmsrv.models.rope import ScaledRope, read_rope, with_axes
from llmsrv.models.streams import NamesOf, Streams

_MOST_STREAMS = 64
_LONGEST_BLOCK = 64
_MOST_SEEN = 1 << 20


class _Qwen4(Qwen35):
    full_kinds = ("full_attention", "indexed_attention")

    def __init__(self, file: Checkpoint) -> None:
        super().__init__(file)
        self.leave_out_mtp_layers("hc_attn_norm")
        self.renormalized = file.settings.get("norm_topk_prob", bool, True)
        self.output_gate = self.read_output_gate()
        count = file.count("hyper_connection.count", "hc_count")
        if not 2 <= count <= _MOST_STREAMS:
            raise file.settings.wrong(file.key("hyper_connection.count", "hc_count"), f"from 2 to {_MOST_STREAMS}")
        self.streams = Streams(self, count, file.count("hyper_connection.low_rank", "hc_lowrank"))
        self.ngram_layers = ngram_layers(self)
        self.index_heads = Heads(
            file.count("attention.indexer.head_count", "indexer_n_heads"),
            kv_count=1,
            size=file.count("attention.indexer.key_length", "indexer_head_dim"),
        )
        self.budget = file.count("attention.indexer.top_k", "indexer_budget")
        file.expect("indexer_kv_heads", 1)

    def read_output_gate(self) -> Activation:
        """Reads the gate of the delta nets. GGUF does not name it, and llama.cpp takes that of the published model."""
        self.file.expect("output_gate_type", "sigmoid", "silu")
        name = self.file.pick("sigmoid", self.file.settings.optional("output_gate_type", str))
        if name is None:
            return self.activation
        return "sigmoid" if name == "sigmoid" else "silu"

    def residuals(self, layer: int, attention_ops: Iterable[Op], ffn_ops: Ops, second_norm: str = "") -> Ops:
        def names(gguf: str, module: str) -> NamesOf:
            return lambda end, own: self.names(layer, f"hc_{gguf}_{end}", f"{module}_hyper_connection.{own}")

        ngrams = add_ngrams("enriched", self.streams, layer) if layer in self.ngram_layers else ()
        x = "enriched" if ngrams else INPUT
        return (
            *ngrams,
            *self.streams.around("middle", x, "x", tuple(attention_ops), names("attn", "attn")),
            *self.streams.around("output", "middle", "y", ffn_ops, names("ffn", "mlp")),
        )

    def attend_normed(self, index: int, rope: ScaledRope) -> Ops:
        *ops, dense = super().attend_normed(index, rope)
        block = self.read_block(index)
        if not block:
            self.file.ignore(rf"blk\.{index}\.indexer\..*")
            return *ops, dense
        assert isinstance(dense, Attention) and dense.k and dense.v
        sparse = SparseAttention(
            dense.out, dense.q, dense.k, dense.v, "blocks", dense.cache, dense.heads, dense.scale, block
        )
        return *ops, *self.indexer(index, rope, block), sparse

    def read_block(self, index: int) -> int:
        """Reads the tokens of a block, or gives 0 if a GGUF file asks for attention to every token."""
        file, names = self.file, ("attention.compress_ratios", "indexer_compress_ratio")
        key = file.key(*names)
        given = file.settings.values.get(key)
        if file.is_gguf and not any(given[index : index + 1] if isinstance(given, list) else [given]):
            # The converter writes zeros if config.json says "indexed_attention", as transformers saves it.
            file.warnings.add(
                f"this file gives its indexer no block size, so attention sees every token, as in llama.cpp, and not "
                f"the {self.budget} that the model would choose; to correct that, add --override-kv {key}=int:N, "
                "where N is the model's indexer_compress_ratio"
            )
            return 0
        block = file.count_at(index, *names)
        if block > _LONGEST_BLOCK or self.budget % block or self.budget > _MOST_SEEN:
            raise file.unsupported(f"attending to {self.budget} tokens in blocks of {block}")
        return block

    def index_projections(self, index: int) -> list[Linear]:
        """Reads the matrices that give index.q and index.k. --quantize leaves them alone, as llama-quantize does."""
        file, widths, outs = self.file, self.index_heads.widths[:2], ("index.q", "index.k")
        if file.is_gguf:
            return [
                Linear(out, "x", file.unpacked(self.names(index, f"indexer.{out[-1]}_proj", ""), rows, self.width))
                for out, rows in zip(outs, widths, strict=True)
            ]
        both = file.unpacked(self.names(index, "", "self_attn.indexer.index_qk_proj"), sum(widths), self.width)
        return self.split(Linear("index.qk", "x", both), widths, outs)

    def indexer(self, index: int, rope: ScaledRope, block: int) -> Ops:
        """Gives "blocks". A block's key is the mean of its tokens' keys, with the rope of its first token."""
        heads, size = self.index_heads, self.index_heads.size
        rope_dims = 2 * len(rope.rotation.frequencies)
        if size % LATENT_MULTIPLE or rope_dims > size:
            raise self.file.unsupported(f"an indexer of {size} dimensions, with a rope of {rope_dims},")
        rope = rope._replace(rotation=replace(rope.rotation, head_size=size))
        projections = self.index_projections(index)
        q, k = (
            self.norm(
                f"index.{name}_normed",
                x,
                self.names(index, f"indexer.{name}_norm", f"self_attn.indexer.{name}_layernorm"),
                size,
            )
            for name, x in (("q", "index.q"), ("k", "index.mean"))
        )
        shares = reworked(k.weight, block * size, lambda _: np.full(block * size, 1 / block, np.float32))
        *q_roping, _ = self.attend(index, rope, inputs=(q.out, None, None), heads=heads)
        own_names = {op.out: f"index.{op.out}" for op in q_roping}
        k_rope: Op = Rope("index.k_rope", k.out, rope.rotation)
        if block > 1:
            positions = StateCache(f"index_positions.{index}", 3 * (block - 1))
            k_rope = DelayedRope(k_rope.out, k.out, positions, rope.rotation, block - 1)
        cache = AttentionCache(f"index.{index}", 1, size, size, None, is_latent=True)
        return (
            *projections,
            CausalConv("index.mean", "index.k", StateCache(f"index_mean.{index}", (block - 1) * size), shares, block),
            q,
            k,
            *(op.renamed(own_names) for op in q_roping),
            k_rope,
            TopBlocks("blocks", "index.q_rope", k_rope.out, cache, heads.count, block, self.budget // block),
        )


def build(file: Checkpoint) -> Graph:
    model = _Qwen4(file)
    streams, (table, logits) = model.streams, model.tables()
    layer = model.layer_builder(with_axes(file, read_rope(file, model.heads.size), [11, 11, 10], interleaved=True))
    mean = streams.read("x", INPUT, lambda end, own: (f"output_hc_{end}", f"model.hyper_connection_mixer.{own}"))
    embed = Rows("embedded", table), *streams.repeat("streams", "embedded")
    layers = tuple(map(layer, range(model.layer_count)))
    placeholder = image_token(model, table.rows) if model.ngram_layers else None
    return Graph(streams.width, embed, layers, (*mean, logits), replaced_value="embedded", placeholder=placeholder)
