"""Writes a GGUF file one tensor at a time, so that a large model need not fit in memory."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

TensorInfo = tuple[str, str, tuple[int, ...]]  # name, type and shape
Shapes = dict[str, tuple[int, ...]]
Layout = tuple[str, dict[str, Any], Shapes]  # the family, its GGUF keys, and its tensors


def write_model(
    path: Path, family: str, metadata: dict[str, Any], tensors: Sequence[TensorInfo], data: Iterable[np.ndarray]
) -> None:
    """Writes the file whole or not at all. `data` has each tensor's encoded values, in the order of `tensors`."""
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, family)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, type_name, shape in tensors:
        encoding = gguf.GGMLQuantizationType[type_name]
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, encoding)))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, encoding)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in data:
        writer.write_tensor_data(values)
    writer.close()
    partial.replace(path)
