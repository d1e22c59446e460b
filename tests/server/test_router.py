"""Several models behind one port."""

import json
import shutil
import subprocess

import httpx
import pytest

from benchmarks import swaps
from tests.server.running import CHAT, COMMAND, environment, serve, tokens, user, wait_for
from tests.tiny import write_gguf

KEY = {"Authorization": "Bearer k"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        write_gguf(path / f"{name}.gguf", seed=seed, context=8192)
    (path / "bad.gguf").write_text("not a model")
    return path


@pytest.fixture(scope="module")
def router(folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    flags = "--models-dir", folder, "--models-max", 1, "-c", 8192, "-np", 2, "--metrics", "--slot-save-path", scratch
    env = {"HF_HUB_CACHE": str(scratch / "cache")}
    own = "-a", "a", "--embeddings", "--pooling", "mean"
    with serve(folder / "a.gguf", *own, *flags, "--api-key", "k", env=env, headers=KEY) as server:
        yield server


def states(server):
    return {each["id"]: each["status"]["value"] for each in server.get("/models").json()["data"]}


def test_after_a_swap_a_long_chat_computes_only_its_new_tokens(router):
    def turn(messages):
        reply = router.call(CHAT, model="a", messages=messages, max_tokens=4, grammar='root ::= "q"')
        return reply["choices"][0]["message"], reply["timings"]

    history = user("q" * 4096)
    answer, first = turn(history)
    router.complete("one", 1, model="b")
    assert states(router)["a"] == "unloaded"
    _, second = turn([*history, answer, *user("more")])
    assert second["cache_n"] >= first["prompt_n"] + first["cache_n"] >= 4096 and second["prompt_n"] < 32


def test_every_dialect_goes_by_the_name(router):
    for route, body in (
        (CHAT, {"messages": user("x"), "max_tokens": 1}),
        ("/v1/messages", {"messages": user("x"), "max_tokens": 1}),
        ("/v1/responses", {"input": "x", "max_output_tokens": 1}),
        ("/v1/completions", {"prompt": "x", "max_tokens": 1}),
        ("/completion", {"prompt": "x", "n_predict": 1}),
    ):
        assert router.call(route, model="b", **body)["model"] == "b"
        assert router.call(f"{route}?model=b", **body)["model"] == "b"
        unknown = router.post(route, json=body | {"model": "d"})
        assert unknown.status_code == 404 and "a, b, bad, c" in unknown.json()["error"]["message"]
    assert "must be a string" in router.refusal("/tokenize", content="x", model=7)
    assert "not loaded" in router.refusal("/tokenize?autoload=false", content="x", model="c")
    assert router.call("/v1/embeddings", input="x")["model"] == "a"


def test_a_slot_is_erased_across_a_swap(router):
    held = router.complete(tokens(50, 9), 1, model="b", id_slot=1)["id_conversation"]
    router.call("/models/unload", model="b")
    assert "does not hold" in router.refusal("/slots/1?action=erase", 409, model="b", id_conversation="another")
    assert router.call("/slots/1?action=erase", model="b", id_conversation=held)["n_erased"] == 50
    assert states(router)["b"] == "unloaded"
    assert router.complete(tokens(50, 9), 1, model="b")["timings"]["cache_n"] == 0


def test_loading_is_reported_and_monitors_load_nothing(router):
    with router.stream("GET", "/models/sse") as stream:
        lines, seen = stream.iter_lines(), []
        next(lines)
        assert router.call("/models/load", model="c") == {"success": True}
        while "loaded" not in seen:
            if (line := next(lines)).startswith("data: ") and (event := json.loads(line[6:]))["model"] == "c":
                seen.append(event["data"].get("progress", {}).get("current") or event["data"]["status"])
    assert seen == ["queue", "files", "memory", "weights", "loaded"]
    assert router.get("/props?model=a").json()["model_alias"] == "a" and router.get("/props").json()["role"] == "router"
    assert router.get("/slots/overview?model=a").json()["state"] == "unloaded"
    assert router.get("/metrics?model=a").is_success and len(router.get("/slots?model=c").json()) == 2
    assert [router.metric(f'llmsrv:model_loaded{{model="{name}"}}') for name in "ac"] == [0, 1]
    assert router.metric('llamacpp:requests_processing{model="c"}') == 0
    assert router.get("/v1/models/c").json()["memory"] == {
        "CPU": router.metric('llmsrv:memory_booked_bytes{memory="CPU"}')
    }


def test_looks_and_refused_requests_evict_nothing(router):
    router.complete(tokens(40, 3), 1, model="b", id_slot=0)
    router.call("/slots/0?action=save", model="b", filename="of-b")
    router.complete("one", 1, model="a")
    assert router.get("/slots?model=b").json()[0]["n_tokens"] == 40
    for query in ("", "?model=b", "?model=c"):
        (file,) = router.get(f"/slots/files{query}").json()["files"]
        assert file["filename"] == "of-b" and bool(file["problem"]) == (query == "?model=c")
    assert router.delete("/slots/files/of-b").is_success
    assert router.get("/kv?model=b").json()["n_pages"] == router.call("/kv/defrag", model="b")["n_moved"] == 0
    for route in ("/v1/embeddings", "/embedding", "/api/embed", "/v1/rerank", "/v2/rerank"):
        body = {"model": "b", "input": "x", "query": "x", "documents": ["x"]}
        assert router.post(route, json=body).status_code == 501
    assert "no saved slot" in router.refusal("/slots/0?action=restore", model="b", filename="of-b")
    assert "no slot 2" in router.refusal("/slots/2?action=save", model="b", filename="x")
    assert states(router)["a"] == "loaded"


def test_a_refusal_names_the_models_that_can_serve_the_route(router):
    assert "give one of: a" in router.refusal("/v1/embeddings", 501, model="b", input="x")
    assert "serve a reranker" in router.refusal("/v1/rerank", 501, query="x", documents=["x"])


def test_what_clients_may_not_do_or_see(router, folder):
    assert "bad.gguf" in router.refusal("/tokenize", 500, content="x", model="bad")
    assert "--models-download" in router.refusal("/models", 403, model="o/r")
    assert router.delete("/models?model=b").status_code == 403
    with httpx.Client(base_url=router.url, trust_env=False) as stranger:
        assert str(folder) in router.get("/models").text and str(folder) not in stranger.get("/models").text
        assert [stranger.get(path).status_code for path in ("/models?reload=1", "/models/sse", "/health")] == [
            401,
            401,
            200,
        ]


def test_the_folder_is_read_again_on_request(router, folder):
    shutil.copy(folder / "b.gguf", folder / "new.gguf")
    router.get("/models?reload=1")
    router.complete("one", 1, model="new")
    (folder / "new.gguf").unlink()
    assert "new" not in router.get("/models?reload=1").text
    wait_for(lambda: router.metric('llmsrv:memory_booked_bytes{memory="CPU"}') == 0)


@pytest.mark.slow
def test_top_lists_the_models(router):
    router.complete("one", 1, model="b")
    words = [*COMMAND, "top", router.url, "--api-key", "k", "-i", "0.1", "-m", "b"]
    shown = subprocess.run(words, capture_output=True, text=True, env=environment(), check=True).stdout
    assert "llmsrv top  b" in shown and "unloaded" in shown and "0 of 2 busy" in shown


@pytest.mark.slow
def test_sixteen_clients_use_three_models_in_room_for_two(folder):
    result = swaps.run([folder / f"{name}.gguf" for name in "abc"], seconds=3, threads=2)
    print(result)
    assert result.passed, result
