"""Estimates the speed of one stream's decode, which is bound by the bytes that each token reads."""

from typing import Literal, NamedTuple

from llmsrv.backend.meter import Metered, rate
from llmsrv.graph import ExpertFfn, Graph
from llmsrv.graph.step_costs import cache_bytes, weight_costs
from llmsrv.runtime.placement.devices import host_target
from llmsrv.runtime.placement.local import Plan

_PROBE_BYTES = 512 << 20  # more than any processor's caches hold
_PROBE_SECONDS = 0.05


class Range(NamedTuple):
    low: float
    high: float


class Bandwidth(NamedTuple):
    rate: Range  # in bytes a second
    source: Literal["assumed", "given", "measured"] = "assumed"

    @property
    def share(self) -> Range:
        """Says how much of the rate decode reaches."""
        return _SHARE_OF_MEASURED if self.source == "measured" else _SHARE_OF_RATED


class Bandwidths(NamedTuple):
    ram: Bandwidth = Bandwidth(Range(40e9, 90e9))
    gpu: Bandwidth = Bandwidth(Range(250e9, 1000e9))
    bus: Bandwidth = Bandwidth(Range(10e9, 25e9))  # PCIe 3 and 4, with 16 lanes


# A plain loop has already lost what lies between a memory's rating and its use, and decode can keep up with the loop.
_SHARE_OF_MEASURED = Range(0.55, 1.1)
# These are assumptions, and the worse of each pair goes with the lower bandwidth.
_SHARE_OF_RATED = Range(0.5, 0.9)
_GPU_OP_SECONDS = Range(4e-6, 1e-6)
_HAND_OVER_SECONDS = Range(150e-6, 50e-6)


class Traffic(NamedTuple):
    """Counts what one token takes."""

    ram_bytes: int
    gpu_bytes: int
    bus_bytes: int
    gpu_ops: int
    hand_overs: int

    def tokens_per_second(self, bandwidths: Bandwidths) -> Range:
        def speed(end: int) -> float:
            sizes = self.ram_bytes, self.gpu_bytes, self.bus_bytes
            reading = sum(size / each.rate[end] / each.share[end] for size, each in zip(sizes, bandwidths, strict=True))
            return 1 / (reading + self.gpu_ops * _GPU_OP_SECONDS[end] + self.hand_overs * _HAND_OVER_SECONDS[end])

        return Range(speed(0), speed(1))


def traffic(plan: Plan, depth: int) -> Traffic:
    """Counts for a token that has `depth` others before it."""
    ram = gpu = bus = ops = 0
    for part in plan.parts:
        graph = part.device_graph()
        own = _read_bytes(graph) + cache_bytes(part.cell_bytes, depth, graph.window)
        if part.target.is_host:
            ram += own
            continue
        gpu, ops = gpu + own, ops + sum(1 for _ in graph.ops())
        ram += _read_bytes(part.host_graph)
        bus += sum(size for op, size, _ in weight_costs(graph.ops()) if isinstance(op, ExpertFfn) and op.in_ram)
    return Traffic(ram, gpu, bus, ops, sum(len(part.on_host) for part in plan.parts) + len(plan.parts) - 1)


def _read_bytes(graph: Graph) -> int:
    return sum(each.read_bytes for each in weight_costs(graph.ops()))


def measure_ram(threads: int | None) -> float:
    """Gives the bytes a second that so many threads read together."""
    backend, device = host_target()
    assert isinstance(backend, Metered)
    return rate(backend.meter(device.name, threads).loops(_PROBE_BYTES).read, _PROBE_SECONDS)
