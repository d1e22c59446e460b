"""Gemma 4's two projectors: gemma4v, which has a tower, and gemma4uv, which gives the decoder bare patches."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from llmsrv.formats.files import BadFileError
from llmsrv.graph import INPUT, Add, Bytes, Clamp, Floats, Ints, Linear, Norm, Ops, Rotation, Scale, Weight
from llmsrv.graph.tower import LazyRows, Pass, Passes
from llmsrv.media.processor import ImageProcessor
from llmsrv.models.checkpoint import NOT_THIS_FAMILY, Names, outputs_of, reworked
from llmsrv.models.towers.encoder import Encoder
from llmsrv.models.towers.file import TowerFile
from llmsrv.models.towers.parts import Parts
from llmsrv.models.towers.patches import Patching, read_patching
from llmsrv.models.towers.vit import X_AXIS, Y_AXIS, Vit, plus, run_layers

_LAYER_NORM_EPSILON = 1e-5  # torch's default


class Gemma4Vit(Vit):
    layer_prefix = "tower.encoder.layers"
    modules: ClassVar[Mapping[str, str]] = (
        {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
        | {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
        | {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
        | {"ln1": "input_layernorm", "attn_out": "self_attn.o_proj", "attn_post_norm": "post_attention_layernorm"}
        | {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"}
    )
    activation_key = "hidden_activation"

    def __init__(self, file: TowerFile) -> None:
        super().__init__(file, "gelu_tanh")
        self.scale = 1

    def read_epsilon(self) -> float:
        return _read_epsilon(self.file)

    def read_rotation(self) -> Rotation:
        frequencies = self.frequencies(100, self.heads.size // 4)
        return self.axial({X_AXIS: frequencies, Y_AXIS: frequencies})

    def inner_size(self, up: Names) -> int:
        return super().inner_size(_matrix(up))

    def linear(self, out: str, x: str, names: Names, outputs: int, inputs: int) -> Ops:
        """Reads a Linear, whose input and output are clamped if the file has limits for them."""
        before, after = self._limits(names, "input"), self._limits(names, "output")
        ops: Ops = (Clamp(f"{out}_input", x, *before),) if before else ()
        linear = self.file.linear(out, ops[0].out if ops else x, _matrix(names), outputs, inputs)
        if not after:
            return *ops, linear
        return *ops, replace(linear, out=f"{out}_unclamped"), Clamp(out, f"{out}_unclamped", *after)

    def _limits(self, names: Names, end: str) -> tuple[float, float] | None:
        def limit(part: str, absent: float) -> float:
            if not self.file.has(names, part):
                return absent
            return float(self.file.floats(names, *self.file.pick([1], []), part=part).to_floats().item())

        low, high = limit(f"{end}_min", -math.inf), limit(f"{end}_max", math.inf)
        if not low <= high:
            cause = f"{self.file.pick(*names)} has its {end} clamped between {low} and {high}"
            raise BadFileError(self.file.path, cause, NOT_THIS_FAMILY)
        return None if (low, high) == (-math.inf, math.inf) else (low, high)

    def project(self, layer: int, which: str) -> Ops:
        """Adds the norm of each head. The middle quarters of a head of q or k swap, since Rope pairs its halves."""
        ops, size = super().project(layer, which), self.heads.size
        if which == "v":
            return *ops, _plain_norm("v_normed", "v", size, self.epsilon)
        swapped = np.arange(size, dtype=np.int32).reshape(4, -1)[[0, 2, 1, 3]].ravel()

        def reordered(op: Linear) -> Linear:
            return outputs_of(
                op, op.out, np.add.outer(np.arange(0, op.weight.rows, size, dtype=np.int32), swapped).ravel()
            )

        norm = self.norm(f"{which}_normed", which, self.names(layer, f"attn_{which}_norm"), size)
        norm = replace(norm, weight=reworked(norm.weight, size, lambda values: values[swapped]))
        return *(reordered(op) if isinstance(op, Linear) else op for op in ops), norm

    def after_attention(self, layer: int) -> Ops:
        scalar = f"v.blk.{layer}.out_scale.weight", f"{self.layer_prefix}.{layer}.layer_scalar"
        ops = (
            self.norm("o_normed", "o", self.names(layer, "attn_post_norm")),
            Add("middle", INPUT, "o_normed"),
            self.norm("y", "middle", self.names(layer, "ln2")),
            *self.feed_forward(layer),
            self.norm("fed", "down", self.names(layer, "ffn_post_norm")),
            Add("output", "middle", "fed"),
        )
        if self.file.has(scalar, ""):
            return *ops, Scale("scaled", "output", self.file.vector(scalar, 1, ""))
        return ops


def build(file: TowerFile) -> Encoder:
    model = Gemma4Vit(file)
    width, plain = model.width, _read_patching(file, model.patch, _read_merge(file))
    # The tower itself moves pixels from [0, 1] to [-1, 1].
    gains, offsets = tuple(2 * each for each in plain.gains), tuple(2 * each - 1 for each in plain.offsets)
    patching = replace(plain, gains=gains, offsets=offsets)
    names = "v.patch_embd", "tower.patch_embedder.input_proj"
    kernel = file.kernel(names, width, model.patch) if file.is_gguf else file.weight(names, width, patching.row_width)
    names = "v.position_embd.weight", "tower.patch_embedder.position_embedding_table"
    table = file.pick(file.stored, file.floats)(names, 2, None, width, part="")
    spellings = [(f"v.std_{name}", f"tower.std_{name}") for name in ("bias", "scale")]
    standards = [file.vector(each, width, "") for each in spellings] if file.has(spellings[0], "") else []
    mean, scale = [each.to_floats() for each in standards] or (np.float32(0), np.float32(1))
    embed = model.parts.add(patching.row_width, (Linear("embedded", INPUT, kernel),))
    layers = model.add_layers()
    project = model.parts.add(width, _projection(file, INPUT, width))

    def encode(pixels: Bytes) -> Passes:
        places = patching.places(pixels)
        hidden = yield Pass(embed, patching.cut(pixels, places))
        hidden = yield from run_layers(layers, plus(hidden, _positions(table, places, table.rows // 2, 1)), places)
        pooled = patching.pooled(hidden)
        return (yield Pass(project, LazyRows(len(pooled), lambda rows: (pooled[rows] * width**0.5 - mean) * scale)))

    graph, longest_row = model.parts.graph(width), table.rows // 2 // patching.merge
    processor = _processor(file, patching, longest_row)
    return Encoder(graph, encode, patching, processor, (table, *standards), longest_row=longest_row)


def build_unified(file: TowerFile) -> Encoder:
    width = file.count("embedding_length", "mm_embed_dim")
    patching = _read_patching(file, file.count("patch_size", "patch_size") * _read_merge(file), 1)

    def norm(out: str, x: str, number: int, hugging_face: str, size: int) -> Norm:
        return file.layer_norm(out, x, (f"v.patch_norm.{number}", f"tower.{hugging_face}"), size, _LAYER_NORM_EPSILON)

    parts = Parts()
    ops = (
        norm("normed", INPUT, 1, "patch_ln1", patching.row_width),
        file.linear("dense", "normed", ("v.patch_embd", "tower.patch_dense"), width, patching.row_width),
        norm("embedded", "dense", 2, "patch_ln2", width),
    )
    embed = parts.add(patching.row_width, ops)
    project = parts.add(width, (norm("placed", INPUT, 3, "pos_norm", width), *_projection(file, "placed", width)))
    names = "v.position_embd.weight", "tower.pos_embedding"
    table = file.stored(names, 2, None, width, part="") if file.is_gguf else file.floats(names, None, 2, width, part="")
    strides = file.pick((table.rows // 2, 1), (1, 2))

    def encode(pixels: Bytes) -> Passes:
        places = patching.places(pixels)
        hidden = yield Pass(embed, patching.cut(pixels, places))
        return (yield Pass(project, plus(hidden, _positions(table, places, *strides))))

    processor = _processor(file, patching, table.rows // 2)
    return Encoder(parts.graph(width), encode, patching, processor, (table,), longest_row=table.rows // 2)


def _matrix(names: Names) -> Names:
    """Gives the names of a clamped Linear's own matrix."""
    return names[0], f"{names[1]}.linear"


