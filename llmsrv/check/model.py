"""`llmsrv check`: the user's own devices against the NumPy reference, op by op and then on their model."""

import time
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from llmsrv.backend import Batch, LogitsRequest, Runner, RunnerOptions, Span
from llmsrv.backend.reference.runner import ReferenceBackend
from llmsrv.backend.testing.conformance import CASES, Case
from llmsrv.check.outcomes import Outcome, outcome_of, summary
from llmsrv.formats.tokenizer.tokenizer import Tokenizer
from llmsrv.graph import Floats, Graph
from llmsrv.kv.block_table import pages_for
from llmsrv.models import Model
from llmsrv.runtime.locate import open_model
from llmsrv.runtime.placement.demand import Demand
from llmsrv.runtime.placement.devices import Placement, Target
from llmsrv.runtime.placement.local import check_fit, place
from llmsrv.runtime.spec import ModelSpec
from llmsrv.system.errors import StartupError

_PROMPT = "The three largest planets of the solar system are"
_NEW_TOKENS = 8
_LONGEST_PROMPT = 512
_DEMAND = Demand(ctx_size=_LONGEST_PROMPT, context=_LONGEST_PROMPT, slots=1)
_TIMED_TOKENS = 64
_TIMED_SECONDS = 2.0  # a slow device is timed on less
# In nats. Rounding activations to 8 bits costs about 0.001, and a wrong kernel more than 1.
_MOST_DIVERGENCE = 0.05
_PAGES = range(pages_for(_LONGEST_PROMPT))


def check_devices(spec: ModelSpec) -> bool:
    if spec.cluster.workers:
        raise StartupError("`llmsrv check` tests this machine's devices; leave out --rpc, and run it on each worker")

    def check_room(model: Model) -> None:
        check_fit(model.graph, spec.placement, _DEMAND)

    model = open_model(spec, check_room)
    return check(model.graph, model.tokenizer, spec.placement, spec.chosen_threads)


def check(graph: Graph, tokenizer: Tokenizer, wish: Placement, threads: int | None) -> bool:
    """Prints what it finds, and returns whether all is well."""
    placed = place(graph, wish, _DEMAND, threads)
    _say("Model", *(f"  {line}" for line in placed.lines))
    verdicts = [_check_ops(target) for target in placed.targets]
    prompt = tokenizer.encode(_PROMPT, add_special=True, parse_special=False) or [0]
    try:
        verdicts.append(_check_generation(graph, tokenizer, placed.runner, prompt))
        _time(placed.runner, prompt)
    except Exception as error:
        _say(f"  FAILED: running the model raised {error!r}")
        verdicts.append(False)
    hint = "report this output; until it is fixed, serve on another device, such as --device none"
    _say("Passed." if all(verdicts) else f"FAILED. Please {hint}.")
    return all(verdicts)


def _say(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)


def _check_ops(target: Target) -> bool:
    _say(
        f"Ops on {target.device.name}, with the worst error as a share of a typical value; each case has its own limit"
    )
    passed = True
    for group, cases in groupby(CASES, lambda case: case.group):
        outcomes = [(case.name, _try(case, target)) for case in cases]
        counts, verdict = summary([outcome for _, outcome in outcomes])
        _say(f"  {group.replace('_', ' '):<46}{counts:^10} {verdict}")
        for name, outcome in outcomes:
            if outcome.error is None:  # the model was compiled, so it does not use an op that is lacking
                _say(f"    {name}: {outcome.failure or 'skipped, since this backend lacks an op of it'}")
            passed = passed and not outcome.failure
    return passed


def _try(case: Case, target: Target) -> Outcome:
    try:
        return outcome_of(case.run, target.backend, target.device.name)
    except Exception as error:  # a kernel that cannot run is a finding too
        return Outcome(failure=repr(error))


def _check_generation(graph: Graph, tokenizer: Tokenizer, runner: Runner, prompt: list[int]) -> bool:
    _say("Greedy generation")
    tokens, held, rows = list(prompt), 0, []
    for _ in range(_NEW_TOKENS):
        logits = runner.start(_batch(tokens[held:], held, top_k=0)).collect().scores[0].all_logits
        assert logits is not None
        rows.append(logits)
        held = len(tokens)
        tokens.append(int(logits.argmax()))
    _say(f"  {_PROMPT!r} goes on {tokenizer.decode(tokens[len(prompt) :])!r}")
    with np.errstate(invalid="ignore"):  # a broken device gives NaN, which fails below
        got, expected = _log_softmax(np.array(rows)), _log_softmax(_reference_logits(graph, tokens[:-1]))
        divergence = float((np.exp(expected) * (expected - got)).sum(axis=1).max())
    agreed = int((got.argmax(axis=1) == expected.argmax(axis=1)).sum())
    passed = divergence <= _MOST_DIVERGENCE
    verdict = "" if passed else "FAILED: "
    _say(
        f"  {agreed} of {_NEW_TOKENS} tokens are the reference's first choice",
        f"  {verdict}the worst KL divergence is {divergence:.0e}, and {_MOST_DIVERGENCE} is allowed",
    )
    return passed


def _reference_logits(graph: Graph, tokens: list[int]) -> Floats:
    """Runs the reference one layer at a time, so that any model fits although it holds weights as f32."""
    cuts = sorted({graph.cut_before(layer) for layer in range(len(graph.layers) + 1)})
    logits_requests = [LogitsRequest(row, 0) for row in range(len(tokens) - _NEW_TOKENS, len(tokens))]
    batch = Batch(tokens, [Span(0, len(tokens), _PAGES)], logits_requests)
    for start, stop in pairwise(cuts):
        runner = ReferenceBackend().compile(graph.layer_range(start, stop), RunnerOptions(len(_PAGES)))
        result = runner.start(batch).collect()
        batch.inputs = result.outputs
    return np.array([row.all_logits for row in result.scores])


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    logs: NDArray[np.float64] = wide - np.logaddexp.reduce(wide, axis=1, keepdims=True)
    return logs


def _time(runner: Runner, prompt: list[int]) -> None:
    def seconds(length: int, position: int) -> float:
        started = time.perf_counter()
        runner.start(_batch((prompt * length)[:length], position, top_k=40)).collect()
        return time.perf_counter() - started

    _say("Speed of one stream")
    length = 8
    # The first run of a shape may compile kernels, so each is run twice.
    while (spent := min(seconds(length, 0), seconds(length, 0))) < _TIMED_SECONDS / 4 and length < _LONGEST_PROMPT:
        length *= 4
    _say(f"  prefill at {length / spent:.1f} tokens/s, in a prompt of {length}")
    seconds(1, 1)
    steps: list[float] = []
    while len(steps) < _TIMED_TOKENS and sum(steps) < _TIMED_SECONDS:
        steps.append(seconds(1, 2 + len(steps)))
    _say(f"  decode at {len(steps) / sum(steps):.1f} tokens/s, over {len(steps)} tokens")


def _batch(tokens: list[int], position: int, *, top_k: int) -> Batch:
    return Batch(tokens, [Span(position, len(tokens), list(_PAGES))], [LogitsRequest(len(tokens) - 1, top_k)])
