"""The Unigram tokenizer, from GGUF and from tokenizer.json."""

import base64
import json
import random
import struct

import pytest

from llmsrv.formats.files import BadFileError
from llmsrv.formats.tokenizer.from_folder import tokenizer_from_folder
from llmsrv.models.ranker import Ranker
from tests.formats.test_tokenizer import encode, from_metadata

MARKERS = ["<s>", "<pad>", "</s>", "<unk>"]
WORDS = {"▁": -2.0, "▁a": -2.5, "▁ab": -3.0, "bc": -1.0, "fi": -3.0, "▁<": -3.0}
LETTERS = "abcfis</>"
RULES = {"\uff1c": "<", "\ufb01": "fi", "\x01": "", "\n": " "}


def charsmap(rules):
    """Compiles rules to SentencePiece's double array, in which each node gets a block of its own here."""
    units, texts, blocks = [256 << 10, *[1 << 31] * 511], b"", {b"": 256}
    for source, target in rules.items():
        key = source.encode()
        for end in range(1, len(key) + 1):
            place = blocks[key[: end - 1]] ^ key[end - 1]
            if key[:end] not in blocks:
                blocks[key[:end]] = len(units)
                units[place] = (place ^ len(units)) << 10 | key[end - 1]
                units += [1 << 31] * 256
        units[place] |= 1 << 8
        units[blocks[key]] = 1 << 31 | len(texts)
        texts += target.encode() + b"\0"
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + texts


COMPILED = charsmap(RULES)


def pieces(letters):
    return dict.fromkeys(MARKERS, 0.0) | WORDS | dict.fromkeys(letters, -5.0)


def from_gguf(folder=None, letters=LETTERS, **values):
    scores = pieces(letters)
    usual = {
        "model": "t5",
        "tokens": list(scores),
        "scores": list(scores.values()),
        "token_type": [3, 3, 3, 2] + [1] * (len(scores) - 4),
        "precompiled_charsmap": list(COMPILED),
        **dict.fromkeys(("add_space_prefix", "remove_extra_whitespaces", "add_bos_token"), True),
        **{f"{role}_token_id": index for role, index in (("bos", 0), ("eos", 2), ("seperator", 2), ("unknown", 3))},
    }
    return from_metadata(family="bert", **usual | values)


def from_folder(folder, letters=LETTERS, compiled=COMPILED):
    scores, spaces = pieces(letters), {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": text, "special": True} for index, text in enumerate(MARKERS)],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(compiled).decode()},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]},
        "model": {"unk_id": 3, "vocab": list(scores.items())},  # the oldest files name no type
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return tokenizer_from_folder(folder, len(scores))


either = pytest.mark.parametrize("build", [from_gguf, from_folder])


def spelled(tokenizer, ids):
    return "|".join(tokenizer.decode([token]) for token in ids)


@either
def test_it_normalizes_and_takes_the_best_sum_of_scores(tmp_path, build):
    tokenizer = build(tmp_path)
    ids = encode(tokenizer, " abc  a\x01b\n\ufb01中文</s>a ", add_special=True)
    assert spelled(tokenizer, ids) == "<s>| a|bc| ab| |fi|<unk>|</s>| a|</s>"
    assert encode(tokenizer, "") == encode(tokenizer, " \n") == []


def test_a_piece_may_span_two_words():
    tokenizer = from_gguf(letters=[*LETTERS, "▁c▁c"])
    assert spelled(tokenizer, encode(tokenizer, "c c a")) == " c c| a"


def test_spaces_follow_the_file():
    tokenizer = from_gguf(remove_extra_whitespaces=False)
    assert spelled(tokenizer, encode(tokenizer, "a  a ")) == " a| | a| "
    assert spelled(tokenizer, encode(from_gguf(remove_extra_whitespaces=False, add_space_prefix=False), "a")) == "a"


@either
@pytest.mark.parametrize("letters", [LETTERS, "abcs/>", "abc"])
def test_text_never_makes_a_marker(tmp_path, build, letters):
    tokenizer, draw = build(tmp_path, letters), random.Random(0)
    atoms = [*MARKERS, "<", "\uff1c", "\x01", "s>", "/s>", "pad>", " ", "a", "中"]
    for _ in range(300):
        text = "".join(draw.choices(atoms, k=6))
        assert not {0, 1, 2} & set(encode(tokenizer, text, parse_special=False)), ascii(text)
    assert encode(tokenizer, "<s></s>") == [0, 2]


@either
def test_a_marker_that_stays_text_is_spelled_like_any_other(tmp_path, build):
    tokenizer = build(tmp_path)
    assert spelled(tokenizer, encode(tokenizer, "<s>a\uff1c/s>", parse_special=False)) == " <|s|>|a|<|/|s|>"


@either
def test_a_pair_of_texts_has_two_separators(tmp_path, build):
    tokenizer = build(tmp_path)
    ids, _ = Ranker("cls", tokenizer, None, False, None, None).prompt("a", "ab")
    assert spelled(tokenizer, ids) == "<s>| a|</s>|</s>| ab|</s>"


def test_a_charsmap_may_be_stored_as_signed_bytes():
    signed = [byte - 256 if byte > 127 else byte for byte in COMPILED]
    assert encode(from_gguf(precompiled_charsmap=signed), "\ufb01") == encode(from_gguf(), "fi")


@pytest.mark.parametrize(
    "values",
    [
        {"precompiled_charsmap": [1, 2]},
        {"precompiled_charsmap": [300] * 8},
        {"precompiled_charsmap": list(COMPILED[:900])},
        {"precompiled_charsmap": list(COMPILED[:-4])},
        {"precompiled_charsmap": [8, 0, 0, 0, *[255] * 8, 0]},
        {"scores": [float("nan")] * len(pieces(LETTERS))},
        {"unknown_token_id": -1},
    ],
)
def test_damage_is_refused_at_the_start(values):
    with pytest.raises(BadFileError):
        from_gguf(**values)


def test_a_damaged_charsmap_is_refused_or_works(tmp_path):
    draw, refused = random.Random(0), 0
    used = [place for place, byte in enumerate(COMPILED) if byte not in (0, 0x80)]
    for _ in range(100):
        damaged = bytearray(COMPILED)
        damaged[min(draw.choice(used) + draw.randrange(3), len(damaged) - 1)] = draw.randrange(256)
        try:
            assert encode(from_folder(tmp_path, compiled=damaged), "a".join(RULES))
        except BadFileError:
            refused += 1
    assert 0 < refused < 100
