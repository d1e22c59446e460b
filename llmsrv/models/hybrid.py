"""The parts of models that have Mamba-2 or a short convolution in place of attention in some layers."""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from llmsrv.graph import Act, CausalConv, MambaHeads, MambaScan, Norm, Ops, Scale, StateCache, Weight
from llmsrv.models.checkpoint import Names, reworked
from llmsrv.models.decoder import Decoder, Heads

T = TypeVar("T")

# transformers once wrote infinity as such, and now writes it as an object. Strict JSON writers make it null.
_NO_STEP_LIMIT = [0, math.inf], [0, {"__float__": "Infinity"}], [0, None]


class HybridDecoder(Decoder):
    """Reads a model whose GGUF file marks each layer without attention by giving it no KV heads."""

    def read_heads(self) -> Heads:
        file = self.file
        count = file.count("attention.head_count", "num_attention_heads")
        listed = file.settings.values.get(file.key("attention.head_count_kv", "num_key_value_heads"))
        first = next((layer for layer, own in enumerate(listed) if own), 0) if isinstance(listed, list) else 0
        kv_count = file.count_at(first, "attention.head_count_kv", "num_key_value_heads", count)
        return Heads(count, kv_count, file.count("attention.key_length", "head_dim", self.width // count))

    def is_zero_at(self, layer: int, key: str) -> bool:
        """Says whether a GGUF setting, which may be given for each layer, is 0 for this one."""
        value = self.file.settings.values.get(self.file.key(key, ""))
        return bool((value[layer] if isinstance(value, list) and layer < len(value) else value) == 0)

    def layer_types(self, key: str, meanings: Mapping[str, T]) -> list[T]:
        """Reads what config.json says of each layer, in a list of words or in a string of letters."""
        settings = self.file.settings
        listed = settings.get(key, str) if isinstance(settings.values.get(key), str) else settings.get(key, list[str])
        if len(listed) != self.layer_count or not set(listed) <= meanings.keys():
            raise settings.wrong(key, f"one of {' '.join(meanings)} for each of {self.layer_count} layers")
        return [meanings[each] for each in listed]

    def convolution(self, layer: int, x: str, names: Names, channels: int, taps: int) -> CausalConv:
        """Reads a convolution of each channel, which gives "convolved"."""
        file = self.file
        if taps < 2:
            raise file.unsupported("a convolution over one token")
        kernel = file.floats(names, channels, *file.pick((), (1,)), taps)
        weight = reworked(kernel, taps * channels, lambda values: values.T)
        cache = StateCache(f"conv.{layer}", (taps - 1) * channels)
        return CausalConv("convolved", x, cache, weight, taps, file.bias(names, channels))

    def mamba_heads(self) -> MambaHeads:
        file = self.file
        count, groups = file.count("ssm.time_step_rank", "mamba_num_heads"), file.count("ssm.group_count", "n_groups")
        if file.is_gguf:
            width = file.count("ssm.inner_size", "")
        elif file.settings.values.get("mamba_head_dim") == "auto":
            width = file.count("", "mamba_expand", 2) * self.width
        else:
            width = count * file.count("", "mamba_head_dim")
        if width % count or count % groups:
            raise file.unsupported(f"a Mamba-2 layer of {width} columns in {count} heads and {groups} groups")
        return MambaHeads(count, width // count, groups, file.count("ssm.state_size", "ssm_state_size"))

    def mamba(self, layer: int, module: str) -> Ops:
        """Reads a Mamba-2 mixer, which takes x and gives o. `module` is Hugging Face's name for it."""
        file, heads = self.file, self.mamba_heads()
        file.expect("time_step_limit", *_NO_STEP_LIMIT)
        file.expect("mamba_hidden_act", "silu", "swish")

        def names(gguf: str, hugging_face: str) -> Names:
            return self.names(layer, gguf, f"{module}.{hugging_face}")

        def by_head(gguf: str, hugging_face: str) -> Weight:
            stored = file.floats(names(gguf, hugging_face), heads.count, *file.pick((1,), ()), part="")
            return reworked(stored, heads.count, np.ravel)

        widths, rates = (heads.width, heads.channels, heads.count), by_head("ssm_a", "A_log")
        taps = file.count("ssm.conv_kernel", "conv_kernel")
        return (
            *self.split(
                file.linear("zxs", "x", names("ssm_in", "in_proj"), sum(widths), self.width),
                widths,
                ("z", "xbc", "steps"),
            ),
            self.convolution(layer, "xbc", names("ssm_conv1d", "conv1d"), heads.channels, taps),
            Act("activated", "convolved", None, "silu"),
            MambaScan(
                *("scanned", "activated", "steps"),
                cache=StateCache(f"scan.{layer}", heads.floats),
                heads=heads,
                rates=rates if file.is_gguf else reworked(rates, heads.count, lambda logs: -np.exp(logs)),
                step_bias=file.vector(names("ssm_dt.bias", "dt_bias"), heads.count, part=""),
                skip=by_head("ssm_d", "D"),
            ),
            Act("opened", "z", "scanned", "silu"),
            *self._group_norm(names("ssm_norm", "norm"), heads),
            file.linear("o", "normed", names("ssm_out", "out_proj"), self.width, heads.width),
        )

    def _group_norm(self, names: Names, heads: MambaHeads) -> Ops:
        """Normalizes each group of "opened" on its own, with weights of its own, and gives "normed"."""
        size = heads.width // heads.groups
        # It is a vector in safetensors, and for one group after llama-quantize, which drops the 1.
        stored = self.file.floats(names, *((heads.width,) if self.file.is_vector(names) else (heads.groups, size)))
        weight = reworked(stored, heads.width, np.ravel)
        if heads.groups == 1:
            return (Norm("normed", "opened", weight, self.epsilon),)
        ones = Weight.from_floats("ones", np.ones(size))
        return Norm("by_group", "opened", ones, self.epsilon), Scale("normed", "by_group", weight)
