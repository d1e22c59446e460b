"""Fits adapters to a model's matrices, whose rows its family may have reordered or split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from llmsrv.formats.fields import Fields
from llmsrv.formats.files import BadFileError, quote
from llmsrv.graph import Graph, Linear, LowRank, Rows, Weight
from llmsrv.graph.passes import adapt
from llmsrv.models.adapters.files import MERGE_IT, AdapterFile, Pair
from llmsrv.models.adapters.row_order import gguf_rows
from llmsrv.models.checkpoint import StoredMatrix
from llmsrv.models.families.registry import family_module, find_family
from llmsrv.models.folder import text_tensors
from llmsrv.models.load import Model

_OUTPUT = ("output", "lm_head")
_ITS_OWN_MODEL = "give the model that it was trained on"
_MOST_FACTOR = 1e6


@dataclass(frozen=True)
class Adapted:
    graph: Graph
    digests: tuple[bytes, ...]  # of each adapter, by id


def with_adapters(model: Model, files: Sequence[AdapterFile]) -> Adapted:
    """Raises BadFileError for an adapter of which any part would be lost, or would not fit."""
    targets = _targets(model)
    digests = tuple(map(_digest, files))
    terms: dict[int, list[LowRank]] = defaultdict(list)
    # In the order of the digests, so that no bit depends on the order of the flags.
    for number in sorted(range(len(files)), key=digests.__getitem__):
        for op, pair in _fitted(model, files[number], targets):
            terms[id(op)].append(LowRank(number, *pair))
    return Adapted(adapt(model.graph, lambda op: terms[id(op)]), digests)


def _targets(model: Model) -> dict[StoredMatrix, list[Linear]]:
    """Gives the Linears that are cut from each stored matrix."""
    graph, targets = model.graph, defaultdict[StoredMatrix, list[Linear]](list)
    tables = {op.table.name for op in graph.ops() if isinstance(op, Rows)}
    for op in graph.ops():
        if not isinstance(op, Linear) or not (stored := model.matrices.get(op.weight.name)):
            continue
        if op is graph.logits:
            if model.writes_text and not model.ranker:  # others do not compute it
                targets[stored._replace(names=_OUTPUT)].append(op)  # which tied embeddings lack
        elif op.weight.name not in tables:
            targets[stored].append(op)
    return targets


def _fitted(model: Model, file: AdapterFile, targets: dict[StoredMatrix, list[Linear]]) -> list[tuple[Linear, Pair]]:
    _check_family(model, file)
    side = 0 if file.is_gguf else 1
    by_name = {stored.names[side]: stored for stored in targets}
    fitted = []
    for name, pair in file.pairs.items():
        usual = name if file.is_gguf else next(iter(text_tensors({f"{name}.": pair.a})), "").removesuffix(".")
        if not usual and not pair.b.to_floats().any():
            continue  # training on text alone leaves a vision tower's part at zero
        if usual not in by_name:
            is_known = not usual or any(usual == each.names[side] for each in model.matrices.values())
            raise _no_target(model, file, name, is_known=is_known or "_exps" in usual or ".experts" in usual)
        stored = by_name[usual]
        inputs = targets[stored][0].weight.columns
        if (pair.b.rows, pair.a.columns) != (stored.size // inputs, inputs):
            shapes = f"{pair.b.rows} x {pair.a.columns} there, and {stored.size // inputs} x {inputs} in {model.name}"
            raise BadFileError(
                file.path, f"this adapter is for another model: {quote(name)} is {shapes}", _ITS_OWN_MODEL
            )
        b = pair.b if file.is_gguf == model.is_gguf else _in_the_models_order(model, file, name, stored, pair.b)
        for op in targets[stored]:
            order = op.weight.row_order
            fitted.append((op, pair._replace(b=b if order is None else b.take(order))))
    return fitted


def _check_family(model: Model, file: AdapterFile) -> None:
    if not file.is_gguf:
        return
    if model.is_gguf:
        fits = file.architecture == model.family
    else:
        described = Fields(file.path, {"general.architecture": file.architecture})
        fits = family_module(find_family(described, is_gguf=True)[1]) == model.family_module
    if not fits:
        cause = f"this adapter is for another model: its family is {quote(file.architecture)}"
        raise BadFileError(file.path, f"{cause}, and that of {model.name} is {quote(model.family)}", _ITS_OWN_MODEL)


def _no_target(model: Model, file: AdapterFile, name: str, *, is_known: bool) -> BadFileError:
    if is_known:
        return BadFileError(
            file.path, f"llmsrv cannot adapt {quote(name)}, only plain linear layers for text", MERGE_IT
        )
    hint = _ITS_OWN_MODEL if file.is_gguf == model.is_gguf else f"{_ITS_OWN_MODEL}, in the adapter's format"
    return BadFileError(file.path, f"this adapter is for another model: {model.name} has no {quote(name)}", hint)


def _in_the_models_order(model: Model, file: AdapterFile, name: str, stored: StoredMatrix, b: Weight) -> Weight:
    order = gguf_rows(model.family_module, stored.names[0], b.rows, lambda: model.graph.caches[0].key_size)
    if order is None:
        cause = f"GGUF files may order {quote(name)} differently from folders, in a way that llmsrv does not know"
        raise BadFileError(file.path, cause, "give the model and the adapter both as GGUF, or both as folders")
    return b.take(order if file.is_gguf else np.argsort(order).astype(np.int32))


def _digest(file: AdapterFile) -> bytes:
    """Digests all that bears on the results, and refuses numbers that would spoil them."""
    digest = xxhash.xxh3_128()
    for name, (a, b, factor) in sorted(file.pairs.items()):
        values = a.to_floats(), b.to_floats()
        if not abs(factor) <= _MOST_FACTOR or not all(np.isfinite(each).all() for each in values):
            raise BadFileError(
                file.path, f"{quote(name)} or its alpha is not a finite number", "train or convert it again"
            )
        digest.update(repr((name, a.shape, b.shape, b.type, factor)).encode())
        for each in values:
            digest.update(each.data)
    return digest.digest()
