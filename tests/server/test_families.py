"""Hybrids, windows, encoders and rerankers, over a real socket."""

import numpy as np
import pytest

from llmsrv.formats.hub import repositories
from llmsrv.models import load_model
from tests.models.cases import logits_of
from tests.models.family_files import write_file
from tests.models.head_cases import write_whole_folder
from tests.server.running import bits, serve, together, tokens

DOCUMENTS = ["Bananas are yellow.", "Paris is the capital and largest city of France.", "Berlin is in Germany."]


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4-small"])
def test_turns_and_restored_slots_compute_only_what_is_new(tmp_path, name):
    model, prompt = write_file(tmp_path / "model.gguf", name, "Q8_0"), tokens(300, 0)
    with serve(model, "--slot-save-path", tmp_path) as server:
        history = prompt + server.complete(prompt, 40, id_slot=0)["tokens"][:-1]
        server.slot(0, "save", "chat").raise_for_status()
        turns = [history + tokens(9, 1), prompt[:-2] + tokens(9, 2)]
        expected = [bits(server.complete(turn, 8, cache_prompt=False)) for turn in turns]
        for restored in (False, True):
            if restored:
                for number in range(4):
                    server.slot(number, "erase").raise_for_status()
                assert server.complete(turns[0][:200], 0, id_slot=1)["timings"]["cache_n"] == 0
                assert server.slot(2, "restore", "chat").json()["n_restored"] == len(history)
            results = together(lambda turn: server.complete(turn, 8, id_slot=0), turns)
            assert list(map(bits, results)) == expected
            assert results[0]["timings"]["prompt_n"] <= 9 and results[1]["timings"]["prompt_n"] <= 9 + 8


def test_an_encoder_embeds_without_a_flag_and_writes_no_text(tmp_path):
    with serve(write_file(tmp_path / "bert.gguf", "bert"), "--pooling", "mean", "-b", 64) as server:
        inputs = [tokens(length, 0) for length in (512, 3, 100, 40, 40)]
        at_once = [each["embedding"] for each in server.call("/v1/embeddings", input=inputs)["data"]]
        assert at_once == [server.call("/v1/embeddings", input=each)["data"][0]["embedding"] for each in inputs]
        said = server.refusal("/v1/embeddings", input=[tokens(5, 0), tokens(513, 0)])
        assert "input 1 (513 tokens)" in said and "split it" in said
        assert server.get("/v1/models").json()["models"][0]["capabilities"] == ["embedding"]
        assert "writes no text" in server.refusal("/completion", 501, prompt="Hello")
        assert "no classifier" in server.refusal("/v1/rerank", 501, query="a", documents=["b"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mpnet", "gemma-embedding-dense"])
def test_attention_by_distance_gives_the_same_bits_in_any_company(tmp_path, name):
    with serve(write_whole_folder(tmp_path / "model", name), "--pooling", "mean", "-b", 64) as server:
        inputs = [tokens(length, 0) for length in (510, 1, 100, 40, 300)]
        at_once = [each["embedding"] for each in server.call("/v1/embeddings", input=inputs)["data"]]
        assert at_once == [server.call("/v1/embeddings", input=each)["data"][0]["embedding"] for each in inputs]


@pytest.mark.slow
def test_a_reranker_may_classify_the_mean(tmp_path):
    path = write_file(tmp_path / "model.gguf", "modern-bert-mean-reranker")
    ranker = (model := load_model(path)).ranker
    expected = ranker.score(logits_of(model, ranker.prompt("Paris?", DOCUMENTS[1])[0]).mean(axis=0))
    with serve(path) as server:
        (result,) = server.call("/v1/rerank", query="Paris?", documents=DOCUMENTS[1:2])["results"]
    assert result["relevance_score"] == pytest.approx(expected, abs=5e-3)


@pytest.mark.slow
def test_a_real_embedder_pools_as_its_files_say():
    with serve(repositories.download("sentence-transformers/all-MiniLM-L6-v2")) as server:
        found = server.call("/v1/embeddings", input=["What is the capital of France?", *DOCUMENTS])["data"]
        query, *documents = (np.array(each["embedding"]) for each in found)
        assert query.shape == (384,) and np.argsort([query @ each for each in documents]).tolist() == [0, 2, 1]


@pytest.mark.slow
def test_a_real_reranker_in_both_dialects():
    with serve(repositories.download("cross-encoder/ms-marco-MiniLM-L6-v2"), "--reranking") as server:
        ask = {"query": "What is the capital of France?"}
        reply = server.call("/v1/rerank", documents=DOCUMENTS, top_n=2, return_documents=True, **ask)
        best, second = reply["results"]
        assert best["document"] == {"text": DOCUMENTS[1]} and best["relevance_score"] > 0 > second["relevance_score"]
        assert reply["usage"]["prompt_tokens"] == 49
        other = server.call("/rerank", texts=DOCUMENTS, **ask)
        assert len(other) == 3 and other[0] == {"index": 1, "score": best["relevance_score"]}
        assert "no `documents`" in server.refusal("/v1/rerank", documents=[], **ask)
        assert "`documents[1]` has an image" in server.refusal("/v1/rerank", documents=["a", {"image": "AA"}], **ask)
        assert "document 1 with the query" in server.refusal("/v1/rerank", documents=["a", "word " * 600], **ask)
        long = "Paris is the capital of France. " + "word " * 600
        cut, other_end = (
            server.call("/v1/rerank", documents=[DOCUMENTS[1], long], truncate=True, truncation_direction=side, **ask)
            for side in ("right", "Left")
        )
        scores = [{each["index"]: each["relevance_score"] for each in found["results"]} for found in (cut, other_end)]
        assert scores[0][0] == scores[1][0] == best["relevance_score"] and scores[0][1] > scores[1][1]
        assert server.call("/rerank", texts=[long], truncate=True, **ask)[0]["score"] == scores[0][1]
        assert server.call("/v1/rerank", documents=[long], truncate=True, **ask)["usage"]["prompt_tokens"] == 512
        cohere = server.call("/v2/rerank", documents=[DOCUMENTS[1], long], **ask)["results"]
        chances = {index: pytest.approx(1 / (1 + np.exp(-score))) for index, score in scores[0].items()}
        assert {each["index"]: each["relevance_score"] for each in cohere} == chances
        short = server.call("/v2/rerank", documents=[long], max_tokens_per_doc=7, **ask)
        assert short["meta"]["tokens"]["input_tokens"] == 17
        assert "`relevant_spans`" in server.refusal("/v2/rerank", documents=["a"], relevant_spans={}, **ask)
        assert "use /v1/rerank" in server.refusal("/v1/embeddings", 501, input="a")
        assert server.get("/v1/models").json()["models"][0]["capabilities"] == ["rerank"]


@pytest.mark.slow
def test_a_model_with_no_token_for_the_end_of_a_turn_stops_at_its_text():
    with serve(repositories.download("openai-community/gpt2")) as server:
        messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 3][:-1]
        (choice,) = server.call("/v1/chat/completions", messages=messages, temperature=0, max_tokens=30)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello", "stop")
