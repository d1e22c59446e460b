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