def _read_epsilon(file: TowerFile) -> float:
    return file.positive("attention.layer_norm_epsilon", "rms_norm_eps", 1e-6)


def _read_merge(file: TowerFile) -> int:
    return file.count("projector.scale_factor", "pooling_kernel_size", 3)


def _read_patching(file: TowerFile, side: int, merge: int) -> Patching:
    """Reads it, and notes that the converter has moved the channels to the front."""
    return replace(read_patching(file, side, merge, (0, 0, 0), (1, 1, 1)), channels_first=file.is_gguf)


def _processor(file: TowerFile, patching: Patching, longest_row: int) -> ImageProcessor:
    most = file.processor.count("max_soft_tokens", max(min(280, longest_row), 1))
    return ImageProcessor(file.family, patching.token_side, max_tokens=most)


def _plain_norm(out: str, x: str, size: int, epsilon: float) -> Norm:
    return Norm(out, x, Weight.from_floats("ones", np.ones(size)), epsilon)


def _projection(file: TowerFile, x: str, width: int) -> Ops:
    weight = file.weight(("mm.input_projection", "embed_vision.embedding_projection"), None, width)
    return _plain_norm("unit", x, width, _read_epsilon(file)), Linear("projected", "unit", weight)


def _positions(table: Weight, places: Ints, first_y: int, stride: int) -> Callable[[slice], Floats]:
    """Sums two rows of a table, in which x starts at row 0 and y at `first_y`."""
    y, x = places.T * stride
    return lambda rows: table.to_floats(x[rows]) + table.to_floats(first_y + y[rows])
