"""Names the parts of a split model, as NAME-00002-of-00003.SUFFIX."""

import re

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)", re.ASCII)


def shard_names(name: str) -> list[str]:
    """Gives the names of all parts in order, from any one of them. A file that is not a part stands alone."""
    match = _SHARD.fullmatch(name)
    if not match:
        return [name]
    stem, count, suffix = match.groups()
    names = [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]
    return names if name in names else [name]
