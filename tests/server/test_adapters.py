"""LoRA adapters through the API: choosing them, their default scales, and what is stored of their KV."""

import pytest

from tests.models.adapter_files import random_pairs, write_gguf, write_peft
from tests.server.running import CHAT, bits, serve, together, tokens, user

PROMPT = tokens(300, 1)
NONE, LEGAL, POET = ([{"id": 0, "scale": 0}], [{"id": 0, "scale": 1}], [{"id": 1, "scale": 0.5}])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    write_gguf(folder / "legal.gguf", random_pairs({"blk.0.attn_k": (32, 64), "blk.1.ffn_gate": (128, 64)}))
    write_peft(folder / "poet", random_pairs({"model.layers.0.self_attn.v_proj": (32, 64)}, seed=1))
    return folder


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    adapters = "--lora", folder / "legal.gguf", "--lora-scaled", f"{folder / 'poet'}:0.5"
    stored = "--slot-save-path", folder, "--cache-disk-path", folder / "tier"
    flags = "--embeddings", "--pooling", "mean", "--api-key", "ann,bob", "--context-shift", "-md", tiny_model
    with serve(tiny_model, *adapters, *stored, *flags, headers={"X-Api-Key": "ann"}) as server:
        yield server


def test_each_choice_has_its_own_bits_and_its_own_cache(server, tiny):
    choices = [NONE, LEGAL, POET, LEGAL + POET, [{"id": 0, "scale": -1}]]
    alone = [server.complete(PROMPT, 6, lora=each) for each in choices]
    assert [each["timings"]["cache_n"] for each in alone] == [0] * 5
    assert len({str(bits(each)) for each in alone}) == 5
    assert bits(alone[0]) == bits(tiny.complete(PROMPT, 6))
    assert alone[3]["generation_settings"]["lora"] == LEGAL + POET
    mixed = together(lambda each: server.complete(PROMPT, 6, lora=each, cache_prompt=False), choices)
    assert list(map(bits, mixed)) == list(map(bits, alone))
    for fields, same in (
        ({}, 3),
        ({"lora": []}, 3),
        ({"model": "gpt-4"}, 3),
        ({"model": "poet"}, 2),
        ({"model": "poet", "lora": LEGAL}, 3),
    ):
        again = server.complete(PROMPT, 6, **fields)
        assert bits(again) == bits(alone[same]) and again["timings"]["cache_n"] > 0


def test_a_near_miss_of_an_adapters_name_is_refused(server):
    for name in ("Legal", "le_gal", "legal.gguf", "adapters/poet/", "poat", "leagl:latest"):
        assert "tiny.gguf, legal, poet" in server.refusal("/completion", 404, prompt="x", n_predict=1, model=name)
    for name in ("gpt-4", "tiny", "default", "poet:latest"):
        assert server.call("/tokenize", content="x", model=name)["tokens"]


def test_an_adapter_is_a_model_to_every_route(server):
    listed = server.get("/v1/models").json()["data"]
    assert [(each["id"], each.get("parent")) for each in listed] == [
        ("tiny.gguf", None),
        ("legal", "tiny.gguf"),
        ("poet", "tiny.gguf"),
    ]
    assert server.get("/v1/models/poet").json() == listed[2]
    chat = {"messages": user("hi"), "max_tokens": 2, "temperature": 0, "logprobs": True}
    for route, body, part in ((CHAT, chat, "choices"), ("/v1/embeddings", {"input": "hi"}, "data")):
        named, by_id, other = (
            server.call(route, **body, **how)[part] for how in ({"model": "legal"}, {"lora": LEGAL}, {"model": "poet"})
        )
        assert named == by_id != other
    tags = [each["name"] for each in server.get("/api/tags").json()["models"]]
    assert tags == ["tiny.gguf:latest", "legal:latest", "poet:latest"]
    legal, poet = (server.call("/api/embed", model=name, input="hi")["embeddings"][0] for name in tags[1:])
    assert legal == pytest.approx(named[0]["embedding"]) and poet == pytest.approx(other[0]["embedding"])


