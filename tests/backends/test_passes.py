"""The shared passes: what they fuse for each backend, and what they refuse by name."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pytest

from llmsrv.backend import BackendError, RunnerOptions
from llmsrv.backend.reference.runner import ReferenceBackend
from llmsrv.backend.testing.conformance.trial import one_layer
from llmsrv.backend.testing.synthetic import delta_net, experts
from llmsrv.graph import INPUT, Act, AttentionCache, CausalConv, ExpertFfn, Op, Route, ops
from llmsrv.graph.passes import Matmul, lower
from llmsrv_cpu import CpuBackend
from llmsrv_cpu.capabilities import CAPABILITIES as CPU
from llmsrv_cupy import CupyBackend
from llmsrv_cupy.capabilities import CAPABILITIES as CUDA
from llmsrv_mlx import MlxBackend
from llmsrv_mlx.capabilities import CAPABILITIES as MLX
from tests.synthetic import hybrid, transformer, vector

RNG = np.random.default_rng(0)
BACKENDS = {"cpu": CpuBackend(), "cuda": CupyBackend(), "mlx": MlxBackend("f32")}
EACH = pytest.mark.parametrize("can", [CPU, CUDA, MLX], ids=lambda can: can.backend)


@dataclass(frozen=True)
class RunningSum(Op, inputs=("x",), mixes_tokens=True, reads_batch=False):
    x: str

    def width(self, widths):
        return widths[self.x]


def spelled(instructions):
    def word(op):
        if not isinstance(op, Matmul):
            return type(op).__name__
        return "|".join("gated" if each.gate else "added" if each.residual else "plain" for each in op.projections)

    return " ".join(map(word, instructions))


@pytest.mark.parametrize(
    ("can", "attention", "tail"),
    [
        (CPU, "Rope Rope Attention", "added Norm gated added"),
        (CUDA, "RopeAttention", "added Norm gated added"),
        (MLX, "Rope Rope Attention", "plain Add Norm plain|plain Act plain Add"),
    ],
    ids=BACKENDS,
)
def test_a_layer_is_fused_as_far_as_the_backend_can_and_its_ffn_sees_only_selected_rows(can, attention, tail):
    lowered = lower(transformer(layers=1), can)
    assert spelled(lowered.body).endswith(f"Norm plain|plain|plain {attention}")
    assert spelled(lowered.tail) == f"SelectRows SelectRows {tail} Norm plain"


@EACH
def test_the_small_ops_are_fused_back(can):
    words = spelled(lower(hybrid("experts recurrent"), can).body)
    assert "plain MixtureOfExperts" in words and words.endswith("plain|plain|plain GatedDeltaNet")


@EACH
def test_a_value_dies_once_and_only_after_its_last_reader(can):
    lowered, live = lower(hybrid("recurrent window borrower experts"), can), set()
    for op in lowered.instructions:
        assert live >= set(op.reads)
        live.update(op.writes)
        for name in lowered.dead_after(op):
            live.remove(name)
    assert live == lowered.lasting


def test_a_new_op_that_mixes_tokens_sees_every_row():
    graph = transformer(layers=1)
    graph = replace(graph, layers=(*graph.layers, (RunningSum("y", INPUT),)))
    lowered = lower(graph, replace(CPU, ops={**CPU.ops, RunningSum: "x"}))
    assert isinstance(lowered.body[-1], RunningSum)


def test_an_op_must_declare_what_it_reads():
    with pytest.raises(TypeError, match="mixes_tokens"):

        class Undeclared(Op, inputs=("x",), reads_batch=False):
            pass


@pytest.mark.parametrize("kind", ops.op_classes(), ids=lambda kind: kind.__name__)
def test_an_ops_inputs_are_its_fields_that_name_values(kind):
    assert ["out", *kind.inputs] == [field.name for field in fields(kind) if field.type in (str, str | None)]


def _delta_net_with_a_biased_convolution():
    layer = delta_net(RNG, "s", ops.DeltaHeads(1, 1, 32, 32), 32)
    return tuple(replace(op, bias=vector(RNG, op.channels)) if isinstance(op, CausalConv) else op for op in layer)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(
    ("block", "words"),
    [
        ((RunningSum("y", INPUT),), "RunningSum;"),
        ((Act("y", INPUT, INPUT, "mish"),), "Act with function='mish'"),
        ((Route("r", INPUT, 1), ExpertFfn("y", INPUT, "r", experts(RNG, 32, 32, 1), "mish")), "ExpertFfn .*'mish'"),
        ((Route("y", INPUT, 2),), "Route without"),
        (_delta_net_with_a_biased_convolution(), "DeltaScan without"),
    ],
)
def test_what_a_backend_lacks_is_named(name, block, words):
    with pytest.raises(BackendError, match=f"the {name} backend cannot run this model's {words}"):
        BACKENDS[name].weight_bytes(one_layer(32, *block))


def test_compiling_refuses_too(served):
    with pytest.raises(BackendError, match="RunningSum"):
        served.compile(one_layer(32, RunningSum("y", INPUT)), RunnerOptions(1))


@EACH
@pytest.mark.parametrize(("kind", "field"), [(AttentionCache, "window"), (ops.Linear, "cap")])
def test_a_field_that_a_backend_does_not_list_is_refused_unless_it_is_at_its_default(can, kind, field):
    older = replace(can, ops={**can.ops, kind: can.ops[kind].replace(field, "")})
    assert lower(transformer(), older).tail
    graph = transformer(window=8)
    with pytest.raises(BackendError, match=rf"{kind.__name__}\.{field};"):
        lower(replace(graph, head=(replace(graph.logits, x=INPUT, cap=30.0),)), older)


def test_a_cache_has_one_writer_which_comes_first_and_stays_with_its_readers():
    graph = hybrid("full window experts borrower full")
    assert [graph.cut_before(layer) for layer in range(6)] == [0, 1, 1, 1, 4, 5]
    with pytest.raises(ValueError, match=r"reads the cache 'kv\.1'"):
        lower(graph.layer_range(2, 5), CPU)
    with pytest.raises(ValueError, match=r"two ops write a cache named 'kv\.0'"):
        ReferenceBackend().compile(replace(graph, layers=graph.layers[:1] * 2), RunnerOptions(1))
