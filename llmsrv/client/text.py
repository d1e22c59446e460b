"""Shows text that came from elsewhere."""


def printable(text: str, most: int = 300) -> str:
    """Shortens a text and replaces its control characters, which could steer a terminal and which XML cannot hold."""
    shown = "".join(letter if letter.isprintable() else " " if letter.isspace() else "?" for letter in text[:most])
    return f"{shown}..." if len(text) > most else shown
