"""Lays the results out as plain text."""

from collections import Counter
from collections.abc import Iterator

from rich.cells import cell_len

from llmsrv.bench.figures import Result
from llmsrv.bench.text import number, size
from llmsrv.system.units import counted

_MOST_ERRORS = 10
_BUSY_CLIENT = 0.5

_Column = tuple[str, str, list[str]]  # two lines of heading, and the cells


def table(results: list[Result]) -> str:
    rounds = max(len(result.rounds) for result in results)

    def medians(*columns: tuple[str, str, str]) -> list[_Column]:
        return [(upper, lower, [number(each.across(name)) for each in results]) for upper, lower, name in columns]

    rows: list[_Column] = [
        ("", "Server", [each.server for each in results]),
        ("", "Streams" if results[0].load.concurrency else "Rate", [f"{each.load.level:g}" for each in results]),
    ]
    speeds = medians(
        ("Prefill tok/s", "per seq", "prompt_tps_per_sequence"),
        ("", "total", "prompt_tps_total"),
        ("Decode tok/s", "per seq", "generation_tps_per_sequence"),
        ("", "total", "generation_tps_total"),
    )
    if rounds > 1:
        ends = [[number(each.across("generation_tps_total", end)) for end in (min, max)] for each in results]
        speeds.append(("", "spread", [" to ".join(pair) for pair in ends]))
    delays = medians(
        ("First token ms", "p50", "first_token_ms_p50"),
        ("", "p99", "first_token_ms_p99"),
        ("Inter-token ms", "p50", "inter_token_ms_p50"),
        ("", "p99", "inter_token_ms_p99"),
    )
    counts: list[_Column] = [
        ("", "Requests", [f"{each.total('requests'):,}" for each in results]),
        ("", "Failed", [f"{each.total('failed'):,}" for each in results]),
        ("", "Sent", [size(each.total("bytes_sent")) for each in results]),
        ("", "Received", [size(each.total("bytes_received")) for each in results]),
        ("", "Cached", [_cached(each) for each in results]),
        ("", "Peak KV", [_kv(each) for each in results]),
    ]
    blocks = ["\n".join(_lay_out(rows + columns)) for columns in (speeds, delays, counts)]
    return "\n\n".join(filter(None, [*blocks, "\n".join([*_notes(results, rounds), *_errors(results)])]))


def _cached(result: Result) -> str:
    cached = result.across("cached_tokens", sum)
    return "-" if cached is None else f"{cached / max(1, result.total('prompt_tokens')):.0%}"


def _kv(result: Result) -> str:
    if (share := result.across("kv_peak_share", max)) is not None:
        return f"{share:.1%}"
    tokens = result.across("kv_peak_tokens", max)
    return "unavailable" if tokens is None else f"{tokens:,.0f} tok"


def _lay_out(columns: list[_Column]) -> Iterator[str]:
    """Yields the table's lines. An upper heading spans its own column and the next."""
    widths = [max(7, *map(cell_len, [lower, *cells])) for _, lower, cells in columns]
    upper = ""
    for at, (heading, _, _) in enumerate(columns):
        if heading:
            upper += heading.rjust(sum(widths[: at + 2]) + 2 * (at + 1) - len(upper))
    if upper:
        yield upper
    for name, *others in zip(*([lower, *cells] for _, lower, cells in columns), strict=True):
        yield "  ".join([name + " " * (widths[0] - cell_len(name)), *map(str.rjust, others, widths[1:])])


def _notes(results: list[Result], rounds: int) -> Iterator[str]:
    if rounds > 1:
        yield f"Speeds and times are medians of {rounds} rounds, and the spread is their range. Counts are sums."
    for server in dict.fromkeys(each.server for each in results if each.total("without_usage")):
        yield f"{server} sent no usage, so each chunk counts as one token, and prompts are not counted."
    if (share := max(each.across("client_cpu_share", max) or 0 for each in results)) > _BUSY_CLIENT:
        yield f"This client took up to {share:.0%} of a core, and may have held the figures down."


def _errors(results: list[Result]) -> Iterator[str]:
    errors: Counter[tuple[str, str, str]] = Counter()
    for result in results:
        errors.update({(result.server, *error): count for error, count in result.errors.items()})
    for (server, kind, message), count in errors.most_common(_MOST_ERRORS):
        yield f"{server}: {counted(count, 'request')} failed ({kind}): {message}"
    if len(errors) > _MOST_ERRORS:
        yield f"--json lists {counted(len(errors) - _MOST_ERRORS, 'more message')}."
