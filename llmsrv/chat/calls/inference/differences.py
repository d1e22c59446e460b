"""Compares renderings. A tag is never cut in two."""

from itertools import takewhile

from llmsrv.chat.calls.phrases import ANY, atoms, is_tag

LONGEST_PHRASE = 200


class NotInferredError(Exception):
    """A template's calls have no form that llmsrv can describe. The message says why."""


def common_start(first: str, second: str) -> str:
    return "".join(_shared(atoms(first), atoms(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_shared(atoms(first)[::-1], atoms(second)[::-1])))


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def tags_in(text: str) -> list[str]:
    return [atom for atom in atoms(text) if is_tag(atom)]


def generalized(first: str, second: str) -> tuple[str, str]:
    """Gives a phrase that fits both texts, with ANY for the one word that may differ, and the first's word."""
    if first == second:
        return first, ""
    start = common_start(first, second)
    end = common_end(first[len(start) :], second[len(start) :])
    word = first[len(start) : len(first) - len(end)]
    if not word.isalnum():
        raise NotInferredError("the text around a name or a value varies")
    return start + ANY + end, word


def cut_at(text: str, *landmarks: str) -> list[str]:
    """Gives the texts before, between and after the landmarks, which must come in this order."""
    parts = []
    for landmark in landmarks:
        part, found, text = text.partition(landmark)
        if not found:
            raise NotInferredError("it does not show a call's name and arguments, in that order")
        parts.append(part)
    return [*parts, text]
