"""SigLIP, which reads square tiles of one size, and its two projectors: idefics3 (SmolVLM) and gemma3."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

from llmsrv.graph import FLOAT_TYPES, INPUT, Bytes, Floats, Linear, Ops, Weight
from llmsrv.graph.tower import LazyRows, Pass, Passes
from llmsrv.media.processor import ImageProcessor
from llmsrv.models.checkpoint import reworked, transposed
from llmsrv.models.towers.encoder import Encoder
from llmsrv.models.towers.file import TowerFile
from llmsrv.models.towers.patches import HALVES, Patching, read_patching
from llmsrv.models.towers.vit import Vit, plus, run_layers

_PATCHES = "v.patch_embd", "tower.embeddings.patch_embedding"
_POSITIONS = "v.position_embd", "tower.embeddings.position_embedding"


class Siglip(Vit):
    layer_prefix = "tower.encoder.layers"
    modules: ClassVar[Mapping[str, str]] = {
        f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")
    } | {
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }
    has_layer_norms = True

    def __init__(self, file: TowerFile) -> None:
        super().__init__(file, "gelu_tanh")
        self.tile_side = file.count("image_size", "image_size")
        self.patches_a_side = self.tile_side // self.patch
        file.ignore(r"tower\.head\..*")  # pools an image for contrastive training

    def encoder(
        self, merge: int, gather: Callable[[Patching, Floats], Floats | LazyRows], head_width: int, head: Ops
    ) -> Encoder:
        """Ends the tower with `head`, whose input `gather` makes from the patches of each token."""
        file = self.file
        if not merge or self.tile_side % (self.patch * merge):
            raise file.unsupported(f"a tile of {self.tile_side} pixels with tokens of {self.patch * merge}")
        patching = read_patching(file, self.patch, merge, HALVES, HALVES)
        kernel, bias = file.kernel(_PATCHES, self.width, self.patch), file.vector(_PATCHES, self.width, "bias")
        table = file.unpacked(_POSITIONS, self.patches_a_side**2, self.width)
        embed = self.parts.add(patching.row_width, (Linear("embedded", INPUT, kernel, bias),))
        layers = self.add_layers()
        norm = self.add_norm(("v.post_ln", "tower.post_layernorm"))
        project = self.parts.add(head_width, head)
        side = self.patches_a_side

        def encode(pixels: Bytes) -> Passes:
            places = patching.places(pixels)
            numbers = places[:, 0] * side + places[:, 1]
            hidden = yield Pass(embed, patching.cut(pixels, places))
            hidden = yield from run_layers(layers, plus(hidden, lambda rows: table.to_floats(numbers[rows])), places)
            hidden = yield Pass(norm, hidden)
            return (yield Pass(project, gather(patching, hidden)))

        processor = ImageProcessor(file.family, patching.token_side, tile_side=self.tile_side)
        return Encoder(self.parts.graph(self.width), encode, patching, processor, (table,))


def build_idefics3(file: TowerFile) -> Encoder:
    model = Siglip(file)
    merge = file.outer.count(file.key("projector.scale_factor", "scale_factor"), 2)
    inputs = model.width * merge**2
    weight = file.weight(("mm.model.fc", "connector.modality_projection.proj"), None, inputs)
    encoder = model.encoder(merge, Patching.merged, inputs, (Linear("projected", INPUT, weight),))
    return encoder._replace(processor=replace(encoder.processor, longest_side=_longest_side(file, model.tile_side)))


def _longest_side(file: TowerFile, tile_side: int) -> int:
    """Reads the size to which an image is brought before it is cut into tiles, or gives 0 if it is not cut."""
    if file.is_gguf:
        return file.count_or_zero("preproc_image_size", "")
    settings = file.processor
    file.expect_in(settings.section("max_image_size"), "longest_edge", tile_side)
    if not settings.get("do_image_splitting", bool, True):
        return 0
    return settings.section("size").count("longest_edge", 4 * tile_side)


def build_gemma3(file: TowerFile) -> Encoder:
    model = Siglip(file)
    file.expect_in(file.processor, "do_pan_and_scan", False)
    norm = file.norm(
        "normed", INPUT, ("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm"), model.width, model.epsilon
    )
    if file.is_gguf:
        merge = file.count("projector.scale_factor", "", 4)
    else:
        merge = model.patches_a_side // math.isqrt(file.outer.count("mm_tokens_per_image", 256))
        norm = replace(norm, weight=reworked(norm.weight, model.width, lambda values: values + 1))
    names = "mm.input_projection.weight", "multi_modal_projector.mm_input_projection_weight"
    stored = file.pick(file.stored, file.floats)(names, model.width, None, part="")
    if stored.type not in FLOAT_TYPES:  # its blocks run the wrong way
        stored = Weight.from_floats(stored.name, stored.to_floats())
    return model.encoder(merge, Patching.pooled, model.width, (norm, Linear("projected", "normed", transposed(stored))))
