"""qwen2.5vl_merger: the tower of Qwen2.5-VL, most of whose layers attend within square windows."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from llmsrv.graph import INPUT, Bytes
from llmsrv.graph.tower import LazyRows, Pass, Passes
from llmsrv.models.towers.encoder import Encoder
from llmsrv.models.towers.file import TowerFile
from llmsrv.models.towers.patches import CLIP_DEVIATION, CLIP_MEAN, read_patching
from llmsrv.models.towers.qwen import QwenVit
from llmsrv.models.towers.vit import run_layers

_MOST_WINDOW_PATCHES = 512  # since one step takes a whole window


class Qwen25Vit(QwenVit):
    modules: ClassVar[Mapping[str, str]] = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")} | {
        "ln1": "norm1",
        "ln2": "norm2",
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
    }

    def windowed_layers(self) -> list[int]:
        layers = range(min(self.layer_count, 1 << 16))
        if self.file.is_gguf:
            period = self.file.count("n_wa_pattern", "")
            return [layer for layer in layers if (layer + 1) % period]
        whole = set(self.file.settings.get("fullatt_block_indexes", list[int], [7, 15, 23, 31]))
        return [layer for layer in layers if layer not in whole]


def build(file: TowerFile) -> Encoder:
    model = Qwen25Vit(file, "silu")
    patching = read_patching(file, model.patch, model.merge, CLIP_MEAN, CLIP_DEVIATION)
    window_side = file.count("window_size", "window_size", 112) // patching.token_side  # in tokens
    token_patches = patching.merge**2
    if not 0 < window_side**2 * token_patches <= _MOST_WINDOW_PATCHES:
        raise file.unsupported(f"a window of {window_side**2 * token_patches} patches")
    embed = model.add_embedding()
    layers = model.add_layers(windowed=model.windowed_layers())
    norm = model.add_norm(("v.post_ln", "tower.merger.ln_q"))
    merger = model.merger(INPUT, ("mm.0", "tower.merger.mlp.0"), ("mm.2", "tower.merger.mlp.2"))
    project = model.parts.add(model.merged_width, merger)

    def encode(pixels: Bytes) -> Passes:
        grid = patching.token_grid(pixels)
        window_y, window_x = np.indices(grid).reshape(2, -1) // window_side
        window_of_token = window_y * grid[1] + window_x
        order = np.argsort(window_of_token, kind="stable")
        windows = (np.unique(window_of_token, return_counts=True)[1] * token_patches).tolist()
        places = patching.places(pixels).reshape(-1, token_patches, 2)[order].reshape(-1, 2)
        hidden = yield Pass(embed, patching.cut(pixels, places))
        hidden = yield from run_layers(layers, hidden, places, windows)
        tokens, reading_order = patching.merged((yield Pass(norm, hidden))), np.argsort(order)
        return (yield Pass(project, LazyRows(len(tokens), lambda rows: tokens[reading_order[rows]])))

    graph = model.parts.graph(model.width)
    return Encoder(graph, encode, patching, model.processor(patching, 4), host_settings=(window_side,))
