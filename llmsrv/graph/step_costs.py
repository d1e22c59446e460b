"""Counts the bytes that a step reads, and its multiply-adds."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from llmsrv.graph.caches import CacheKind
from llmsrv.graph.graph import weights_of
from llmsrv.graph.ngrams import NgramRows
from llmsrv.graph.ops import ExpertFfn, Op, Route, Rows


class Cost(NamedTuple):
    op: Op
    read_bytes: int
    products: int


def weight_costs(ops: Iterable[Op], rows: int = 1) -> Iterator[Cost]:
    """Gives what each op's weights cost on so many rows.

    Experts are taken to be chosen evenly. Tables are left out, since a row reads next to nothing of one.
    """
    used = 0
    for op in ops:
        if isinstance(op, Rows | NgramRows):
            continue
        if isinstance(op, Route):
            used = op.used
        if isinstance(op, ExpertFfn):
            weights, count = [affine.weight for affine in op.experts[0].affines], len(op.experts)
            reads, uses = count * (1 - (1 - used / count) ** rows), rows * used
        else:
            weights, reads, uses = list(weights_of(op)), 1, rows
        products = sum(weight.rows * weight.columns for weight in weights if len(weight.shape) == 2)
        yield Cost(op, round(reads * sum(weight.nbytes for weight in weights)), uses * products)


def cache_bytes(cell_bytes: Sequence[int], depth: int, window: int) -> int:
    """Counts for one stream that has `depth` tokens cached. A recurrent state is both read and written."""
    attended = cell_bytes[CacheKind.FULL] * depth + cell_bytes[CacheKind.WINDOW] * min(depth, window)
    return attended + 2 * cell_bytes[CacheKind.STATE]
