"""Cuts a graph into segments, which may run on different devices. Each takes what the one before it gives."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from llmsrv.graph.graph import Graph, Port, widths_in
from llmsrv.graph.ops import INPUT


class Cut(NamedTuple):
    """Names the place before one op of one layer. The place before the head is `Cut(len(graph.layers))`."""

    layer: int
    op: int = 0


def cut(graph: Graph, places: Iterable[Cut]) -> list[Graph]:
    """Gives the segments in order. Raises ValueError for a place that does not exist, or that parts a cache's ops."""
    segments = [graph]
    for place in sorted(set(places), reverse=True):  # last first, so that the others' numbers stay true
        segments[:1] = _split(segments[0], place)
    for segment in segments:
        segment.check_caches()
    return segments


def _split(graph: Graph, place: Cut) -> tuple[Graph, Graph]:
    number, layers = place.layer, graph.layers
    if not _exists(graph, place):
        raise ValueError(f"the graph has no place to cut before op {place.op} of layer {number}")
    before, after = layers[:number], layers[number:]
    ports: tuple[Port, ...] = ()
    if place.op:
        ports = _crossing(graph, place)
        before, after = (*before, after[0][: place.op]), (after[0][place.op :], *after[1:])
    return (
        replace(graph, layers=before, head=(), cut_outputs=ports),
        replace(graph, embed=(), layers=after, cut_inputs=ports),
    )


def _exists(graph: Graph, place: Cut) -> bool:
    """Says whether it is the place of an op or of the head. Where a segment ends inside a layer is no new place."""
    if place == Cut(0) and graph.cut_inputs:
        return False
    if place == Cut(len(graph.layers)):
        return not graph.cut_outputs
    return 0 <= place.layer < len(graph.layers) and 0 <= place.op < len(graph.layers[place.layer])


def _crossing(graph: Graph, place: Cut) -> tuple[Port, ...]:
    """Lists the values that exist before the place, and that are read after it or go on to a later segment."""
    layer = graph.layers[place.layer]
    given = dict(graph.cut_inputs) if place.layer == 0 and graph.cut_inputs else {INPUT: graph.width}
    needed = {name for op in layer[place.op :] for name in op.reads}
    if place.layer == len(graph.layers) - 1:
        needed.update(port.name for port in graph.cut_outputs)
    return tuple(Port(name, width) for name, width in widths_in(layer[: place.op], given).items() if name in needed)
