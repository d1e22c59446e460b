"""What the towers of Qwen2.5-VL and Qwen3-VL share: rope by y and x, any size of image, and an MLP that merges."""

import numpy as np

from llmsrv.graph import INPUT, Act, Linear, Ops, Rotation, Weight
from llmsrv.media.processor import ImageProcessor
from llmsrv.models.checkpoint import Names
from llmsrv.models.towers.patches import Patching
from llmsrv.models.towers.vit import X_AXIS, Y_AXIS, Vit

_PATCHES = "v.patch_embd", "tower.patch_embed.proj"

# The published processors allow 16,384 tokens, but attention over that many takes 16 times as long.
_USUAL_MOST_TOKENS = 4096


class QwenVit(Vit):
    layer_prefix = "tower.blocks"

    @property
    def merge(self) -> int:
        return self.file.count("spatial_merge_size", "spatial_merge_size", 2)

    @property
    def merged_width(self) -> int:
        return self.width * self.merge**2

    def read_epsilon(self) -> float:
        """Gives transformers' constant. The converter writes the text model's number in its place."""
        return 1e-6

    def read_rotation(self) -> Rotation:
        frequencies = self.frequencies(10000, self.heads.size // 4)
        return self.axial({Y_AXIS: frequencies, X_AXIS: frequencies})

    def add_embedding(self) -> int:
        """Adds the part that embeds patches. An image is a video of equal frames, so their kernels are summed."""
        file, shape = self.file, (3, self.patch, self.patch)
        if file.is_gguf:
            frames = [
                file.floats(_PATCHES, self.width, *shape, part=part).to_floats() for part in ("weight", "weight.1")
            ]
            summed = np.add(*frames)
        else:
            summed = file.floats(_PATCHES, self.width, 3, None, self.patch, self.patch).to_floats().sum(axis=2)
        kernel = Weight.from_floats("patch kernels", summed.reshape(self.width, -1))
        return self.parts.add(kernel.columns, (Linear("embedded", INPUT, kernel, file.bias(_PATCHES, self.width)),))

    def merger(self, x: str, first: Names, second: Names) -> Ops:
        """Reads the MLP that makes one token of its patches, and ends in "merged"."""
        inputs = self.merged_width
        return (
            self.file.linear("up", x, first, inputs, inputs),
            Act("opened", "up", None, "gelu"),
            self.file.linear("merged", "opened", second, self.file.stored(second, None, inputs).rows, inputs),
        )

    def processor(self, patching: Patching, usual_least_tokens: int) -> ImageProcessor:
        file, area = self.file, patching.token_side**2

        def tokens(end: str, edge: str, usual: int) -> int:
            in_size = file.processor.section("size").count(edge, usual * area)
            return max(1, file.processor.count(file.key(f"image_{end}_pixels", f"{end}_pixels"), in_size) // area)

        most = min(tokens("max", "longest_edge", _USUAL_MOST_TOKENS), _USUAL_MOST_TOKENS)
        least = min(tokens("min", "shortest_edge", usual_least_tokens), most)
        return ImageProcessor(file.family, patching.token_side, min_tokens=least, max_tokens=most)
