"""Shows text that came from elsewhere."""


def printable(text: str, most: int = 300) -> str:
    """Others' text must not steer the terminal, and XML has no way to write control characters."""
    shown = "".join(letter if letter.isprintable() else " " if letter.isspace() else "?" for letter in text[:most])
    return shown + "..." * (len(text) > most)
