"""Draws the results as an SVG chart: throughput against load, and under it one stream's speed and latency."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from rich.cells import cell_len

from llmsrv.bench.figures import Result
from llmsrv.bench.plan import Plan, Span
from llmsrv.bench.text import number
from llmsrv.system.units import counted

_WIDTH, _MARGIN, _AXIS = 780, 20, 46
# Each has a contrast of 3 or more on both backgrounds. Dashes tell the lines apart without colour.
_COLOURS = ("#2f7fe0", "#d4690f", "#1a9a6c", "#b05bd0", "#d9486b", "#8a8a1e", "#1795ab", "#808890")
_DASHES = ("none", "7 4", "2 4", "9 3 2 3")
# It brings its own background, since a page's theme need not be the one that the browser reports.
_STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 } .title { font-size: 14px; font-weight: 600 }
.page { fill: #fff } .grid { stroke: #d8dee4 } .soft { fill: #59636e }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .grid { stroke: #30363d } .soft { fill: #9ba5b0 }
}
"""
_SMALL_PANELS = (
    ("Decode tok/s per sequence", "generation_tps_per_sequence"),
    ("First token, p99 ms", "first_token_ms_p99"),
    ("Inter-token, p99 ms", "inter_token_ms_p99"),
)

_Series = dict[str, list[Result]]


@dataclass
class _Box:
    left: float
    top: float
    width: float
    height: float


def chart(plan: Plan, results: list[Result]) -> str:
    series = {target.name: [each for each in results if each.server == target.name] for target in plan.targets}
    levels = sorted({each.load.level for each in results})
    across = "Streams" if results[0].load.concurrency else "Requests a second"
    parts, top = _legend(list(series))
    inner = _WIDTH - 2 * _MARGIN
    title = "Decode tok/s in total"
    parts += _panel(_Box(_MARGIN, top, inner, 320), title, "generation_tps_total", series, levels, across)
    for at, (heading, name) in enumerate(_SMALL_PANELS):
        box = _Box(_MARGIN + at * (inner + 16) / 3, top + 335, (inner + 16) / 3 - 16, 190)
        parts += _panel(box, heading, name, series, levels, across)
    caption = _caption(plan, results)
    lines = textwrap.wrap(caption, 112)
    parts += [_text(_MARGIN, top + 550 + 17 * at, line, "soft") for at, line in enumerate(lines)]
    size = f'width="{_WIDTH}" height="{(height := top + 550 + 17 * len(lines))}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {height}" role="img">',
            f"<title>{title}: {escape(', '.join(series))}</title><desc>{escape(caption)}</desc>",
            f'<style>{_STYLE}</style><rect class="page" fill="#fff" {size} rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _text(x: float, y: float, text: str, style: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(points: list[tuple[float, float]], index: int) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    pen = f'stroke="{_COLOURS[index % len(_COLOURS)]}" stroke-dasharray="{_DASHES[index % len(_DASHES)]}"'
    return f'<polyline points="{path}" fill="none" stroke-width="2" {pen}/>'


def _legend(names: list[str]) -> tuple[list[str], int]:
    """Returns the legend's elements, and the y at which it ends."""
    parts, x, y = [], _MARGIN, 26
    for index, name in enumerate(names):
        width = 56 + 7 * cell_len(name)
        if x > _MARGIN and x + width > _WIDTH:
            x, y = _MARGIN, y + 20
        parts += [_line([(x, y - 4), (x + 29, y - 4)], index), _text(x + 36, y, name)]
        x += width
    return parts, y + 14


def _ticks(most: float) -> list[float]:
    """Chooses round numbers from zero to `most` or just past it."""
    scale = 10.0 ** math.floor(math.log10(most / 5))
    step = next(scale * factor for factor in (1, 2, 5, 10, 20) if scale * factor * 5 >= most)
    return [step * at for at in range(math.ceil(most / step) + 1)]


def _panel(box: _Box, title: str, name: str, series: _Series, levels: list[float], across: str) -> Iterator[str]:
    left, right, top, bottom = box.left + _AXIS, box.left + box.width, box.top + 32, box.top + box.height - 36
    ticks = _ticks(max(each.across(name, max) or 0 for results in series.values() for each in results) or 1)
    step, large = (right - left) / len(levels), box.width > _WIDTH / 2

    def x_of(level: float) -> float:
        return left + step * (levels.index(level) + 0.5)

    def y_of(value: float | None) -> float:
        return bottom - (bottom - top) * (value or 0) / ticks[-1]

    yield _text(box.left, box.top + 14, title, "title")
    for tick in ticks:
        yield f'<path class="grid" stroke="#d8dee4" d="M{left:.1f} {y_of(tick):.1f}H{right:.1f}"/>'
        yield _text(left - 6, y_of(tick) + 4, f"{tick:,.10g}", "soft", "end")
    label_width = 8 + 7 * max(len(f"{level:g}") for level in levels)
    for level in levels[:: math.ceil(label_width / step)]:
        yield _text(x_of(level), bottom + 16, f"{level:g}", "soft", "middle")
    yield _text((left + right) / 2, bottom + 33, across, "soft", "middle")
    for index, results in enumerate(series.values()):
        colour = _COLOURS[index % len(_COLOURS)]
        aside = (index - (len(series) - 1) / 2) * min(step / 8, 4 if len(levels) > 1 else 70)  # so that whiskers show
        points = [(each, x_of(each.load.level) + aside, each.across(name)) for each in results]
        yield _line([(x, y_of(value)) for _, x, value in points if value is not None], index)
        for result, x, value in points:
            if value is None:
                continue
            low, high = (y_of(result.across(name, end)) for end in (min, max))
            yield f'<path stroke="{colour}" d="M{x - 3:.1f} {low:.1f}h6m-3 0V{high:.1f}m-3 0h6" fill="none"/>'
            paint = 'class="page"' if result.errors else f'fill="{colour}"'
            tip = f"<title>{escape(result.server)}, {result.load}: {number(value)}</title>"
            place = f'cx="{x:.1f}" cy="{y_of(value):.1f}" r="{4 if large else 3}"'
            yield f'<circle {place} stroke="{colour}" {paint}>{tip}</circle>'
            if large and result is results[-1]:
                yield _text(x + 9, y_of(value) + 4, number(value))


def _span(span: Span) -> str:
    return f"{span[0]:,}" if span[0] == span[1] else f"{span[0]:,} to {span[1]:,}"


def _caption(plan: Plan, results: list[Result]) -> str:
    rounds = max(len(result.rounds) for result in results)
    sentences = [
        f"Prompts of about {_span(plan.prompt_tokens)} tokens." if plan.prompt_tokens else "Prompts from a file.",
        f"A shared prefix of {plan.shared_prefix:,}." if plan.shared_prefix else "",
        f"Replies of {_span(plan.max_tokens)}." if plan.max_tokens else "",
        f"Medians of {counted(rounds, 'round')}; whiskers reach the least and the most." if rounds > 1 else "",
        "A hollow point had failed requests." if any(result.errors for result in results) else "",
    ]
    return " ".join(filter(None, sentences))
