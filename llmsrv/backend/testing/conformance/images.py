"""What images need: rope on several axes, deepstack, attention both ways within an image, and a tower's parts."""

from dataclasses import replace

import numpy as np

from llmsrv.backend.batch import Batch, Move, Span
from llmsrv.backend.protocols import Runner
from llmsrv.backend.testing.conformance.attention import attention_graph
from llmsrv.backend.testing.conformance.trial import TABLE, Cases, Trial, hidden, one_layer, rows
from llmsrv.backend.testing.synthetic import matrix, rotation, tower, transformer, vector
from llmsrv.graph import (
    HIDDEN,
    INPUT,
    Add,
    Clamp,
    Deepstack,
    Graph,
    Ints,
    Join,
    KvFormat,
    Linear,
    Norm,
    Rope,
    Rows,
    Scale,
)
from llmsrv.graph.weights import Floats

cases = Cases()

_F32_KV = KvFormat("f32", "f32")


def _yx(trial: Trial, count: int) -> Ints:
    return trial.rng.integers(0, 3000, (count, 2), np.int32)


@cases.add([(72, 72), (64, 16)])
def rope_on_several_axes(trial: Trial, size: int, rope_dims: int) -> None:
    """Uses the same frequencies with and without axes, which a backend must not take for one rotation."""
    plain = rotation(size, rope_dims)
    with_axes = replace(plain, axes=tuple(pair % 3 for pair in range(rope_dims // 2)))
    runners = trial.both(one_layer(2 * size, Rope("a", INPUT, plain), Rope("b", INPUT, with_axes), Join("y", "a", "b")))
    text = rows(trial.normal(530, 2 * size), 7)
    trial.same_hidden(runners, replace(text, yx_positions=_yx(trial, 530)))
    without, with_them = np.split(hidden(runners[0], text), 2, axis=1)
    trial.equal("the rows of text with and without axes", without, with_them)


@cases.add()
def a_shift_moves_all_axes_alike(trial: Trial) -> None:
    graph = replace(transformer(layers=1, axes=(0, 1, 2, 2) * 4), head=())
    ours, reference = trial.both(graph, _F32_KV)
    tokens, yx = trial.tokens(9), _yx(trial, 9)
    hidden(ours, Batch(tokens, [Span(0, 9, [0])], positions=[45] * 9, yx_positions=yx + 40))
    hidden(reference, Batch(tokens, [Span(0, 9, [0])], positions=[5] * 9, yx_positions=yx))
    text = Batch(trial.tokens(2), [Span(9, 2, [0])])
    trial.close(hidden(ours, replace(text, moves=[Move(0, 0, 9, -40)])), hidden(reference, text), 2e-4)


@cases.add(["first", "later"])
def deepstack_adds_to_the_rows_of_images(trial: Trial, segment: str) -> None:
    layers = (
        (Linear("y", INPUT, matrix(trial.rng, 40, 40)), Deepstack("stacked", "y", 40)),
        (Deepstack("stacked", INPUT, 80), Add("both", "stacked", INPUT)),
    )
    graph = Graph(40, (Rows("x", matrix(trial.rng, 100, 40)),), layers, ())
    runners = trial.both(graph if segment == "first" else graph.layer_range(1, 2))
    text = Batch(trial.tokens(530), [Span(0, 530, TABLE)], inputs={HIDDEN: trial.normal(530, 40)})
    image_rows = [529, 3, 4, 5, 0, 510, 511, 512, 513]
    embeddings = trial.normal(len(image_rows), 120) * np.float32(0.2)
    trial.same_hidden(runners, replace(text, embedding_rows=image_rows, embeddings=embeddings))
    trial.same_hidden(runners, text)


@cases.add()
def embeddings_replace_a_value_within_the_embed_block(trial: Trial) -> None:
    embed = (
        Rows("found", matrix(trial.rng, 100, 40)),
        Scale("scaled", "found", vector(trial.rng, 1)),
        Linear("projected", "scaled", matrix(trial.rng, 24, 40)),
        Rows("more", matrix(trial.rng, 100, 24)),
        Add("sum", "projected", "more"),
        Join("joined", "scaled", "sum"),
    )
    runners = trial.both(Graph(64, embed, (), (), replaced_value="scaled", placeholder=7))
    embeddings = trial.normal(2, 40)[[0, 0]]
    batch = Batch([1, 2, 3, 4], [Span(0, 4, TABLE)], embedding_rows=[1, 2], embeddings=embeddings)
    trial.same_hidden(runners, batch)
    got = hidden(runners[0], batch)
    trial.equal("the embeddings and their rows", got[1:3, :40], embeddings)
    trial.close(got[1], got[2])


@cases.add([(None, True), (20, True), (None, False)])
def attention_both_ways_within_images(trial: Trial, window: int | None, both_ways: bool) -> None:
    """Has images side by side, of one token, longer than the window, and where a backend may want to cut the batch."""
    graph = attention_graph(2, 1, 32, window, images_both_ways=both_ways)
    runners = trial.both(graph)
    for spans in (
        [
            Span(0, 3, TABLE[-1:], images=[(0, 3)]),
            Span(0, 530, TABLE, images=[(2, 9), (9, 10), (240, 270), (495, 525)]),
        ],
        [Span(530, 5, TABLE, images=[(531, 535)]), Span(3, 1, TABLE[-1:])],
    ):
        x = trial.normal(sum(span.length for span in spans), graph.width)
        trial.same_hidden(runners, Batch(spans=spans, inputs={HIDDEN: x}), 5e-5)


def run_tower(runner: Runner, graph: Graph, x: Floats, yx: Ints, chunks: list[int]) -> Floats:
    """Runs each part over all patches before the next, in chunks of these sizes."""
    ends = np.cumsum([0, *chunks]).tolist()
    for part in range(len(graph.part_widths)):
        results = []
        for start, count in zip(ends, chunks, strict=False):
            own, span = slice(start, start + count), Span(start, count, TABLE, seen=len(x))
            results.append(
                hidden(runner, Batch(spans=[span], inputs={HIDDEN: x[own]}, yx_positions=yx[own], part=part))
            )
        x = np.concatenate(results)
    return x


@cases.add([(64, "F32"), (72, "F16"), (80, "BF16")])
def a_tower_in_chunks_equals_the_whole(trial: Trial, head_size: int, kind: str) -> None:
    graph = tower(size=head_size, kind=kind)
    ours, reference = trial.both(graph, _F32_KV)
    count = 270 if head_size == 64 else 20
    x, yx = trial.normal(count, graph.part_widths[0]), _yx(trial, count)
    expected = run_tower(reference, graph, x, yx, [count])
    trial.close(run_tower(ours, graph, x, yx, [1, count - 6, 5]), expected, 2e-4 if kind == "F32" else 5e-3)


@cases.add()
def parts_without_attention(trial: Trial) -> None:
    """Has no cache, widths that are not whole blocks, and more rows than a backend may take at once."""
    parts = (
        (Norm("y", INPUT, vector(trial.rng, 6912), 1e-5, centred=True),),
        (Linear("y", INPUT, matrix(trial.rng, 44, 588, "F16")),),
        (Norm("y", INPUT, vector(trial.rng, 72), 1e-5),),
    )
    graph = Graph(1, (), parts, (), part_widths=(6912, 588, 144))
    runners = trial.both(graph)
    for part, count in ((2, 520), (0, 2), (1, 3)):
        trial.same_hidden(runners, replace(rows(trial.normal(count, graph.part_widths[part])), part=part), 5e-3)


@cases.add([(-0.5, 1.25), (-np.inf, 0.0)])
def clamp(trial: Trial, low: float, high: float) -> None:
    trial.same_hidden(trial.both(one_layer(40, Clamp("y", INPUT, low, high))), rows(trial.normal(3, 40)))
