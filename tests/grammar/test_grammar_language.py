"""A GBNF grammar admits exactly its language, and no prefix that is a dead end: checked against brute force."""

import random
from types import SimpleNamespace

import pytest

from llmsrv.grammar import gbnf
from llmsrv.grammar.constraint import next_mask
from llmsrv.grammar.grammars import Grammars
from llmsrv.system.errors import RequestError

LETTERS = "abéè"  # the last two share their first byte
LONGEST = 4
PIECES = [b"<end>", *(bytes([byte]) for byte in range(255)), b"ab", b"aa", b"ba", "aé".encode(), b"\xa9b"]
VOCABULARY = SimpleNamespace(pieces=PIECES, control_ids=frozenset({0}), end_ids=frozenset({0}))
NAMES = ["root", "x", "y"]
REPEATS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{2,}": (2, 9), "{1,3}": (1, 3)}
ATOMS = {'"a"': {"a"}, '"b"': {"b"}, '"ab"': {"ab"}, '"aab"': {"aab"}, '"é"': {"é"}, '"è"': {"è"}, '""': {""},
         "[ab]": {"a", "b"}, "[aé]": {"a", "é"}, "[a-bè-é]": set(LETTERS)}  # fmt: skip


def joined(lefts, rights):
    """Texts are cut after LONGEST + 1 letters, so the longest ones stand for all that start that way."""
    tails = {size: {right[: LONGEST + 1 - size] for right in rights} for size in set(map(len, lefts))}
    return {left + tail for left in lefts for tail in tails[len(left)]}


def random_expression(rng, depth):
    """Its GBNF, and a function from the texts of the rules to its own."""
    kind = rng.choice(["atom", "atom", "rule"] + ["series", "series", "choice", "repeat"] * depth)
    if kind == "atom":
        atom = rng.choice(list(ATOMS))
        return atom, lambda _: ATOMS[atom]
    if kind == "rule":
        name = rng.choice(NAMES)
        return name, lambda texts: texts[name]
    (left, left_texts), (right, right_texts) = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    if kind == "series":
        return f"({left} {right})", lambda texts: joined(left_texts(texts), right_texts(texts))
    if kind == "choice":
        return f"({left} | {right})", lambda texts: left_texts(texts) | right_texts(texts)
    operator = rng.choice(list(REPEATS))
    least, most = REPEATS[operator]

    def repeated(texts):
        item, power, found = left_texts(texts), {""}, set()
        for count in range(most + 1):
            found |= power if count >= least else set()
            power = joined(power, item)
        return found

    return left + operator, repeated


def random_grammar(rng):
    bodies = {name: [random_expression(rng, rng.randint(0, 3)) for _ in range(2)] for name in NAMES}
    texts, previous = {name: set() for name in NAMES}, None
    while texts != previous:
        previous, texts = texts, {name: one[1](texts) | two[1](texts) for name, (one, two) in bodies.items()}
    return "".join(f"{name} ::= {one[0]} | {two[0]}\n" for name, (one, two) in bodies.items()), texts["root"]


def check_language(grammars, seed):
    rng = random.Random(seed)
    source, texts = random_grammar(rng)
    if not texts:
        with pytest.raises(RequestError, match="matches no text"):
            grammars.gbnf(source)
        return
    whole = {text.encode() for text in texts}
    prefixes = {text[:size] for text in whole for size in range(len(text) + 1)}
    tokens = [token for token, piece in enumerate(PIECES) if set(piece) <= set(LETTERS.encode())]
    pending, seen = [(b"", grammars.gbnf(source).start.deep_copy())], set()
    while pending:
        text, matcher = pending.pop(rng.randrange(len(pending)))
        mask = next_mask(matcher, VOCABULARY.end_ids, len(PIECES)).tolist()
        assert mask[0] & 1 == (text in whole), (source, text)
        for token in tokens:
            longer = text + PIECES[token]
            if len(longer.decode(errors="replace")) <= LONGEST:
                assert mask[token // 32] >> token % 32 & 1 == (longer in prefixes), (source, longer)
                if longer in prefixes and longer not in seen:
                    seen.add(longer)
                    pending.append((longer, matcher.deep_copy()))
                    assert pending[-1][1].consume_token(token)


def test_random_grammars():
    grammars = Grammars(VOCABULARY)
    for seed in range(120):
        check_language(grammars, seed)


@pytest.mark.slow
def test_random_grammars_that_are_too_costly_to_analyse(monkeypatch):
    def give_up(rules, budget):
        raise gbnf.OverBudgetError

    monkeypatch.setattr(gbnf, "choose_lexemes", give_up)
    grammars = Grammars(VOCABULARY)
    for seed in range(25):
        check_language(grammars, seed)
