"""What one key can learn of another, and do to it."""

import shutil
from pathlib import Path

import httpx
import pytest

from tests.server.running import CHAT, Server, serve, tokens, user

KEYS = "ann: ann-old\nann: ann-new\nben: ben-key\n"
RELEASED_FILE = Path(__file__).parents[1] / "kv" / "golden" / "tiny-v1.slot"
ROUTES = {
    "/completion": {"prompt": "a secret of some length", "n_predict": 1},
    "/v1/completions": {"prompt": "a secret of some length", "max_tokens": 1},
    CHAT: {"messages": user("a secret"), "max_tokens": 1},
    "/v1/responses": {"input": "a secret", "max_output_tokens": 1},
    "/v1/messages": {"messages": user("a secret"), "max_tokens": 1},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys").write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def server(tiny_model, folder, key_file):
    with serve(tiny_model, "--api-key-file", key_file, "-np", 3, "--context-shift", "--slot-save-path", folder) as it:
        yield it


def as_key(server, key):
    return Server(base_url=server.url, headers={"X-Api-Key": key}, timeout=60, trust_env=False)


@pytest.fixture
def clients(server):
    with as_key(server, "ann-old") as ann, as_key(server, "ann-new") as rotated, as_key(server, "ben-key") as ben:
        for client in (ann, ben):
            for number in range(3):
                client.slot(number, "erase").raise_for_status()
        yield ann, rotated, ben


def reused(client, seed, **more):
    return client.complete(tokens(40, seed), 1, **more)["timings"]["cache_n"]


def files(client):
    return {file["filename"]: file["read_only"] for file in client.get("/slots/files").json()["files"]}


def test_keys_of_one_name_share_a_cache_and_others_do_not(clients):
    ann, rotated, ben = clients
    assert [reused(client, 1) for client in (ann, ben, rotated, ben)] == [0, 0, 39, 39]
    assert [client.get("/props").json()["tenant"] for client in clients] == ["ann", "ann", "ben"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_salt_parts_the_users_of_one_key_on_every_route(clients, route):
    replies = [clients[0].call(route, **ROUTES[route], cache_salt=salt) for salt in ("one", "two", None, "one")]
    assert [reply["timings"]["cache_n"] > 0 for reply in replies] == [False, False, False, True]


def test_ollamas_chats_are_cached_for_their_tenant_and_salt(clients):
    ann, _, ben = clients
    ann.call("/api/chat", messages=user("a secret"), stream=False, options={"num_predict": 1}, cache_salt="one")
    askers = (ben, "one"), (ann, None), (ann, "one")
    replies = [client.call(CHAT, **ROUTES[CHAT], cache_salt=salt) for client, salt in askers]
    assert [reply["timings"]["cache_n"] > 0 for reply in replies] == [False, False, True]


def test_anothers_slots_show_only_as_busy_or_idle(clients):
    ann, _, ben = clients
    ann.complete(tokens(40, 2), 2, id_slot=1)
    with ann.endless_stream(id_slot=0, seed=12345):
        seen, brief = ben.get("/slots").json(), ben.get("/slots/overview").json()["slots"]
        assert all(not run["slots"] for run in ben.get("/kv").json()["runs"])
    assert [slot["state"] for slot in brief] == ["busy", "idle", "empty"]
    assert [slot["is_processing"] for slot in seen] == [True, False, False]
    assert all((slot["n_tokens"], slot["id_conversation"], slot.get("params")) == (0, None, None) for slot in seen)


def test_saving_and_erasing_reach_only_ones_own_slot(clients):
    ann, _, ben = clients
    reused(ann, 3, id_slot=0)
    assert ben.slot(0, "save", "theirs").json()["n_saved"] == ben.slot(0, "erase").json()["n_erased"] == 0
    assert reused(ann, 3, id_slot=0) == 39


def test_slot_files_are_their_tenants_own(clients, folder):
    ann, rotated, ben = clients
    reused(ann, 4, id_slot=0)
    ann.slot(0, "save", "mine").raise_for_status()
    assert "mine" not in files(ben)
    assert ben.slot(0, "restore", "mine").status_code == ben.delete("/slots/files/mine").status_code == 400
    assert ben.delete("/slots/files/..%2Fann%2Fmine").status_code == 400
    ben.slot(0, "save", "mine").raise_for_status()
    assert rotated.slot(1, "restore", "mine").json()["n_restored"] == 40
    assert (folder / "tenants" / "ann" / "mine").is_file()


def test_a_file_with_no_owner_is_restored_by_all_and_changed_by_none(clients, folder):
    shutil.copy(RELEASED_FILE, folder / "old")
    for client in clients:
        assert files(client)["old"] is True
        for refused in (client.slot(0, "save", "old"), client.delete("/slots/files/old")):
            assert refused.status_code == 403 and "tenants/" in refused.text
    assert (folder / "old").read_bytes() == RELEASED_FILE.read_bytes()
    clients[0].complete(tokens(9, 0), 0, id_slot=0)
    clients[0].slot(0, "save", "moved").raise_for_status()
    (folder / "tenants" / "ann" / "moved").rename(folder / "moved")
    assert clients[2].slot(0, "restore", "moved").json()["n_restored"] == 9


def test_a_restore_goes_back_under_its_salt_or_the_one_given(clients):
    ann = clients[0]
    reused(ann, 5, id_slot=0, cache_salt="one")
    ann.slot(0, "save", "salted").raise_for_status()
    ann.slot(0, "erase").raise_for_status()
    ann.slot(0, "restore", "salted").raise_for_status()
    ann.call("/slots/1?action=restore", filename="salted", cache_salt="two")
    assert [reused(ann, 5, cache_salt=salt) for salt in (None, "one", "two")] == [0, 39, 39]


def test_a_save_can_name_the_conversation_that_it_expects(clients, folder):
    ann = clients[0]
    first = ann.complete(tokens(40, 6), 1, id_slot=2)["id_conversation"]
    assert ann.get("/slots").json()[2]["id_conversation"] == first
    assert ann.call("/slots/2?action=save", filename="named", id_conversation=first)["n_saved"] == 40
    ann.complete(tokens(20, 7), 1, id_slot=2)
    assert "does not hold" in ann.refusal("/slots/2?action=save", 409, filename="named", id_conversation=first)
    restored = ann.slot(2, "restore", "named").json()
    assert restored["n_restored"] == 40
    ann.call("/slots/2?action=save", filename="named", id_conversation=restored["id_conversation"])


@pytest.mark.parametrize("flags", [("--api-key", "a,b", "--single-tenant"), ("--api-key", "a")])
def test_one_tenant_keeps_its_files_at_the_top_and_shares_all(tiny_model, tmp_path, flags):
    with serve(tiny_model, *flags, "--slot-save-path", tmp_path) as server:
        with as_key(server, "a") as first, as_key(server, flags[1][-1]) as second:
            assert [reused(first, 1, id_slot=0), reused(second, 1, id_slot=0)] == [0, 39]
            first.slot(0, "save", "ours").raise_for_status()
            assert (tmp_path / "ours").is_file() and files(second) == {"ours": False}
            second.delete("/slots/files/ours").raise_for_status()
        assert httpx.get(f"{server.url}/slots", trust_env=False).status_code == 401
