"""qwen3vl_merger: the tower of Qwen3-VL and Qwen3.5, with a resized table of positions and deepstack."""

import math
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np

from llmsrv.graph import INPUT, Bytes, Columns, Floats, Ints, Join, Ops, Weight
from llmsrv.graph.tower import LazyRows, Pass, Passes
from llmsrv.models.checkpoint import Names
from llmsrv.models.towers.encoder import Encoder
from llmsrv.models.towers.file import TowerFile
from llmsrv.models.towers.patches import HALVES, read_patching
from llmsrv.models.towers.qwen import QwenVit
from llmsrv.models.towers.vit import plus, run_layers


class Qwen3Vit(QwenVit):
    modules: ClassVar[Mapping[str, str]] = {
        "ln1": "norm1",
        "ln2": "norm2",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }
    has_layer_norms = True

    def deepstack_layers(self) -> list[int]:
        """Lists the layers whose results the decoder's first layers get too, in the decoder's order."""
        file, key = self.file, self.file.key("is_deepstack_layers", "deepstack_visual_indexes")
        if file.is_gguf:
            layers = [layer for layer, is_one in enumerate(file.settings.get(key, list[bool], [])) if is_one]
        else:
            layers = file.settings.get(key, list[int], [])
        if layers != sorted(set(layers)) or not all(0 <= layer < self.layer_count for layer in layers):
            raise file.settings.wrong(key, f"some of the {self.layer_count} layers, in order")
        return layers

    def add_deepstack(self, number: int, layer: int) -> int:
        def names(gguf: str, hugging_face: str) -> Names:
            return f"v.deepstack.{layer}.{gguf}", f"tower.deepstack_merger_list.{number}.{hugging_face}"

        norm = self.norm("normed", INPUT, names("norm", "norm"), self.merged_width)
        ops = norm, *self.merger("normed", names("fc1", "linear_fc1"), names("fc2", "linear_fc2"))
        return self.parts.add(self.merged_width, ops)

    def add_last_part(self, deepstack_count: int) -> int:
        """Adds the main merger, which takes the deepstack embeddings after its own input, and passes them on."""
        names = ("mm.0", "tower.merger.linear_fc1"), ("mm.2", "tower.merger.linear_fc2")
        if not deepstack_count:
            return self.parts.add(self.merged_width, self.merger(INPUT, *names))
        others = deepstack_count * self.file.stored(names[1], None, None).rows
        ops: Ops = (
            Columns("patches", INPUT, 0, self.merged_width),
            *self.merger("patches", *names),
            Columns("deepstack", INPUT, self.merged_width, others),
            Join("joined", "merged", "deepstack"),
        )
        return self.parts.add(self.merged_width + others, ops)


def build(file: TowerFile) -> Encoder:
    model = Qwen3Vit(file, "gelu_tanh")
    patching = read_patching(file, model.patch, model.merge, HALVES, HALVES)
    table = file.unpacked(("v.position_embd", "tower.pos_embed"), None, model.width)
    if math.isqrt(table.rows) ** 2 != table.rows:
        raise file.unsupported(f"a table of {table.rows} positions, which is no square,")
    embed = model.add_embedding()
    layers = model.add_layers()
    deepstack = {layer: model.add_deepstack(number, layer) for number, layer in enumerate(model.deepstack_layers())}
    norm = model.add_norm(("v.post_ln", "tower.merger.norm"))
    last = model.add_last_part(len(deepstack))
    graph = model.parts.graph(model.width)
    if len({width for part in deepstack.values() for width in graph.part(part).outputs.values()}) > 1:
        raise file.unsupported("deepstack of several widths")

    def encode(pixels: Bytes) -> Passes:
        places = patching.places(pixels)
        hidden = yield Pass(embed, patching.cut(pixels, places))
        rows: Floats | LazyRows = plus(hidden, _stretched(table, places))
        stack = []
        for each in layers:
            rows = hidden = yield from run_layers([each], rows, places)
            if each.finishes in deepstack:
                stack.append((yield Pass(deepstack[each.finishes], patching.merged(hidden))))
        inputs = patching.merged((yield Pass(norm, hidden))), *stack
        return (yield Pass(last, LazyRows(len(inputs[0]), lambda rows: np.hstack([each[rows] for each in inputs]))))

    return Encoder(graph, encode, patching, model.processor(patching, 64), (table,), tuple(deepstack))


def _stretched(table: Weight, places: Ints) -> Callable[[slice], Floats]:
    """Interpolates a square table of positions linearly, so that its corners lie on those of the image."""
    side = math.isqrt(table.rows)
    exact = places * (side - 1) / np.maximum(places.max(axis=0), 1)
    before = exact.astype(np.int32)
    after = np.minimum(before + 1, side - 1)
    shares = (exact - before).astype(np.float32)

    def make(rows: slice) -> Floats:
        left, right = before[rows, 1], after[rows, 1]
        upper, lower = (
            _between(table.to_floats(first + left), table.to_floats(first + right), shares[rows, 1:])
            for first in (before[rows, 0] * side, after[rows, 0] * side)
        )
        return _between(upper, lower, shares[rows, :1])

    return make


def _between(start: Floats, end: Floats, share: Floats) -> Floats:
    mixed: Floats = start + share * (end - start)
    return mixed
