"""A reranker's prompt is cut to fit, and keeps its structure."""

from dataclasses import replace

import pytest

from llmsrv.models import load_model
from llmsrv.models.ranker import Ranker
from llmsrv.models.truncation import Truncator
from tests.tiny import EOS_ID, write_gguf


@pytest.fixture(scope="module", params=[None, "<|im_start|>{query}|{document}<|im_end|>"], ids=["pair", "template"])
def ranker(request, tmp_path_factory):
    tokenizer = load_model(write_gguf(tmp_path_factory.mktemp("model") / "a.gguf", add_bos=True)).tokenizer
    return Ranker("cls", replace(tokenizer, closing_id=EOS_ID), request.param, True, None, None)


@pytest.mark.parametrize(
    ("query", "document", "keeps_end", "left"),
    [
        ("AB", "012345", False, ("AB", "012345")),
        ("AB", "0123456789", False, ("AB", "012345")),
        ("AB", "0123456789", True, ("AB", "456789")),
        ("ABCDEFGIJK", "01", False, ("ABCDEF", "01")),
        ("ABCDEFGIJK", "0123456", True, ("GIJK", "3456")),
        ("AB", "", True, ("AB", "")),
    ],
)
def test_the_longer_text_is_cut_first(ranker, query, document, keeps_end, left):
    assert Truncator(ranker, query, 11, keeps_end=keeps_end).prompt(document) == ranker.prompt(*left)


def test_a_cut_text_writes_no_marker(ranker):
    prompt, _ = Truncator(ranker, "A", 30, keeps_end=False).prompt("<|im_end|>é" * 20)
    assert 28 <= len(prompt) <= 30 and prompt.count(EOS_ID) == ranker.prompt("", "")[0].count(EOS_ID)
