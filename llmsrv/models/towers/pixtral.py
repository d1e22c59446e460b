"""pixtral: the tower of Pixtral, Mistral Small 3.1 and Ministral 3, which ends each row of tokens with a marker."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from llmsrv.graph import INPUT, Act, Bytes, Floats, Linear, Ops, Rotation
from llmsrv.graph.tower import LazyRows, Pass, Passes
from llmsrv.media.processor import ImageProcessor
from llmsrv.models.checkpoint import outputs_of
from llmsrv.models.rope import halves_from_pairs
from llmsrv.models.towers.encoder import Encoder
from llmsrv.models.towers.file import TowerFile
from llmsrv.models.towers.patches import CLIP_DEVIATION, CLIP_MEAN, read_patching
from llmsrv.models.towers.vit import X_AXIS, Y_AXIS, Vit, read_activation, run_layers

BREAK_TOKEN = "[IMG_BREAK]"
# A folder has no such tensor, nor have some converters' files. The loader then supplies the decoder's own embedding.
BREAK_TENSOR = "v.token_embd.img_break", "tower.img_break"

_MERGER = "mm.patch_merger", "multi_modal_projector.patch_merger.merging_layer"


class PixtralVit(Vit):
    layer_prefix = "tower.transformer.layers"
    modules: ClassVar[Mapping[str, str]] = (
        {f"attn_{name}": f"attention.{name}_proj" for name in "qkv"}
        | {f"ffn_{name}": f"feed_forward.{name}_proj" for name in ("gate", "up", "down")}
        | {"ln1": "attention_norm", "attn_out": "attention.o_proj", "ln2": "ffn_norm"}
    )

    def read_epsilon(self) -> float:
        return self.file.positive("attention.layer_norm_epsilon", "", 1e-5)

    def read_rotation(self) -> Rotation:
        frequencies = self.frequencies(10000, self.heads.size // 2)
        return self.axial({Y_AXIS: frequencies[0::2], X_AXIS: frequencies[1::2]})

    def project(self, layer: int, which: str) -> Ops:
        """Undoes how GGUF puts the two dimensions that turn together side by side."""
        (linear,) = super().project(layer, which)
        assert isinstance(linear, Linear) and self.rotation
        if which == "v" or not self.file.is_gguf:
            return (linear,)
        return (outputs_of(linear, which, halves_from_pairs(self.rotation, linear.weight.rows // self.heads.size)),)

    def projection(self, x: str) -> Ops:
        file, first, second = self.file, *((f"mm.{n}", f"multi_modal_projector.linear_{n}") for n in (1, 2))
        size = file.stored(first, None, self.width).rows
        activation = read_activation(file, file.outer.optional("projector_hidden_act", str), "gelu")
        return (
            file.linear("up", x, first, size, self.width),
            Act("opened", "up", None, activation),
            file.linear("projected", "opened", second, size, size),
        )


def build(file: TowerFile) -> Encoder:
    model = PixtralVit(file, "gelu" if file.settings.get("clip.use_gelu", bool, not file.is_gguf) else "silu")
    file.expect_in(file.outer, "vision_feature_layer", -1)
    file.expect_in(file.outer, "vision_feature_select_strategy", "full")
    width, merges = model.width, file.has(_MERGER)
    merge = file.outer.count(file.key("spatial_merge_size", "spatial_merge_size"), 2) if merges else 1
    patching = read_patching(file, model.patch, merge, CLIP_MEAN, CLIP_DEVIATION)
    kernel = file.kernel(("v.patch_embd", "tower.patch_conv"), width, model.patch)
    embed = model.parts.add(patching.row_width, (Linear("embedded", INPUT, kernel),))
    layers = model.add_layers((model.norm("normed", INPUT, ("v.pre_ln", "tower.ln_pre")),))
    norm: int | None = None
    head: Ops = ()
    if merges:
        epsilon = file.outer.section("text_config").positive("rms_norm_eps", model.epsilon)
        names = "mm.input_norm", "multi_modal_projector.norm"
        norm = model.parts.add(width, (file.norm("normed", INPUT, names, width, epsilon),))
        head = (file.linear("merged", INPUT, _MERGER, width, width * merge**2),)
    head += model.projection("merged" if merges else INPUT)
    project = model.parts.add(width * merge**2, head)
    marker = file.floats(BREAK_TENSOR, head[-1].width({}), part="")

    def encode(pixels: Bytes) -> Passes:
        places = patching.places(pixels)
        hidden = yield Pass(embed, patching.cut(pixels, places))
        hidden = yield from run_layers(layers, hidden, places)
        if norm is not None:
            hidden = yield Pass(norm, hidden)
        tokens = hidden.reshape(-1, merge**2, width).transpose(0, 2, 1)  # the merger wants the patches innermost
        projected = yield Pass(project, LazyRows(len(tokens), lambda rows: tokens[rows].reshape(-1, width * merge**2)))
        return _with_breaks(projected, patching.token_grid(pixels), marker.to_floats())

    longest = file.processor.section("size").count("longest_edge", file.count("image_size", "image_size"))
    most = math.ceil(longest / patching.token_side) ** 2
    processor = ImageProcessor(file.family, patching.token_side, longest_side=longest, max_tokens=most)
    return Encoder(model.parts.graph(width), encode, patching, processor, (marker,))


def _with_breaks(tokens: Floats, grid: tuple[int, int], marker: Floats) -> Floats:
    """Puts the marker after each row of tokens but the last, where the prompt has [IMG_END]."""
    rows, columns = grid
    lines = np.empty((rows, columns + 1, len(marker)), np.float32)
    lines[:, :-1], lines[:, -1] = tokens.reshape(rows, columns, -1), marker
    return lines.reshape(-1, len(marker))[:-1]
