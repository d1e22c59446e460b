"""Formats numbers for the terminal and the chart."""


def number(value: float | None) -> str:
    if value is None:
        return "-"
    decimals = 0 if value >= 99.95 else 1 if value >= 0.995 else 2
    return f"{value:,.{decimals}f}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
