"""Activations pass 65,504, the largest f16, in models such as Gemma 3 and gpt-oss. Only the KV cache may clip them."""

from dataclasses import replace

import numpy as np

from llmsrv.backend.batch import Batch, LogitsRequest, Span
from llmsrv.backend.testing.conformance.attention import attention_graph
from llmsrv.backend.testing.conformance.trial import TABLE, Cases, Trial, hidden, one_layer, rows
from llmsrv.backend.testing.synthetic import experts, matrix, transformer
from llmsrv.graph import INPUT, Columns, ExpertFfn, KvFormat, Linear, Norm, Op, Ops, Route, Scale
from llmsrv.graph.weights import FLOAT_TYPES, Weight

cases = Cases()

# The values of `transformer` that grow, and by how much.
_GROWTH = {
    "residual": {"x": 1e6, "mixed": 1e5, "down": 1e5},
    "ffn": {"f": 1e3},  # gate and up fit, and their product does not
    "projections": {"f": 1e5},
}


def _grown(block: Ops, factors: dict[str, float]) -> Ops:
    ops: list[Op] = []
    for op in block:
        if op.out not in factors:
            ops.append(op)
        elif isinstance(op, Norm):
            ops.append(replace(op, weight=Weight.from_floats("large", op.weight.to_floats() * factors[op.out])))
        else:
            factor = Weight.from_floats("factor", np.array([factors[op.out]]))
            ops += [replace(op, out=f"small_{op.out}"), Scale(op.out, f"small_{op.out}", factor)]
    return tuple(ops)


@cases.add((where, kind) for where in _GROWTH for kind in ("F16", "Q8_0"))
def model_beyond_f16(trial: Trial, where: str, kind: str) -> None:
    usual, factors = transformer(kind=kind), _GROWTH[where]
    layers = tuple(_grown(layer, factors) for layer in usual.layers)
    runners = trial.both(replace(usual, embed=_grown(usual.embed, factors), layers=layers), KvFormat("f32", "f32"))
    for position, length in ((0, 12), (12, 1)):
        batch = Batch(trial.tokens(length), [Span(position, length, TABLE)], [LogitsRequest(length - 1, 0)])
        got, expected = (runner.start(batch).collect().scores[0].all_logits for runner in runners)
        trial.close(got, expected, 1e-4 if kind in FLOAT_TYPES else 0.15)


@cases.add(["F16", "BF16", "Q4_K", "Q6_K", "MXFP4"])
def linear_beyond_f16(trial: Trial, kind: str) -> None:
    """Judges each token by its own size, so a large one must not cost a small one its digits."""
    sizes = np.array([[1e-7], [1], [1e5], [1e9]], np.float32)
    runners = trial.both(one_layer(256, Linear("y", INPUT, matrix(trial.rng, 40, 256, kind))))
    batch = rows(trial.normal(len(sizes), 256) * sizes)
    got, expected = (hidden(runner, batch) / sizes for runner in runners)
    trial.close(got, expected, 2e-5 if kind in FLOAT_TYPES else 0.05)


@cases.add([1e-7, 1e7])
def weights_beyond_f16(trial: Trial, size: float) -> None:
    weight = Weight.from_floats("w", trial.normal(40, 64) * size)
    trial.same_hidden(trial.both(one_layer(64, Linear("y", INPUT, weight))), rows(trial.normal(3, 64)))


@cases.add(["F16", "MXFP4"])
def experts_beyond_f16(trial: Trial, kind: str) -> None:
    mixture = Route("routes", "scores", 2), ExpertFfn("y", "x", "routes", experts(trial.rng, 4, 64, 96, kind))
    runners = trial.both(one_layer(68, Columns("x", INPUT, 0, 64), Columns("scores", INPUT, 64, 4), *mixture))
    x = trial.normal(5, 68)
    x[:, :64] *= 1e5
    trial.same_hidden(runners, rows(x), 5e-5 if kind in FLOAT_TYPES else 0.15)


@cases.add([(64, None), (256, None), (32, None), (32, 50.0)])
def attention_scores_beyond_f16(trial: Trial, size: int, cap: float | None) -> None:
    """Points each query along its own key, so the scores are far apart and rounding cannot reorder them."""
    runners = trial.both(attention_graph(1, 1, size, query_size=300, cap=cap))
    for position, length in ((0, 12), (12, 1)):
        keys = np.sign(trial.normal(length, size)) * np.float32(300)
        trial.same_hidden(runners, rows(np.hstack([keys, keys, trial.normal(length, size)]), position), 5e-5)


@cases.add([KvFormat(), KvFormat("q8_0", "f16")])
def queries_beyond_f16(trial: Trial, kv_format: KvFormat) -> None:
    """Lets the first key win by a query's larger outlier, and would lose if both outliers were clipped."""
    runners = trial.both(attention_graph(1, 1, 32, query_size=None), kv_format)
    q, k, v = np.zeros((3, 3, 32), np.float32)
    q[:, :2], k[0, 0], k[1, 1], v[:] = (9e6, 1e6), 1, 2, trial.normal(3, 32)
    trial.same_hidden(runners, rows(np.hstack([q, k, v])), 5e-5)


@cases.add()
def a_large_query_keeps_its_small_dimensions(trial: Trial) -> None:
    runners = trial.both(attention_graph(1, 1, 32, query_size=None))
    x = trial.normal(6, 96)
    x[:, 0], x[:, 32] = 1e6, 0  # no key has any of the outlier's dimension
    trial.same_hidden(runners, rows(x), 5e-5)
