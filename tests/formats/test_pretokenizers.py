"""Every pre-tokenizer against llama.cpp, on awkward text and a vocabulary in which any two neighbours may merge."""

import json
import os
import random
import zlib
from pathlib import Path

import pytest

from llmsrv.formats.fields import Fields
from llmsrv.formats.tokenizer.from_gguf import tokenizer_from_gguf
from llmsrv.formats.tokenizer.pretokenizers import PRE_TOKENIZERS
from llmsrv.formats.tokenizer.tokenizer import BYTE_ALPHABET
from tests import tiny
from tests.models import oracles

GOLDEN = Path(__file__).with_name("golden-pretokenizers.json")

_ATOMS = [
    *"ab09 \n\r\t'.,/-$`_²Ⅳ中の한ა。！“😀\u00a0\u3000\u0301\u093eकéÉZ",  # noqa: RUF001
    *("  ", "\n\n", "'s", "'ll", "'RE", "2024", "\nabba\n", " the", "...", "<b>"),
]
# llama.cpp only approximates the rules that tell capitals from small letters, so these are left out for them.
# It also takes U+3000 for a plain space, where DeepSeek's first rules have it in a range.
_MARKS = "\u0301\u093e"
_APPROXIMATED = {
    **dict.fromkeys(("tekken", "gpt-4o", "llama4", "minimax-m2", "kanana2"), f"{_MARKS}éÉა"),
    "granite-embed-multi-97m": "éÉა",
    "kimi-k2": f"{_MARKS}ÉZ",
    **dict.fromkeys(("deepseek-coder", "deepseek-llm"), "\u3000"),
}


def _vocabulary():
    """Has a merge for each pair of bytes, and one word that no merges build."""
    letters = [BYTE_ALPHABET[byte] for byte in sorted(set("".join(_ATOMS).encode()))]
    pairs = [(first, second) for first in letters for second in letters]
    random.Random(0).shuffle(pairs)
    return [*tiny.SPECIALS, *BYTE_ALPHABET, "abba", *map("".join, pairs)], list(map(" ".join, pairs))


_TOKENS, _MERGES = _vocabulary()


def metadata(name):
    types = [3] * len(tiny.SPECIALS) + [1] * (len(_TOKENS) - len(tiny.SPECIALS))
    values = {"model": "gpt2", "pre": name, "tokens": _TOKENS, "merges": _MERGES, "token_type": types}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def texts(name):
    atoms, draw = [atom for atom in _ATOMS if atom not in list(_APPROXIMATED.get(name, ""))], random.Random(1)
    return ["".join(draw.choices(atoms, k=length)) for length in (*range(1, 60), 2000)]


def ours(name):
    tokenizer = tokenizer_from_gguf(Fields(Path("m.gguf"), metadata(name)))
    return [tokenizer.encode(text, add_special=False, parse_special=False) for text in texts(name)]


def digest(ids):
    return zlib.crc32(json.dumps(ids).encode())


@pytest.mark.parametrize("name", {rule: name for name, rule in PRE_TOKENIZERS.items()}.values())
def test_it_gives_what_llama_cpp_gave(name):
    assert digest(ours(name)) == json.loads(GOLDEN.read_text())[name]


@pytest.mark.oracle
@pytest.mark.skipif(
    not (oracles.PEER and os.environ.get("LLMSRV_PEER_SOURCE")),
    reason="set LLMSRV_PEER_SOURCE, and LLMSRV_PEER_SERVER to a build of it; packaged builds lack the newer rules",
)
@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_it_matches_llama_cpp(tmp_path, name):
    rows = len(_TOKENS) - tiny.VOCAB_SIZE
    path = tiny.write_gguf(tmp_path / "model.gguf", metadata=metadata(name), padding_rows=rows, tied=True)
    with oracles.llama_server(path, "-c", "256") as client:
        theirs = [client.post("/tokenize", json={"content": text}).json()["tokens"] for text in texts(name)]
    for text, found, expected in zip(texts(name), ours(name), theirs, strict=True):
        assert found == expected, ascii(text)
    if os.environ.get("LLMSRV_WRITE_GOLDEN"):
        GOLDEN.write_text(json.dumps(json.loads(GOLDEN.read_text()) | {name: digest(theirs)}, indent=1) + "\n")
