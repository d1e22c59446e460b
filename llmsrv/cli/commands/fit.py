"""`llmsrv fit`: where a model's weights would go, the context that fits, and an estimate of speed."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from llmsrv.backend import PAGE_TOKENS
from llmsrv.cli import values
from llmsrv.cli.logs import start_logging
from llmsrv.cli.parse import Caller, parse_settings
from llmsrv.cli.subcommand import Parser, checked
from llmsrv.formats.hub.repositories import is_repository
from llmsrv.graph import CacheKind
from llmsrv.graph.weights import types_text
from llmsrv.runtime.fit import Fit, SupposedRoom, plan_fit
from llmsrv.runtime.placement import estimate, sizing
from llmsrv.runtime.placement.estimate import Bandwidth, Bandwidths, Range
from llmsrv.runtime.placement.room import HOST, memory_of
from llmsrv.system.errors import StartupError
from llmsrv.system.units import counted, size_text

_AMOUNT = values.between(float, 0.001, 1_000_000)


def main(arguments: list[str]) -> None:
    command = parser()
    own, others = command.sort_out(arguments)
    options = command.parse_args(own)
    settings = parse_settings(others, os.environ, Caller(command.prog, command.flag_names(), _flag_for_model))
    if settings.is_router:
        raise StartupError("llmsrv fit takes one model; give one -m or -hf")
    start_logging(settings.log)
    spec = settings.model
    if options.gpu and spec.placement.devices not in (None, ("none",)):
        raise StartupError("--gpu takes the place of this machine's devices; leave out --device")
    if options.gpu and spec.placement.backend == "mlx":
        os.environ.setdefault("LLMSRV_MLX_PRECISION", "f16")  # as on any Apple GPU
    fit = plan_fit(spec, SupposedRoom(spec.placement.backend, options.gpu, options.ram))
    for label, lines in (
        ("model", _model_lines(fit)),
        ("draft", fit.draft_lines),
        ("images", [f"{size_text(fit.tower.weight_bytes)}, on {fit.tower.target.device.name}"] if fit.tower else ()),
        ("context", _context_lines(fit)),
        ("memory", _memory_lines(fit)),
        ("decode", _speed_lines(fit, options, spec.chosen_threads) if fit.model.writes_text else ()),
    ):
        for at, line in enumerate(lines):
            print(f"{'' if at else label:<9}{line}")


def parser() -> Parser:
    parser = Parser(
        prog="llmsrv fit",
        usage="llmsrv fit MODEL [these flags] [the server's flags]",
        description="Show where a model would go, the context that fits and an estimate of speed. MODEL is a path or "
        "OWNER/REPO[:QUANT]. No weights are read or downloaded.",
    )
    add, gib, rate = parser.add_argument, checked(_gibibytes), checked(lambda text: _AMOUNT(text) * 1e9)
    each_gib = checked(lambda text: [_gibibytes(each) for each in text.split(",")])
    about_gpus = "plan for idle GPUs of these sizes (the machine's)"
    add("--gpu", type=each_gib, action="extend", default=[], metavar="GIB,...", help=about_gpus)
    add("--ram", type=gib, default=0, metavar="GIB", help="and for this much RAM (what is free)")
    add("--gpu-bandwidth", type=rate, metavar="GB/S", help="of a GPU's memory (250 to 1000)")
    add("--ram-bandwidth", type=rate, metavar="GB/S", help="of RAM (measured; with --ram, 40 to 90)")
    return parser


def _gibibytes(text: str) -> int:
    return int(_AMOUNT(text.upper().removesuffix("B").removesuffix("I").removesuffix("G")) * 2**30)


def _flag_for_model(name: str) -> str:
    return "-hf" if is_repository(name.partition(":")[0]) and not Path(name).exists() else "-m"


def _model_lines(fit: Fit) -> list[str]:
    return [f"{fit.model.name} ({types_text(fit.model.graph.weights())})", *fit.plan.lines()]


def _longest(fit: Fit) -> int:
    return min(fit.plan.pages * PAGE_TOKENS, fit.demand.context)


def _context_lines(fit: Fit) -> Iterator[str]:
    tokens, others = fit.plan.pages * PAGE_TOKENS, fit.plan.other_pools
    cell_bytes = fit.demand.kv_format.sizes(fit.model.graph)
    size = size_text(tokens * cell_bytes[CacheKind.FULL] + sizing.other_bytes(others, cell_bytes))
    yield f"up to {_longest(fit)} tokens in a request, of the model's {fit.model.context_length}"
    yield f"a cache of {tokens} tokens ({size}), shared by {counted(fit.demand.slots, 'slot')}"
    if others.states:
        yield f"{others.states} recurrent states, of which each running request takes one"


def _memory_lines(fit: Fit) -> Iterator[str]:
    """Gives the model's own share. A draft model's and a tower's are already off what is free."""
    devices = {memory_of(part.target.device): part.target.device for part in fit.plan.parts}
    for name, size in fit.plan.sizes.items():
        free = devices.get(name, fit.plan.host.device).free_bytes
        yield f"takes {size_text(size)} of the {size_text(free)} free {'in RAM' if name == HOST else f'on {name}'}"


def _speed_lines(fit: Fit, options: argparse.Namespace, threads: int | None) -> Iterator[str]:
    first, last = (estimate.traffic(fit.plan, depth) for depth in (0, _longest(fit)))
    usual = Bandwidths()
    rates = Bandwidths(_given(options.ram_bandwidth) or usual.ram, _given(options.gpu_bandwidth) or usual.gpu)
    if first.ram_bytes and not (options.ram_bandwidth or options.ram):
        rates = rates._replace(ram=Bandwidth(Range(*[estimate.measure_ram(threads)] * 2), "measured"))
    speeds = [each.tokens_per_second(rates) for each in (first, last)]
    at_first, at_last = (_range_text(each._replace(low=0) if fit.plan.paged.on_disk else each) for each in speeds)
    yield f"an estimated {at_first} tokens/s for one stream, and {at_last} once its context is full"
    for size, place, each in (
        (first.gpu_bytes, "from the GPU", rates.gpu),
        (first.ram_bytes, "from RAM", rates.ram),
        (first.bus_bytes, "over the bus", rates.bus),
    ):
        if size:
            speed = f"{_range_text(each.share, 0.01)}% of {_range_text(each.rate, 1e9)} GB/s ({each.source})"
            yield f"a token reads {size_text(size)} {place}, at {speed}"
    if on_disk := fit.plan.paged.on_disk:
        yield f"but {size_text(on_disk)} of weights do not fit in RAM, and reading those from disk is far slower"
    yield "`llmsrv check` measures the real speed"


def _given(rate: float | None) -> Bandwidth | None:
    return Bandwidth(Range(rate, rate), "given") if rate else None


def _range_text(numbers: Range, unit: float = 1) -> str:
    """Writes each end with two digits."""
    return " to ".join(dict.fromkeys(f"{float(f'{each / unit:.2g}'):g}" for each in numbers))
