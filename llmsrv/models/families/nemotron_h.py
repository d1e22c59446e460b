"""Nemotron-H and Nemotron 3: a layer is only one of Mamba-2, attention without rope, or an FFN without a gate."""

from collections.abc import Callable
from typing import Literal

from llmsrv.graph import INPUT, Act, Activation, Add, Graph, Ops
from llmsrv.models import experts
from llmsrv.models.checkpoint import Checkpoint, Names
from llmsrv.models.hybrid import HybridDecoder

_Kind = Literal["mamba", "attention", "mlp", "moe"]

_LETTERS: dict[str, _Kind] = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_WORDS: dict[str, _Kind] = {kind: kind for kind in _LETTERS.values()}
_WORDS |= {"linear_attention": "mamba", "full_attention": "attention"}


class _NemotronH(HybridDecoder):
    last_norm = ("output_norm", "model.norm_f")

    def read_layer_count(self) -> int:
        if "layers_block_type" in self.file.settings:
            return len(self.file.settings.get("layers_block_type", list[str])) or super().read_layer_count()
        return super().read_layer_count()

    def read_epsilon(self) -> float:
        file = self.file
        usual = file.positive_or_none("attention.layer_norm_rms_epsilon", "")
        return usual or file.positive("attention.layer_norm_epsilon", "layer_norm_eps")

    def read_activation(self) -> Activation:
        self.file.expect("mlp_hidden_act", "relu2")
        return "relu2"

    def kind(self, index: int) -> _Kind:
        if "layers_block_type" in self.file.settings:
            return self.layer_types("layers_block_type", _WORDS)[index]
        if not self.file.is_gguf:
            return self.layer_types("hybrid_override_pattern", _LETTERS)[index]
        if self.is_zero_at(index, "feed_forward_length"):
            return "mamba" if self.is_zero_at(index, "attention.head_count_kv") else "attention"
        return "moe" if experts.expert_count(self) else "mlp"

    def mixer_names(self, index: int, gguf: str, hugging_face: str) -> Names:
        return self.names(index, gguf, f"mixer.{hugging_face}")

    def attention(self, index: int) -> Ops:
        """Reads attention without rope, so the way in which the converter permutes q and k changes no score."""
        file, widths = self.file, self.heads.widths
        if file.is_gguf:
            projections = self.qkv(index)
        else:
            projections = [
                file.linear(name, "x", self.mixer_names(index, "", f"{name}_proj"), width, self.width)
                for name, width in zip("qkv", widths, strict=True)
            ]
        out = file.linear("o", "attended", self.mixer_names(index, "attn_output", "o_proj"), self.width, widths[0])
        return *projections, *self.attend(index, None), out

    def ungated(self, names: Callable[[str], Names], size: int) -> Ops:
        """Reads an FFN of x that ends in "down". `names` takes up or down."""
        return (
            self.file.linear("up", "x", names("up"), size, self.width),
            Act("opened", "up", None, self.activation),
            self.file.linear("down", "opened", names("down"), self.width, size),
        )

    def mlp(self, index: int) -> Ops:
        size = self.file.count_at(index, "feed_forward_length", "intermediate_size")
        return self.ungated(lambda part: self.mixer_names(index, f"ffn_{part}", f"{part}_proj"), size)

    def moe(self, index: int) -> Ops:
        shared = self.ungated(
            lambda part: self.mixer_names(index, f"ffn_{part}_shexp", f"shared_experts.{part}_proj"),
            self.file.count("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        )
        routed = self.routed(index)
        return experts.router(self, index, "mixer.gate", "x"), *shared, *routed, Add("fed", routed[-1].out, "down")

    def routed(self, index: int) -> Ops:
        """Reads the experts, which in the larger models work on a narrower latent of x."""
        file, bias = self.file, "mixer.gate.e_score_correction_bias"
        latent = file.count_or_zero("moe_latent_size", "moe_latent_size")
        size = file.count_at(index, "expert_feed_forward_length", "moe_intermediate_size")
        own = experts.read_experts(self, index, "mixer.experts", size, gated=False, width=latent)
        if not latent:
            return experts.sigmoid_mixture(self, index, own, bias, "x")
        down = self.mixer_names(index, "ffn_latent_down", "fc1_latent_proj")
        up = self.mixer_names(index, "ffn_latent_up", "fc2_latent_proj")
        return (
            file.linear("latent", "x", down, latent, self.width),
            *experts.sigmoid_mixture(self, index, own, bias, "latent"),
            file.linear("widened", "mixed", up, self.width, latent),
        )


def build(file: Checkpoint) -> Graph:
    model = _NemotronH(file)
    model.leave_out_mtp_layers()
    mixers: dict[_Kind, Callable[[int], Ops]] = {
        "mamba": lambda index: model.mamba(index, "mixer"),
        "attention": model.attention,
        "mlp": model.mlp,
        "moe": model.moe,
    }

    def layer(index: int) -> Ops:
        norm, mixer = model.norm("x", INPUT, model.names(index, "attn_norm", "norm")), mixers[model.kind(index)](index)
        return norm, *mixer, Add("output", INPUT, mixer[-1].out)

    return model.graph(layer)
