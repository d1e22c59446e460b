"""Text and numbers as the terminal and the chart show them."""


def printable(text: str, most: int = 300) -> str:
    """Others' text must not steer the terminal, and XML has no way to write control characters."""
    shown = "".join(letter if letter.isprintable() else " " if letter.isspace() else "?" for letter in text[:most])
    return shown + "..." * (len(text) > most)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 99.95 else 1 if value >= 0.995 else 2}f}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'s' * (count != 1)}"
