"""The NumPy backend's hashed n-gram embeddings."""

from functools import reduce
from operator import xor

import numpy as np

from llmsrv.backend.batch import Batch
from llmsrv.backend.reference.caches import RecurrentStates
from llmsrv.graph import NgramRows, RootedDots, Weight
from llmsrv.graph.ngrams import LEAST_DOT
from llmsrv.graph.weights import Floats


def ngram_rows(op: NgramRows, states: RecurrentStates, batch: Batch) -> Floats:
    def advance(state: Floats, row: int) -> Floats:
        token = int(batch.tokens[row])
        tokens = [token, *(int(held) - 1 if held else op.boundary for held in state)]
        terms = [each * multiplier % 2**64 for each, multiplier in zip(tokens, op.multipliers, strict=True)]
        state[:] = 0 if token == op.boundary else [token + 1, *state[:-1]]
        heads = zip(op.lengths, op.sizes, op.offsets, strict=True)
        return np.concatenate([_row(op.table, reduce(xor, terms[:n]) % size + offset) for n, size, offset in heads])

    return states.scan(batch, advance)


def _row(table: tuple[Weight, ...], index: int) -> Floats:
    for part in table:
        if index < part.rows:
            return part.to_floats(slice(index, index + 1)).ravel()
        index -= part.rows
    raise ValueError("a head lies outside its table")


def rooted_dots(op: RootedDots, a: Floats, b: Floats) -> Floats:
    size = a.shape[1] // op.heads
    dots = (a * b).reshape(len(a), op.heads, size).sum(axis=2) * np.float32(size**-0.5)
    return np.asarray(np.sign(dots) * np.sqrt(np.maximum(np.abs(dots), LEAST_DOT)), np.float32)
