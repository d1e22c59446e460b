"""Says in the log where a long prompt parted from the nearest one in the cache. It quotes none of the prompt."""

import logging
from typing import NamedTuple

log = logging.getLogger(__name__)

LONG_MISS_TOKENS = 256  # to compute
LEAST_LOST_TOKENS = 64  # of the cached prompt; a chat's next turn often parts from the last few of the reply before


class Section(NamedTuple):
    """The tokens of one message's text."""

    start: int
    stop: int
    name: str


def log_miss(slot: int, parted_at: int, cached: int, length: int, sections: tuple[Section, ...]) -> None:
    log.info(
        "slot %d: the prompt parts from the nearest cached one at token %d of %d%s, so %d tokens are computed",
        *(slot, parted_at, length, _place(parted_at, sections), length - cached),
    )


def _place(token: int, sections: tuple[Section, ...]) -> str:
    before = None
    for section in sections:
        if token < section.start:
            gap = f"between {before} and {section.name}" if before else f"before {section.name}"
            return f", {gap} (the template's own text, tools or calls)"
        if token <= section.stop:  # text that was taken off a message's end parts just past it
            return f", in {section.name}"
        before = section.name
    return f", after {before}" if before else ""
