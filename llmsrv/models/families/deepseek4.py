"""DeepSeek V4: several residual streams, compressed KV, and experts that the early layers choose by token."""

from dataclasses import replace
from math import inf

import numpy as np

from llmsrv.formats.files import BadFileError
from llmsrv.graph import (
    INPUT,
    Act,
    Add,
    Bytes,
    Clamp,
    CollapseStreams,
    ExpandStreams,
    ExpertFfn,
    Graph,
    Join,
    Linear,
    Norm,
    Op,
    Ops,
    Route,
    Rows,
    Weight,
)
from llmsrv.graph.weights import Index
from llmsrv.models import experts
from llmsrv.models.checkpoint import NOT_THIS_FAMILY, Checkpoint, Names, constant, reworked
from llmsrv.models.compressed_attention import CompressedAttentionReader
from llmsrv.models.decoder import Decoder

_GGUF_SQRT_SOFTPLUS = 4  # as expert_gating_func
_MOST_STREAMS = 16
_MOST_ITERATIONS = 1000
_WHOLE_NUMBERS = {"I32": "<i4", "I64": "<i8"}
_SHARED_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


def build(file: Checkpoint) -> Graph:
    return _Model(file).build()


class _Model(Decoder):
    def __init__(self, file: Checkpoint) -> None:
        super().__init__(file)
        self._streams = file.count("hyper_connection.count", "hc_mult")
        self._iterations = file.count("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters")
        self._stream_epsilon = file.positive("hyper_connection.epsilon", "hc_eps")
        if self._streams > _MOST_STREAMS or self._iterations > _MOST_ITERATIONS:
            raise file.unsupported(f"mixing {self._streams} residual streams in {self._iterations} iterations")
        file.expect(file.key("expert_gating_func", "scoring_func"), file.pick(_GGUF_SQRT_SOFTPLUS, "sqrtsoftplus"))
        file.expect("norm_topk_prob", True)  # transformers does not read it
        # Like llama.cpp, believe a count of MTP layers only if the file has them.
        main_layers = self.layer_count - file.count_or_zero("nextn_predict_layers", "")
        if not file.is_gguf or file.has(self.names(main_layers, "nextn.eh_proj", "")):
            self.leave_out_mtp_layers()
        file.ignore(r".*\.(exp_probs_b_vl\.bias|gate\.bias_vl)|(vision\.|aligner\.|image_).*")  # these serve images

    def build(self) -> Graph:
        table, logits = self.tables()
        attention = CompressedAttentionReader(self)

        def layer(index: int) -> Ops:
            return (
                *self._block(index, "attn", (INPUT, "x", "middle"), attention.read(index)),
                *self._block(index, "ffn", ("middle", "y", "output"), self._experts(index, table.rows)),
            )

        embed: list[Op] = [Rows("embedded", table)]
        for number in range(1, self._streams):
            embed.append(Join(f"streams_{number}", embed[-1].out, "embedded"))
        head = (
            *self._collapsed("head", INPUT, ("output_hc", "model.hc_head.hc"), [self._streams]),
            self.norm("x", "head_collapsed", ("output_norm", "model.norm")),
            logits,
        )
        return Graph(self._streams * self.width, tuple(embed), tuple(map(layer, range(self.layer_count))), head)

    def _block(self, layer: int, half: str, values: tuple[str, str, str], inner: Ops) -> Ops:
        """Puts a hyper-connection around attention or the FFN. `values` names the streams, its input and the result."""
        (streams, normed, out), count = values, self._streams
        names = self.names(layer, f"hc_{half}", f"hc_{half}")
        norm, mixes, collapse = self._collapsed(half, streams, names, [count, count, count * count])
        how = collapse.scales, collapse.bias, count, self._stream_epsilon, self._iterations
        return (
            *(norm, mixes, collapse),
            self.norm(normed, collapse.out, self.names(layer, f"{half}_norm", f"{half}_norm")),
            *inner,
            ExpandStreams(out, streams, inner[-1].out, mixes.out, *how),
        )

    def _collapsed(self, name: str, x: str, stem: Names, runs: list[int]) -> tuple[Norm, Linear, CollapseStreams]:
        """Reads what makes one stream of x. Each run of the mixes has a scale of its own."""
        file, width, columns = self.file, self._streams * self.width, sum(runs)

        def names(part: str) -> Names:
            return f"{stem[0]}_{part}.weight", f"{stem[1]}_{part}"

        matrix = (file.stored if file.is_gguf else file.floats)(names("fn"), columns, width, part="")
        scales = reworked(file.vector(names("scale"), len(runs), ""), columns, lambda each: np.repeat(each, runs))
        how = scales, file.vector(names("base"), columns, ""), self._streams, self._stream_epsilon
        return (
            Norm(f"{name}_streams", x, Weight.from_floats("ones", np.ones(width)), self.epsilon),
            Linear(f"{name}_mixes", f"{name}_streams", matrix),
            CollapseStreams(f"{name}_collapsed", x, f"{name}_mixes", *how),
        )

    def _experts(self, layer: int, vocabulary: int) -> Ops:
        file = self.file
        size = file.count("expert_feed_forward_length", "moe_intermediate_size")
        own = experts.read_experts(self, layer, "ffn.experts", size)
        router = Linear(
            "scores", "y", file.unpacked(self.names(layer, "ffn_gate_inp", "ffn.gate"), len(own), self.width)
        )
        route = Route(
            *("routes", "scores", experts.used_count(self, len(own), layer)),
            renormalized=file.settings.get(file.key("expert_weights_norm", "norm_topk_prob"), bool),
            gains=constant(*[file.positive("expert_weights_scale", "routed_scaling_factor")] * len(own)),
            gating="sqrt_softplus",
        )
        choice: Ops
        if self._is_hashed(layer):
            file.ignore(rf"model\.layers\.{layer}\.ffn\.gate\.bias")
            table = self._hash_table(layer, vocabulary, route.used, len(own))
            choice = Rows("hashed", table), replace(route, chosen="hashed")
        else:
            bias = file.vector(self.names(layer, "exp_probs_b", "ffn.gate"), len(own), "bias")
            choice = (replace(route, bias=bias),)
        limit = self._limit(layer, "swiglu_clamp_exp")
        return (
            router,
            *choice,
            ExpertFfn("mixed", "y", "routes", tuple(own), self.activation, limit),
            *self._shared_expert(layer, size * file.count("expert_shared_count", "n_shared_experts")),
            Add("fed", "mixed", "down"),
        )

    def _shared_expert(self, layer: int, size: int) -> Ops:
        gate, up, act, down = self.gated(
            lambda part: self.names(layer, f"ffn_{part}_shexp", f"ffn.shared_experts.{_SHARED_NAMES[part]}"), size
        )
        has_own = self.file.key("swiglu_clamp_shexp", "") in self.file.settings
        limit = self._limit(layer, "swiglu_clamp_shexp" if has_own else "swiglu_clamp_exp")
        if not limit:
            return gate, up, act, down
        clamps = Clamp("gate_clamped", "gate", -inf, limit), Clamp("up_clamped", "up", -limit, limit)
        return gate, up, *clamps, Act(act.out, "gate_clamped", "up_clamped", self.activation), down

    def _limit(self, layer: int, gguf: str) -> float | None:
        """Reads a limit of the FFN, which GGUF may give for each layer. One of 0 is none."""
        settings, key = self.file.settings, self.file.key(gguf, "swiglu_limit")
        is_list = isinstance(settings.values.get(key), list)
        limits = settings.get(key, list[float])[layer:] if is_list else [settings.get(key, float)]
        if not limits or not limits[0] >= 0:
            raise settings.wrong(key, f"0 or more for each of {self.layer_count} layers")
        return limits[0] or None

    def _is_hashed(self, layer: int) -> bool:
        settings, key = self.file.settings, "mlp_layer_types"
        if key not in settings:
            return layer < self.file.count_or_zero("hash_layer_count", "num_hash_layers")
        kinds = settings.get(key, list[str])
        if len(kinds) < self.layer_count or kinds[layer] not in ("hash_moe", "moe"):
            raise settings.wrong(key, f"hash_moe or moe for each of {self.layer_count} layers")
        return kinds[layer] == "hash_moe"

    def _hash_table(self, layer: int, vocabulary: int, used: int, count: int) -> Weight:
        """Reads each token's experts, and gives their numbers as floats."""
        names = self.names(layer, "ffn_gate_tid2eid.weight", "ffn.gate.tid2eid")
        stored = self.file.stored(names, vocabulary, used, part="")
        numbers = stored.data.view(_WHOLE_NUMBERS[stored.type]) if stored.type in _WHOLE_NUMBERS else None
        if numbers is None or numbers.min() < 0 or numbers.max() >= count:
            cause = f"tensor {stored.name} does not hold the numbers of {count} experts"
            raise BadFileError(self.file.path, cause, NOT_THIS_FAMILY)

        def recode(rows: Index) -> Bytes:
            return numbers[rows].astype(np.float32).view(np.uint8)

        return replace(stored, type="F32", recode=recode)
