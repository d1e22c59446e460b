"""Whole servers with many slots, a small pool or a short context."""

from contextlib import ExitStack

import pytest

from tests.server.running import bits, serve, together, tokens, wait_for
from tests.tiny import write_gguf


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="module")
def cramped(tiny_model, folder):
    """Differs from `tiny` in its threads, its step size and its pool, none of which may change a bit."""
    flags = "-c", 1024, "-np", 32, "-t", 2, "-b", 32, "-ub", 32, "-dt", 0.1, "--kv-unified", "-cb"
    with serve(tiny_model, *flags, "--slot-save-path", folder) as server:
        yield server


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    model = write_gguf(tmp_path_factory.mktemp("model") / "one.gguf", layers=1, context=256)
    with serve(model, "-np", 64, "--context-shift") as server:
        yield server


def test_threads_and_step_size_change_no_bit(cramped, tiny):
    assert bits(cramped.complete(tokens(201, 40), 16)) == bits(tiny.complete(tokens(201, 40), 16))


def test_churn_with_defragmentation_on_changes_no_bit(cramped, tiny):
    def ask(server, seed):
        return bits(server.complete(tokens(5 + seed * 53 % 90, seed), 4 + seed * 37 % 28))

    crowd = together(lambda seed: ask(cramped, seed), range(64))
    wait_for(lambda: cramped.busy() == 0)
    assert crowd[::8] == [ask(tiny, seed) for seed in range(0, 64, 8)]


def test_a_restore_makes_room_in_a_full_pool(cramped):
    first = cramped.complete(tokens(600, 101), 4, id_slot=0)
    saved = cramped.slot(0, "save", "long").json()["n_saved"]
    assert cramped.slot(0, "erase").json()["n_erased"] == saved
    together(lambda slot: cramped.complete(tokens(250, 110 + slot), 4, id_slot=slot), range(4))
    assert cramped.get("/kv").json()["pages"]["free"] == 0
    assert cramped.slot(0, "restore", "long").json()["n_restored"] == saved
    again = cramped.complete(tokens(600, 101), 4, id_slot=0)
    assert again["timings"]["cache_n"] == 599 and bits(again) == bits(first)


@pytest.mark.parametrize(("slot", "action", "name"), [(0, "save", "../out"), (0, "polish", "out"), (32, "save", "out")])
def test_a_bad_slot_action_is_refused_and_writes_nothing(cramped, folder, slot, action, name):
    assert cramped.refusal(f"/slots/{slot}?action={action}", filename=name)
    assert not (folder / name).exists()


def test_sixty_four_slots_all_stream_at_once(one_layer):
    with ExitStack() as streams:
        for _ in range(64):
            streams.enter_context(one_layer.endless_stream())
        assert one_layer.busy() == 64
    wait_for(lambda: one_layer.busy() == 0)


def test_shifted_keys_match_a_prefill_of_the_remaining_tokens(one_layer):
    """With one layer, a token's KV depends only on the token and its position."""

    def last_logprobs(result):
        return {top["id"]: top["logprob"] for top in result["completion_probabilities"][-1]["top_logprobs"]}

    prompt = tokens(240, 1)
    shifted = one_layer.complete(prompt, 40, n_keep=17, n_discard=150, n_probs=1024)
    remaining = prompt[:17] + prompt[167:] + shifted["tokens"][:-1]
    fresh = one_layer.complete(remaining, 1, cache_prompt=False, n_probs=1024)
    assert shifted["tokens_dropped"] == 150
    assert last_logprobs(shifted) == pytest.approx(last_logprobs(fresh), abs=0.02)
