"""Turns an entry of a file's tensor table into a Weight."""

import math

import gguf
import numpy as np

from llmsrv.formats.files import BadFileError, quote
from llmsrv.graph import Origin, Weight


def map_weight(name: str, kind: gguf.GGMLQuantizationType, shape: tuple[int, ...], origin: Origin) -> Weight:
    """Makes a Weight that is a view of the mapped file, and touches none of its pages."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    *outer, columns = shape or (1,)
    if 0 in shape or columns % block:
        raise BadFileError(origin.path, f"tensor {quote(name)} has shape {quote(shape)}, which {kind.name} cannot hold")
    rows, row_bytes = math.prod(outer), columns // block * block_bytes
    if origin.offset + rows * row_bytes > len(origin.mapping):
        cause = f"the file is cut short: its {len(origin.mapping):,} bytes end before tensor {quote(name)} does"
        raise BadFileError(origin.path, cause)
    data = np.frombuffer(origin.mapping, np.uint8, rows * row_bytes, origin.offset)
    return Weight(name, kind.name, shape, data.reshape(rows, row_bytes), origin)
