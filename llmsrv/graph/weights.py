"""Weights: references into mapped files, in the encoding that the file uses."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Origin:
    """Where a weight's bytes lie."""

    path: Path
    mapping: mmap.mmap
    offset: int


@dataclass(frozen=True, eq=False)
class Weight:
    name: str
    type: str  # GGUF's name for the encoding: "F32", "BF16", "Q4_K"...
    shape: tuple[int, ...]  # outermost first, so a matrix is (outputs, inputs)
    data: Bytes  # [rows, bytes per row], as stored
    origin: Origin | None = None
    row_order: Ints | None = None  # row i is stored row row_order[i]

    @classmethod
    def from_floats(cls, name: str, values: NDArray[np.floating]) -> "Weight":
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
        return cls(name, "F32", values.shape, rows.view(np.uint8))

    @property
    def rows(self) -> int:
        return len(self.data)

    @property
    def columns(self) -> int:
        return self.shape[-1]

    def chunks(self, row_multiple: int = 1) -> Iterator[tuple[int, Bytes]]:
        """Yield (first row, encoded rows), and unmap each chunk after use so that no weight is resident twice."""
        step = max(1, _CHUNK_BYTES // (self.data.shape[1] * row_multiple)) * row_multiple
        for first in range(0, self.rows, step):
            span = slice(first, first + step)
            yield first, self.data[span] if self.row_order is None else self.data[self.row_order[span]]
            self._release()

    def to_floats(self, rows: Ints | None = None) -> Floats:
        """The whole weight in its shape, or only the given rows."""
        if self.row_order is not None:
            encoded = self.data[self.row_order if rows is None else self.row_order[rows]]
        else:
            encoded = self.data if rows is None else self.data[rows]
        values = np.array(gguf.dequantize(encoded, gguf.GGMLQuantizationType[self.type]), np.float32)
        return values.reshape(self.shape) if rows is None else values

    def _release(self) -> None:
        if self.origin is not None:
            start = self.origin.offset - self.origin.offset % mmap.PAGESIZE
            self.origin.mapping.madvise(mmap.MADV_DONTNEED, start, self.origin.offset + self.data.nbytes - start)
