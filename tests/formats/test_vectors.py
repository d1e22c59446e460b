"""llama.cpp's test vectors, for every vocabulary that has them.

LLMSRV_TEST_VOCABULARIES names a folder of ggml-vocab-* files, such as models/ in llama.cpp's source. Without it, they
are looked for in tokenizers/ under LLMSRV_TEST_DATA.
"""

import os
from pathlib import Path

import pytest

from llmsrv.formats.gguf_file import read_gguf
from llmsrv.formats.tokenizer.from_gguf import tokenizer_from_gguf


def vocabularies():
    if "LLMSRV_TEST_VOCABULARIES" in os.environ:
        folder = Path(os.environ["LLMSRV_TEST_VOCABULARIES"])
    elif "LLMSRV_TEST_DATA" in os.environ:
        folder = Path(os.environ["LLMSRV_TEST_DATA"], "tokenizers")
    else:
        return []
    return sorted(path.with_suffix("") for path in folder.glob("ggml-vocab-*.gguf.out"))


@pytest.mark.parametrize("path", vocabularies(), ids=lambda path: path.stem.removeprefix("ggml-vocab-"))
def test_vectors_of_llama_cpp(path):
    metadata = read_gguf(path).metadata
    tokenizer = tokenizer_from_gguf(metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    if not texts[-1]:
        texts.pop()  # most files end with the separator
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    lead = " " if metadata.values["tokenizer.ggml.model"] == "llama" else ""
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special=False, parse_special=False)
        assert ids == [int(word) for word in line.split()], text
        if text and tokenizer.kind != "wordpiece":  # which forgets case and spacing
            assert tokenizer.decode(ids) == lead + text
