"""The layers of a vision transformer, which all towers share. A tower names its tensors, and overrides the rest."""

from collections.abc import Callable, Container, Generator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmsrv.formats.files import quote
from llmsrv.graph import (
    INPUT,
    Act,
    Activation,
    Add,
    Attention,
    AttentionCache,
    Floats,
    Ints,
    Norm,
    Ops,
    Rope,
    Rotation,
    WriteKv,
)
from llmsrv.graph.tower import LazyRows, Pass
from llmsrv.models.checkpoint import Names, outputs_of
from llmsrv.models.decoder import ACTIVATIONS, Heads
from llmsrv.models.towers.file import TowerFile
from llmsrv.models.towers.parts import Parts, chained

Y_AXIS, X_AXIS = 1, 2

_LARGEST_HEAD = 4096


class LayerPart(NamedTuple):
    part: int
    finishes: int | None  # the layer whose result it gives
    is_windowed: bool = False


class Vit:
    """Builds the layers, on values of the names that Decoder uses.

    A layer that sees the whole tile is cut in two, so that it can run in steps of a few rows: its keys and values are
    written at the end of one part, and the next part attends over all of them.
    """

    layer_prefix: ClassVar[str]  # in a folder
    modules: ClassVar[Mapping[str, str]]  # of a layer: the folder's name for each of GGUF's
    has_layer_norms: ClassVar[bool] = False  # or else they normalize by the root mean square
    activation_key: ClassVar[str] = "hidden_act"

    def __init__(self, file: TowerFile, activation: Activation) -> None:
        """Takes the activation of a GGUF file, which has no exact word for it, and of a folder that names none."""
        self.file = file
        self.width = file.count("embedding_length", "hidden_size")
        self.layer_count = file.count("block_count", "depth" if "depth" in file.settings else "num_hidden_layers")
        self.patch = file.count("patch_size", "patch_size")
        self.epsilon = self.read_epsilon()
        self.activation = read_activation(file, file.settings.optional(self.activation_key, str), activation)
        self.heads = self.read_heads()
        heads = self.heads
        if heads.count % heads.kv_count or heads.size % 4 or heads.size > _LARGEST_HEAD:
            raise file.unsupported(f"attention with {heads.count} heads and {heads.kv_count} KV heads of {heads.size}")
        self.scale: float = self.heads.size**-0.5
        self.rotation = self.read_rotation()
        self.parts = Parts()

    def read_epsilon(self) -> float:
        return self.file.positive("attention.layer_norm_epsilon", "layer_norm_eps", self.file.pick(None, 1e-6))

    def read_heads(self) -> Heads:
        file = self.file
        count = file.count(
            "attention.head_count", "num_heads" if "num_heads" in file.settings else "num_attention_heads"
        )
        kv_count = file.count("attention.head_count_kv", "num_key_value_heads", count)
        return Heads(count, kv_count, file.count("attention.head_dim", "head_dim", max(self.width // count, 1)))

    def read_rotation(self) -> Rotation | None:
        return None

    def frequencies(self, usual_base: float, count: int) -> NDArray[np.float64]:
        """Gives rope's frequencies, which fall evenly from 1 towards 1 / base."""
        rope = self.file.settings.section("rope_parameters")
        self.file.expect_in(rope, "rope_type", "default", "axial")
        flat_base = self.file.settings.positive(self.file.pick("clip.rope.freq_base", "rope_theta"), usual_base)
        return np.power(rope.positive("rope_theta", flat_base), -np.arange(count) / count)

    def axial(self, frequencies: Mapping[int, NDArray[np.float64]]) -> Rotation:
        """Gives a rope that turns each run of a head's pairs by one axis."""
        axes = tuple(axis for axis, own in frequencies.items() for _ in own)
        return Rotation(np.concatenate(list(frequencies.values())), self.heads.size, axes)

    def names(self, layer: int, module: str) -> Names:
        return f"v.blk.{layer}.{module}", f"{self.layer_prefix}.{layer}.{self.modules.get(module, module)}"

    def norm(self, out: str, x: str, names: Names, size: int | None = None) -> Norm:
        read = self.file.layer_norm if self.has_layer_norms else self.file.norm
        return read(out, x, names, size or self.width, self.epsilon)

    def linear(self, out: str, x: str, names: Names, outputs: int, inputs: int) -> Ops:
        return (self.file.linear(out, x, names, outputs, inputs),)

    def project(self, layer: int, which: str) -> Ops:
        """Reads what turns "x" into q, k or v, before rope, from one matrix or from three."""
        widths, at = self.heads.widths, "qkv".index(which)
        if self.file.has(fused := self.names(layer, "attn_qkv")):
            linear = self.file.linear(which, "x", fused, sum(widths), self.width)
            return (outputs_of(linear, which, range(sum(widths[:at]), sum(widths[: at + 1]))),)
        return self.linear(which, "x", self.names(layer, f"attn_{which}"), widths[at], self.width)

    def feed_forward(self, layer: int) -> Ops:
        """Reads the FFN of "y", with a gate if the tower has one."""
        file, up, down = self.file, self.names(layer, "ffn_up"), self.names(layer, "ffn_down")
        if file.is_gguf and file.stored(up, None, None).columns != self.width:
            up, down = down, up  # as converters wrote them until May 2025
        size = self.inner_size(up)
        ops = self.linear("up", "y", up, size, self.width)
        if "ffn_gate" in self.modules:
            ops += self.linear("gate", "y", self.names(layer, "ffn_gate"), size, self.width)
            ops += (Act("opened", "gate", "up", self.activation),)
        else:
            ops += (Act("opened", "up", None, self.activation),)
        return *ops, *self.linear("down", "opened", down, self.width, size)

    def inner_size(self, up: Names) -> int:
        """Gives the FFN's width by its first matrix, since some GGUF files say 0."""
        return self.file.stored(up, None, self.width).rows

    def after_attention(self, layer: int) -> Ops:
        """Reads the rest of a layer, from "o" on."""
        return (
            Add("middle", INPUT, "o"),
            self.norm("y", "middle", self.names(layer, "ln2")),
            *self.feed_forward(layer),
            Add("output", "middle", "down"),
        )

    def add_layers(self, before: Ops = (), windowed: Container[int] = ()) -> list[LayerPart]:
        """Adds the parts of all layers, and lists them in the order in which they run."""
        listed: list[LayerPart] = []
        unfinished, last = before, None
        for layer in range(self.layer_count):
            writing, reading = self._halves(layer, is_windowed=layer in windowed)
            if unfinished or writing:
                ops = chained(unfinished, writing)
                listed.append(LayerPart(self.parts.add(self.width, ops), last if unfinished else None))
            if layer in windowed:
                listed.append(LayerPart(self.parts.add(self.width, reading), layer, is_windowed=True))
                unfinished = ()
            else:
                unfinished, last = reading, layer
        if unfinished:
            listed.append(LayerPart(self.parts.add(self.width, unfinished), last))
        return listed

    def add_norm(self, names: Names) -> int:
        return self.parts.add(self.width, (self.norm("normed", INPUT, names),))

    def _halves(self, layer: int, *, is_windowed: bool) -> tuple[Ops, Ops]:
        """Gives the block that writes a layer's cache, and the one that does the rest. With windows, that does all."""
        heads = self.heads
        # A part reads one cache while it fills the other for the next layer.
        cache = AttentionCache(f"kv.{layer % 2}", heads.kv_count, heads.size, heads.size, None)
        norm = self.norm("x", INPUT, self.names(layer, "ln1"))
        q, k, v = (
            self._rotated(self.project(layer, "q")),
            self._rotated(self.project(layer, "k")),
            self.project(layer, "v"),
        )
        out = self.linear("o", "attended", self.names(layer, "attn_out"), self.width, heads.widths[0])
        rest = *out, *self.after_attention(layer)
        if is_windowed:
            attention = Attention(
                "attended", q[-1].out, k[-1].out, v[-1].out, cache, heads.count, self.scale, causal=False
            )
            return (), (norm, *q, *k, *v, attention, *rest)
        attention = Attention("attended", q[-1].out, None, None, cache, heads.count, self.scale, causal=False)
        return (norm, *k, *v, WriteKv("written", INPUT, k[-1].out, v[-1].out, cache)), (norm, *q, attention, *rest)

    def _rotated(self, ops: Ops) -> Ops:
        if self.rotation is None:
            return ops
        return *ops, Rope(f"{ops[-1].out}_rope", ops[-1].out, self.rotation)


def run_layers(
    layers: Sequence[LayerPart], rows: Floats | LazyRows, places: Ints, windows: Sequence[int] = ()
) -> Generator[Pass, Floats, Floats]:
    """Runs some of the parts that `add_layers` listed, and gives the last one's result."""
    for each in layers:
        rows = yield Pass(each.part, rows, places, windows if each.is_windowed else ())
    return rows[:]


def plus(hidden: Floats, positions: Callable[[slice], Floats]) -> LazyRows:
    """Adds to each row the embedding of its position."""
    return LazyRows(len(hidden), lambda rows: hidden[rows] + positions(rows))


def read_activation(file: TowerFile, name: str | None, usual: Activation) -> Activation:
    if name is None:
        return usual
    if name not in ACTIVATIONS:
        raise file.unsupported(f"the activation {quote(name)}")
    return ACTIVATIONS[name]
