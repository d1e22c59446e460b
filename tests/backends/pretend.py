"""GPUs of any size, for tests of placement. The CPU backend does their work."""

from dataclasses import replace
from types import SimpleNamespace

from llmsrv.backend import Device
from llmsrv.backend.reference.runner import ReferenceBackend
from llmsrv.graph import Rope
from llmsrv_cpu import CpuBackend


class PretendGpus(CpuBackend):
    priority = 10

    def __init__(self, *free_bytes, problem=None, unused_hardware=False, shared=False):
        super().__init__()
        self.problem, self.unused_hardware = problem, unused_hardware
        self._devices = [Device(f"GPU{at}", "pretend", free, free, shared) for at, free in enumerate(free_bytes)]
        self.compiled = []

    def devices(self):
        return self._devices

    def compile(self, graph, options):
        self.compiled.append((options.device, len(graph.layers)))
        runner = super().compile(graph, replace(options, device=None))
        runner.description = options.device
        return runner


class BackwardRope(PretendGpus):
    """Its rope rotates the wrong way."""

    def compile(self, graph, options):
        def wrong(op):
            if not isinstance(op, Rope):
                return op
            return replace(op, rotation=replace(op.rotation, frequencies=-op.rotation.frequencies))

        layers = tuple(tuple(map(wrong, layer)) for layer in graph.layers)
        return super().compile(replace(graph, layers=layers), options)


class Crashing(PretendGpus):
    def compile(self, graph, options):
        def start(batch):
            raise RuntimeError("illegal address")

        runner = super().compile(graph, options)
        runner.start = start
        return runner


def reference_gpu():
    """The reference under a GPU's name. Unlike the CPU backend, it can hand rows to the CPU."""
    backend = ReferenceBackend()
    backend.devices = lambda: [replace(CpuBackend().devices()[0], name="GPU0")]
    return backend


class _EntryPoints(dict):
    names = property(dict.keys)


def install(monkeypatch, **backends):
    """Makes these the installed backends, beside the CPU's and the reference."""
    everything = {"cpu": CpuBackend(), "reference": ReferenceBackend()} | backends
    points = {name: SimpleNamespace(load=lambda each=each: lambda: each) for name, each in everything.items()}
    monkeypatch.setattr("llmsrv.backend.protocols._entry_points", lambda: _EntryPoints(points))
