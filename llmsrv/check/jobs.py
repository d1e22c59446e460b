"""The parts of a report that touch a device. Each runs in a process of its own, and yields plain data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from llmsrv.backend import BackendError, Device
from llmsrv.backend.meter import Ceilings, Meter, Metered, ceilings
from llmsrv.backend.self_check import Identified
from llmsrv.backend.testing.conformance import CASES
from llmsrv.backend.testing.exactness import EXACTNESS_CASES
from llmsrv.check import speed
from llmsrv.check.outcomes import Outcome, outcome_of
from llmsrv.check.shapes import DENSE, HYBRID, MOE, Shape, graph_of, shrunk
from llmsrv.runtime.placement.devices import Placement, Target, choose_targets, device_lines
from llmsrv.system.errors import StartupError


@dataclass(frozen=True)
class Scale:
    """Says how much a report does."""

    shapes: tuple[Shape, ...] = (DENSE, MOE, HYBRID)
    case_stride: int = 1  # only one case in so many is run
    exact_tokens: int = 600  # more than a micro-batch, and than two tiles of attention
    prompt_tokens: int = 512
    loop_bytes: int = 2 << 30  # far more than any processor's cache
    seconds: float = 2.0  # for each timing


FULL = Scale()
QUICK = Scale(tuple(map(shrunk, FULL.shapes)), 60, 20, 16, 1 << 20, 0.01)


@dataclass(frozen=True)
class Subject:
    """Names a device in a way that another process can find it again."""

    target: Callable[[], Target]
    threads: int
    scale: Scale

    def meter(self, target: Target) -> Meter:
        if not isinstance(target.backend, Metered):
            raise BackendError("this backend cannot be measured; choose another with --backend")
        return target.backend.meter(target.device.name, self.threads)


class Found(NamedTuple):
    device: Device
    is_host: bool
    identity: str
    is_exact: bool
    lines: list[str]  # of --list-devices


def first_target(wish: Placement) -> Target:
    return choose_targets(wish, lambda *_: None)[0]  # the list of devices gives the same warnings


def find(subject: Subject) -> Iterator[Found | StartupError | BackendError]:
    """Describes the device, or gives the refusal of what the user asked for."""
    try:
        target = subject.target()
        is_exact = subject.meter(target).is_exact
    except (StartupError, BackendError) as refusal:
        yield refusal
        return
    backend, device = target
    identity = backend.identity(device.name) if isinstance(backend, Identified) else device.description
    yield Found(device, target.is_host, identity, is_exact, device_lines())


def conformance(subject: Subject, numbers: Sequence[int]) -> Iterator[Outcome]:
    backend, device = subject.target()
    for number in numbers:
        yield outcome_of(CASES[number].run, backend, device.name)


def exactness(subject: Subject, numbers: Sequence[int]) -> Iterator[Outcome]:
    target = subject.target()
    is_exact, tokens = subject.meter(target).is_exact, subject.scale.exact_tokens
    for number in numbers:
        yield outcome_of(EXACTNESS_CASES[number].run, target.backend, target.device.name, tokens, is_exact=is_exact)


def find_ceilings(subject: Subject) -> Iterator[Ceilings]:
    target, scale = subject.target(), subject.scale
    loops = subject.meter(target).loops(min(scale.loop_bytes, target.device.free_bytes // 4))
    yield ceilings(loops, scale.seconds / 10)


def time_shape(
    subject: Subject, shape: Shape, limits: Ceilings, seconds: float
) -> Iterator[speed.Loaded | speed.Timing]:
    """Times as many of a shape's layers as the memory and about `seconds` allow, and yields nothing if none fit."""
    target, works = subject.target(), speed.works(subject.scale.prompt_tokens)
    if layers := speed.affordable_layers(shape, target, subject.threads, limits, works[0], seconds):
        graph = graph_of(shape, layers)
        yield from speed.measure(target, subject.meter(target), graph, limits, works, subject.scale.seconds)


def time_threads(subject: Subject, counts: Sequence[int]) -> Iterator[tuple[int, Ceilings, list[speed.Timing]]]:
    """Times a few dense layers with each count of threads."""
    target, scale = subject.target(), replace(subject.scale, seconds=subject.scale.seconds / 4)
    graph, works = graph_of(scale.shapes[0], scale.shapes[0].period), speed.works(scale.prompt_tokens // 4)
    for count in counts:
        own = replace(subject, threads=count, scale=scale)
        [limits] = find_ceilings(own)
        results = speed.measure(target, own.meter(target), graph, limits, works, scale.seconds)
        yield count, limits, [each for each in results if isinstance(each, speed.Timing)]
