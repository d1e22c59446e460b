"""What the builder of a projector gives."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from llmsrv.graph import Bytes, Graph, Weight
from llmsrv.graph.tower import Passes
from llmsrv.media.processor import ImageProcessor
from llmsrv.models.towers.patches import Patching


class Encoder(NamedTuple):
    graph: Graph  # its last part gives the embeddings
    encode: Callable[[Bytes], Passes]
    patching: Patching
    processor: ImageProcessor  # with the model's own limits, before the flags
    host_weights: tuple[Weight, ...] = ()  # as in Tower
    host_settings: tuple[object, ...] = ()  # as in Tower, but without the projector's type and `patching`
    longest_row: int = sys.maxsize  # in tokens, if a table of positions ends