def test_default_scales_are_a_tenants_own_and_leave_running_requests_alone(server, folder):
    def scales(key):
        return [each["scale"] for each in server.get("/lora-adapters", headers={"X-Api-Key": key}).json()]

    assert [each["path"] for each in server.get("/lora-adapters").json()] == [
        str(folder / "legal.gguf"),
        str(folder / "poet"),
    ]
    with server.endless_stream(temperature=0) as events:
        assert server.post("/lora-adapters", json=POET).json() == {"success": True}
        assert (scales("ann"), scales("bob")) == ([0, 0.5], [1, 0.5])
        assert bits(server.complete(PROMPT, 3)) == bits(server.complete(PROMPT, 3, lora=POET))
        [running] = [slot for slot in server.get("/slots").json() if slot["is_processing"]]
        assert running["params"]["lora"] == LEGAL + POET and next(events)
    server.post("/lora-adapters", json=LEGAL + POET)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ([{"id": 2, "scale": 1}], "no adapter has the id 2"),
        ([{"id": -1, "scale": 1}], "no adapter has the id -1"),
        ([{"id": 0}], "scale"),
        ([{"id": 0, "scale": 1e30}], "100"),
        (LEGAL + LEGAL, "listed twice"),
        ({"id": 0, "scale": 1}, "array"),
    ],
)
def test_bad_scales_are_refused(server, scales, message):
    assert message in server.refusal("/completion", prompt="hi", lora=scales)
    reply = server.post("/lora-adapters", json=scales)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


@pytest.mark.slow
def test_stored_kv_goes_by_an_adapters_content_and_not_by_its_id(tiny_model, folder, tmp_path):
    stored = "--slot-save-path", tmp_path, "--cache-disk-path", tmp_path / "tier", "--lora-init-without-apply"
    with serve(tiny_model, "--lora", f"{folder / 'legal.gguf'},{folder / 'poet'}", *stored) as first:
        assert [each["scale"] for each in first.get("/lora-adapters").json()] == [0, 0]
        replies = {}
        for name, prompt in (("legal", PROMPT), ("poet", PROMPT[:99])):
            replies[name] = first.complete(prompt, 4, model=name, id_slot=0)
            assert first.slot(0, "save", name).status_code == 200
        on_disk = first.complete(tokens(300, 2), 4, model="poet")
    with serve(tiny_model, "--lora", folder / "poet", *stored) as second:
        assert "an adapter that is not loaded" in second.slot(0, "restore", "legal").text
        assert second.slot(0, "restore", "poet").status_code == 200
        for prompt, before in ((PROMPT[:99], replies["poet"]), (tokens(300, 2), on_disk)):
            assert second.complete(prompt, 4)["timings"]["cache_n"] == 0
            again = second.complete(prompt, 4, model="poet")
            assert bits(again) == bits(before) and again["timings"]["cache_n"] > 90
        assert second.complete(PROMPT, 4, model="poet")["timings"]["cache_n"] < 110


@pytest.mark.slow
def test_a_router_finds_an_adapters_model_and_keeps_its_scales_and_cache_over_a_swap(tiny_model, folder):
    poet = "--lora", folder / "poet"
    flags = "-a", "a", *poet, "-m", tiny_model, "-a", "b", "--lora", folder / "legal.gguf", *poet, "--models-max", 1
    with serve(tiny_model, *flags, "--lora-init-without-apply") as router:
        listed = [(each["id"], each.get("parent")) for each in router.get("/v1/models").json()["data"]]
        assert listed == [("a", None), ("poet", "a"), ("b", None), ("legal", "b"), ("poet-1", "b")]
        router.post("/lora-adapters?model=a", json=[{"id": 0, "scale": 1}]).raise_for_status()
        first = router.complete(PROMPT, 4, model="a")
        assert bits(router.complete(PROMPT, 4, model="poet-1:latest")) == bits(first)
        plain = router.complete(PROMPT, 4, model="b")
        assert router.get("/lora-adapters?model=a").json()[0]["scale"] == 1
        off = router.complete(PROMPT, 4, model="a", lora=NONE)
        assert bits(off) == bits(plain) != bits(first) and off["timings"]["cache_n"] == 0
        again = router.complete(PROMPT, 4, model="poet")
        assert bits(again) == bits(first) and again["timings"]["cache_n"] > 250
