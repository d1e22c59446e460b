"""Mixtures of experts."""

import numpy as np

from llmsrv.backend.testing.conformance.trial import Cases, Trial, one_layer, rows
from llmsrv.backend.testing.synthetic import experts, vector
from llmsrv.graph import INPUT, Activation, Columns, ExpertFfn, Route

cases = Cases()


@cases.add(
    [
        ("F32", 40, 5, 2, "silu", True),
        ("F16", 64, 40, 8, "gelu_tanh", False),
        ("Q8_0", 64, 3, 3, "silu", True),
        ("MXFP4", 64, 4, 1, "clamped_swiglu", False),
    ]
)
def mixture_of_experts(
    trial: Trial, kind: str, width: int, count: int, used: int, function: Activation, plain: bool
) -> None:
    """Gives the scores as inputs, with many ties, so that every backend must choose the same experts."""
    own = experts(trial.rng, count, width, 96, kind, biases=not plain)
    route = Route("routes", "scores", used, plain, None if plain else vector(trial.rng, count))
    mixture = route, ExpertFfn("y", "x", "routes", own, function)
    runners = trial.both(
        one_layer(width + count, Columns("x", INPUT, 0, width), Columns("scores", INPUT, width, count), *mixture)
    )
    for tokens in (1, 7, 130):
        x = trial.normal(tokens, width + count)
        x[:, width:] = np.round(x[:, width:])
        trial.same_hidden(runners, rows(x), 5e-5 if kind.startswith("F") else 0.15)


@cases.add(["F32", "Q8_0"])
def experts_without_a_gate(trial: Trial, kind: str) -> None:
    own = tuple(expert._replace(gate=None) for expert in experts(trial.rng, 4, 32, 64, kind, biases=True))
    mixture = Route("routes", "scores", 2), ExpertFfn("y", "x", "routes", own, "relu2")
    runners = trial.both(one_layer(36, Columns("x", INPUT, 0, 32), Columns("scores", INPUT, 32, 4), *mixture))
    for tokens in (1, 19):
        trial.same_hidden(runners, rows(trial.normal(tokens, 36)), 5e-5 if kind == "F32" else 0.15)


@cases.add([(5, 2, 1, 1, False), (40, 8, 1, 1, True), (48, 4, 8, 3, True), (64, 2, 32, 1, True)])
def sigmoid_routing(trial: Trial, count: int, used: int, groups: int, used_groups: int, biased: bool) -> None:
    """Without a bias the scores have many ties. With one, the best experts are often not those that weigh the most."""
    bias, gains = (vector(trial.rng, count), vector(trial.rng, count)) if biased else (None, None)
    route = Route("routes", "scores", used, biased, gains, "sigmoid", bias, groups, used_groups)
    mixture = route, ExpertFfn("y", "x", "routes", experts(trial.rng, count, 32, 32, "F32"))
    runners = trial.both(
        one_layer(32 + count, Columns("x", INPUT, 0, 32), Columns("scores", INPUT, 32, count), *mixture)
    )
    for tokens in (1, 19):
        x = trial.normal(tokens, 32 + count)
        x[:, 32:] = np.round(x[:, 32:])
        trial.same_hidden(runners, rows(x), 5e-5)
