"""The text that is sent does not depend on where tokens end."""

import random
from itertools import pairwise

import pytest

from llmsrv.engine.text_stream import IndentLimit, TextStream


def random_cuts(whole, rng):
    cuts = [0, *sorted(rng.choices(range(len(whole) + 1), k=rng.randint(0, len(whole)))), len(whole)]
    return [whole[start:end] for start, end in pairwise(cuts)]


def up_to_a_stop(text, stops):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            word = max(found, key=len)
            return text[: end - len(word)], word
    return text, None


def test_stop_strings_under_any_cutting():
    for seed in range(2000):
        rng = random.Random(seed)
        text = "".join(rng.choices("aab茶🦉", k=12))
        stops = tuple("".join(rng.choices("aab茶🦉", k=rng.randint(0, 4))) for _ in range(rng.randint(0, 3)))
        stream, sent, pieces = TextStream(stops), "", random_cuts(text.encode(), rng)
        while pieces and stream.stop_word is None:
            sent += stream.add(pieces.pop(0), last=not pieces)
        assert (sent, stream.stop_word) == up_to_a_stop(text, stops)


def test_only_a_possible_stop_is_held_back():
    stream = TextStream(("END",))
    assert [stream.add(piece) for piece in (b"a E", b"N", b"EN", b"d")] == ["a ", "", "EN", "ENd"]


def test_bad_bytes_are_marked_and_a_cut_character_is_dropped():
    stream = TextStream(())
    assert stream.add(b"a\xffb") + stream.add("茶".encode()[:2], last=True) == "a\ufffdb"


@pytest.mark.parametrize(
    ("text", "kept"), [("a\n  b\n\t\tc\n d", "a\n  b\n\t\tc\n "), ("a\n\n  b", "a\n"), ("a b\n   c d\n ", None)]
)
def test_indent_limit_under_any_cutting(text, kept):
    for seed in range(30):
        limit, sent, pieces = IndentLimit(2), "", random_cuts(text, random.Random(seed))
        while pieces and not limit.reached:
            sent += limit.add(pieces.pop(0))
        assert (sent, limit.reached) == (kept or text, kept is not None)
