"""Numbers as the terminal and the chart show them."""


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 99.95 else 1 if value >= 0.995 else 2}f}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'s' * (count != 1)}"
