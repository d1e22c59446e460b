"""BERT, RoBERTa, XLM-RoBERTa and Nomic's BERT with rope: encoders, for embeddings and reranking."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from llmsrv.graph import INPUT, Add, Graph, Linear, Op, Ops, Rows, Weight
from llmsrv.models.checkpoint import Checkpoint, Names
from llmsrv.models.decoder import LayerNormDecoder
from llmsrv.models.encoder import encoder_graph
from llmsrv.models.rope import read_rope

_NOMIC_NAMES = {"gate": "fc12", "up": "fc11", "down": "fc2"}


class Bert(LayerNormDecoder):
    layer_prefix = "encoder.layer"

    def normed_after(self, index: int, attention_ops: Iterable[Op], ffn_ops: Ops, norms: tuple[str, str]) -> Ops:
        return (
            *attention_ops,
            Add("middle", INPUT, "o"),
            self.norm("y", "middle", self.names(index, "attn_output_norm", norms[0])),
            *ffn_ops,
            Add("sum", "y", "down"),
            self.norm("output", "sum", self.names(index, "layer_output_norm", norms[1])),
        )

    def fused(self, index: int, name: str) -> list[Linear]:
        names = self.names(index, "attn_qkv", name)
        return self.split(self.file.linear("qkv", INPUT, names, sum(self.heads.widths), self.width), self.heads.widths)

    def encoder(self, layer: Callable[[int], Ops], norm: str, *, first_position: int | None) -> Graph:
        """Assembles the graph. `first_position` is the first token's row in any table of positions."""
        file, width = self.file, self.width
        file.expect("is_decoder", False)
        file.expect("causal", False)
        file.ignore(r"embeddings\.position_ids|(cls\.predictions|cls\.seq_relationship|lm_head)\..*")
        table = file.weight(("token_embd", "embeddings.word_embeddings"), None, width)
        embed: list[Op] = [Rows("embedded", table)]
        if file.has(kinds := ("token_types", "embeddings.token_type_embeddings")):
            embed += Rows("kind", self._token_types(kinds), by="token_type"), Add("typed", "embedded", "kind")
        if first_position is not None:
            rows = file.unpacked(("position_embd", "embeddings.position_embeddings"), file.context_length, width)
            if not 0 <= first_position < rows.rows:
                raise file.unsupported(f"starting at position {first_position} of {rows.rows}")
            if first_position:
                rows = rows.take(range(first_position, rows.rows))
                file.context_length = rows.rows
            embed += Rows("place", rows, by="position"), Add("placed", embed[-1].out, "place")
        embed.append(self.norm("normed", embed[-1].out, ("token_embd_norm", norm)))
        return encoder_graph(file, table, tuple(embed), tuple(map(layer, range(self.layer_count))))

    def _token_types(self, names: Names) -> Weight:
        if self.file.is_vector(names):  # GGUF may drop the dimension of RoBERTa's one type
            return replace(self.file.vector(names, self.width), shape=(1, self.width))
        return self.file.unpacked(names, None, self.width)


class _Nomic(Bert):
    layer_prefix = "encoder.layers"
    usual_activation = "silu"


def build(file: Checkpoint) -> Graph:
    model = Bert(file)
    file.expect("position_embedding_type", "absolute")
    width = model.width
    # RoBERTa's positions start after the padding token's id. The converter to GGUF cuts the rows before that off.
    first_position = 0 if file.family == "bert" else file.settings.get("pad_token_id", int, 1) + 1

    def projection(index: int, name: str) -> Linear:
        return file.linear(
            name[0], INPUT, model.names(index, f"attn_{name[0]}", f"attention.self.{name}"), width, width
        )

    def layer(index: int) -> Ops:
        is_fused = file.has(model.names(index, "attn_qkv", "qkv"))
        qkv = model.fused(index, "qkv") if is_fused else [projection(index, name) for name in ("query", "key", "value")]
        attention = model.attend(index, None, causal=False)
        out = file.linear("o", "attended", model.names(index, "attn_output", "attention.output.dense"), width, width)
        ffn_ops = model.ungated(index, "y", "intermediate.dense", "output.dense")
        norms = "attention.output.LayerNorm", "output.LayerNorm"
        return model.normed_after(index, (*qkv, *attention, out), ffn_ops, norms)

    return model.encoder(layer, "embeddings.LayerNorm", first_position=first_position)


def build_nomic(file: Checkpoint) -> Graph:
    model = _Nomic(file)
    for key, value in (("prenorm", False), ("rotary_emb_interleaved", False), ("rotary_emb_fraction", 1)):
        file.expect(key, value)
    width, rope = model.width, read_rope(file, model.heads.size)
    size = file.count("feed_forward_length", "intermediate_size")

    def layer(index: int) -> Ops:
        attention = model.attend(index, rope, causal=False)
        out = file.linear("o", "attended", model.names(index, "attn_output", "attn.out_proj"), width, width)
        ffn_ops = model.gated(lambda part: model.names(index, f"ffn_{part}", f"mlp.{_NOMIC_NAMES[part]}"), size)
        attention_ops = *model.fused(index, "attn.Wqkv"), *attention, out
        return model.normed_after(index, attention_ops, ffn_ops, ("norm1", "norm2"))

    return model.encoder(layer, "emb_ln", first_position=None)
