"""Images are encoded in steps and only when they must be, and a failure ends only its own request."""

import asyncio
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from llmsrv.engine.images.encoding import Encoding, RowCosts
from llmsrv.engine.prompt import Prompt
from llmsrv.engine.service.engine_service import EngineService
from llmsrv.engine.service.slot_actions import SlotActions
from llmsrv.graph.tower import Pass
from llmsrv.kv import slots
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.store.slot_folder import SlotFolder
from llmsrv.kv.tenants import ANYONE, Tenant
from llmsrv.system.errors import ConflictError, NotEnabledError, RequestError, ServerError
from tests.engine.pictures import TOWER, compiled_tower, picture, pixels_of
from tests.engine.pretend_runners import FlakyRunner
from tests.engine.rig import MODELS, Letters, Rig, ask, bits, fingerprint_of, prompt_of

TOKENS = prompt_of(70, 1)
ANN = Tenant("ann", "apart")


def seeing(*arguments, **options):
    return Rig(*arguments, sees=True, **options)


def never():
    raise AssertionError("the pixels were asked for")


def recorded(rig):
    batches = []
    rig.runner.fails = batches.append
    return batches


def test_an_image_is_encoded_once_for_its_tenant_and_salt_until_its_slots_are_erased():
    rig = seeing(40)

    def encoded(start, *, tenant=ANYONE, **more):
        before = rig.engine.stats.encoded_tiles
        bits(rig.run(ask(TOKENS, 1, media=(picture(1, start, 30),), slot=0, **more), tenant=tenant))
        return rig.engine.stats.encoded_tiles - before

    assert [encoded(20), encoded(20), encoded(5)] == [1, 0, 0]
    assert [encoded(20, tenant=ANN), encoded(20, salt=b"s" * 16), encoded(20, reuse_cache=False)] == [1, 1, 1]
    rig.engine.erase(rig.slots[0])
    assert [encoded(20), encoded(6, tenant=ANN)] == [1, 0]


def test_requests_that_arrive_together_share_one_encoding():
    rig = seeing(40)
    jobs = [rig.submit(ask(TOKENS, 2, media=(picture(1, start, 30),))) for start in (0, 0, 9)]
    rig.drain()
    assert rig.engine.stats.encoded_tiles == 1
    assert all(bits(job.result) == bits(rig.solo(job.request)) for job in jobs)


def test_more_images_than_the_embeddings_have_room_for():
    rig = seeing(40, embedding_tokens=40)
    media = [tuple(picture(3 * job + at, 22 * at, 20) for at in range(3)) for job in range(3)]
    jobs = [rig.submit(ask(TOKENS, 2, media=each)) for each in media]
    while rig.engine.step():
        assert rig.engine.encoder.cache.size <= rig.engine.encoder.cache.capacity
    assert rig.engine.stats.encoded_tiles == 9
    assert all(bits(job.result) == bits(rig.solo(job.request)) for job in jobs)


def test_a_stream_waits_for_a_few_rows_of_the_tower_or_a_chunk_of_a_prompt_and_never_both():
    rig = seeing(60, step_tokens=13)
    stream = rig.submit(ask([1, 2], 300))
    while not stream.sequence.made:
        rig.engine.step()
    jobs = [rig.submit(ask(TOKENS, 1, media=(picture(1, 0, 40),))), rig.submit(ask(prompt_of(200, 2), 1))]
    mixed = 0
    while not all(job.result for job in jobs):
        made, tower_steps = stream.sequence.made, len(rig.tower_runner.batches)
        rig.engine.step()
        has_prompt = max(rig.runner.batches[-1]) > 1
        assert stream.sequence.made == made + 1
        assert len(rig.tower_runner.batches) - tower_steps <= (0 if has_prompt else 1)
        mixed += has_prompt and tower_steps > 0 and not rig.engine.stats.encoded_tiles
    assert mixed > 5 and max(map(sum, rig.tower_runner.batches)) < 40


def test_steps_grow_to_fit_their_time():
    costs, work = RowCosts(), Pass(1, np.empty((1024, 0)))
    costs.observe(work, 16, 16 * 0.0004)
    assert [costs.rows_within(seconds, work) for seconds in (0, 0.021, 0.04, 0.25)] == [4, 48, 96, 576]
    assert costs.rows_within(0.04, work._replace(rows=np.empty((2048, 0)))) == 48


def test_windows_are_never_cut():
    def encode(pixels):
        return (yield Pass(3, np.ones((39, 32), np.float32), windows=[9, 4, 3, 17, *[1] * 6]))

    runner = compiled_tower(FlakyRunner, 40).runner
    encoding = Encoding(picture(1, 0, 5).tile, replace(TOWER, encode=encode), [0, 1, 2], lambda: None)
    while (embeddings := encoding.step(runner, RowCosts(), 1)) is None:
        pass
    assert runner.batches == [[9, 4, 3], [17], [1, 1, 1], [1, 1, 1]] and (embeddings == embeddings[0]).all()


@pytest.mark.parametrize(("tokens", "tenant", "at_once"), [(20, ANYONE, 2), (25, ANYONE, 1), (40, ANN, 2)])
def test_only_a_far_smaller_tile_or_another_tenants_shares_the_tower(tokens, tenant, at_once):
    rig = seeing(40)
    rig.submit(ask(TOKENS, 1, media=(picture(1, 0, 40),)))
    rig.engine.step()
    rig.submit(ask(TOKENS, 1, media=(picture(2, 0, tokens),)), tenant=tenant)
    for _ in range(6):
        rig.engine.step()
    assert len(rig.engine.encoder.encodings) == at_once and len(rig.tower_runner.batches) == 7 - at_once


def test_cancelling_stops_the_encoding_and_the_decoding():
    rig, pixels = seeing(40), Future()
    jobs = [
        rig.submit(ask(TOKENS, 1, media=(each,)))
        for each in (picture(1, 0, 40), picture(2, 0, 10, pixels=lambda: pixels))
    ]
    for _ in range(3):
        rig.engine.step()
    steps = len(rig.tower_runner.batches)
    for job in jobs:
        rig.engine.cancel(job.sequence)
    rig.drain()
    assert 0 < steps == len(rig.tower_runner.batches) and pixels.cancelled() and not rig.engine.encoder.encodings


@pytest.mark.parametrize("fault", ["pixels", "tower"])
def test_a_failure_ends_only_its_own_request(fault):
    rig, pixels = seeing(40), Future()
    doomed = rig.submit(ask(TOKENS, 1, media=(picture(1, 0, 10, pixels=lambda: pixels),)))
    others = [rig.submit(ask(TOKENS, 9, media=media)) for media in ((), (picture(1, 3, 10),))]
    others.append(rig.submit(ask(TOKENS, 2, media=(picture(2, 0, 40),)), tenant=ANN))
    for _ in range(4):
        rig.engine.step()
    if fault == "pixels":
        pixels.set_exception(RequestError("damaged"))
    else:
        pixels.set_result(pixels_of(1, 2, 5))
        rig.tower_runner.fails = lambda batch: batch.spans[0].seen == 10 and not doomed.result
    rig.drain()
    assert isinstance(doomed.result, RequestError if fault == "pixels" else ServerError)
    assert all(bits(job.result) == bits(rig.solo(job.request)) for job in others)
    assert not rig.engine.stats.failed_steps


def test_what_cannot_be_served_is_refused():
    with pytest.raises(NotEnabledError, match="--mmproj"):
        Rig().engine.check(ask(TOKENS, 1, media=(picture(1, 0, 10),)))
    with pytest.raises(RequestError, match="--image-max-tokens"):
        seeing().engine.check(ask(TOKENS, 1, media=(picture(1, 0, 45),)))
    with pytest.raises(RequestError, match="log-probabilities"):
        seeing(model="both ways").engine.check(ask(TOKENS, 1, media=(picture(1, 0, 10),), prompt_logprobs=True))


def test_positions_on_three_axes():
    rig = seeing(model="axes", step_tokens=7)
    batches = recorded(rig)
    rig.run(ask(prompt_of(14, 0), 2, media=(picture(1, 2, 10),)))
    found = np.concatenate([np.broadcast_to(each.rope_positions().T, (3, len(each.tokens))).T for each in batches])
    image = [[2, 2 + y, 2 + x] for y in range(2) for x in range(5)]
    assert found.tolist() == [[0] * 3, [1] * 3, *image, [7] * 3, [8] * 3, [9] * 3]


@pytest.mark.parametrize(
    ("keep", "discard", "dropped", "positions", "starts"),
    [(2, 5, 23, 13, [7]), (9, 1, 1, 1, [4, 15, 29]), (26, 5, 14, 9, [4, 15]), (0, 4, 4, 4, [0, 11, 26])],
)
def test_a_shift_cuts_no_image(keep, discard, dropped, positions, starts):
    rig = seeing(context_length=48, model="axes", context_shift=True)
    batches, media = recorded(rig), (picture(1, 4, 10), picture(2, 15, 10, continues_image=True), picture(3, 30, 10))
    result = rig.run(ask(prompt_of(47, 0), 2, media=media, keep=keep, discard=discard, slot=0))
    assert result.dropped_tokens == dropped and [each.start for each in rig.slots[0].contents.media] == starts
    assert {move.position_delta for move in batches[-1].moves} - {0} == {-positions}
    assert batches[-1].positions == [47 - 15 - positions]


@pytest.mark.parametrize("model", ["both ways", "both ways windowed"])
def test_an_image_that_sees_both_ways_is_computed_in_one_step_and_never_resumed_within(model):
    rig = seeing(40, model=model, step_tokens=7, tight=True)
    batches, media = recorded(rig), (picture(1, 10, 30), picture(2, 40, 20))
    first = ask(TOKENS[:60], 3, media=media)
    results = [rig.run(first), rig.run(first)]
    spans = [span for batch in batches for span in batch.spans]
    assert [image for span in spans for image in span.images] == [(10, 40), (40, 60), (40, 60)]
    assert results[1].cached_tokens == 40 and bits(results[0]) == bits(results[1]) == bits(rig.solo(first))


@pytest.mark.parametrize("model", ["plain", "axes recurrent", "both ways windowed"])
def test_a_second_question_computes_only_its_own_tokens_also_after_a_restart(model, tmp_path):
    mark, media = fingerprint_of(model=model), (picture(1, 20, 30),)
    first = ask(TOKENS, 3, media=media, slot=0)
    second = ask([*TOKENS[:50], *prompt_of(9, 5)], 3, media=(picture(1, 20, 30, pixels=never),))

    async def served(mark, act, **options):
        rig = seeing(40, model=model, **options)
        service = EngineService(rig.runner, Letters, rig.settings, None, 4, tower=rig.tower)
        actions = SlotActions(service, SlotFolder(tmp_path, mark))
        try:
            done = await act(service, actions)
            (answer,) = await service.submit([second], ANYONE).finished()
            return done, answer, service.engine.stats.encoded_tiles
        finally:
            await service.close(actions.close)

    async def talk_and_save(service, actions):
        await service.submit([first], ANYONE).finished()
        return await actions.save(0, "chat", ANYONE)

    async def restore_and_save(service, actions):
        restored = await actions.restore(1, "chat", ANYONE)
        await actions.save(1, "again", ANYONE)
        return restored.computed

    _, expected, _ = asyncio.run(served(mark, talk_and_save))
    assert expected.cached_tokens == 50
    for other, computed in ((mark, 0), (replace(mark, sight=b"s" * 16), 52), (replace(mark, numerics=b"n" * 16), 72)):
        done, answer, tiles = asyncio.run(served(other, restore_and_save))
        assert answer.cached_tokens == 50 and bits(answer) == bits(expected) and tiles == min(1, computed)
        assert done == computed or (model != "plain" and done > computed > 0)
        assert SlotFolder(tmp_path, other).load("again", 100, 100).media[0].keys() == media[0].keys()


@pytest.mark.parametrize("model", ["axes", "both ways windowed"])
@pytest.mark.parametrize(("discard", "images_left"), [(5, 1), (35, 0)])
def test_a_slot_is_saved_and_restored_after_a_shift_has_dropped_images(model, discard, images_left, tmp_path):
    async def run():
        rig = seeing(context_length=48, model=model, context_shift=True)
        service = EngineService(rig.runner, Letters, rig.settings, None, 4, tower=rig.tower)
        actions = SlotActions(service, SlotFolder(tmp_path, fingerprint_of(model=model)))
        request = ask(TOKENS[:47], 3, media=(picture(1, 4, 10), picture(2, 30, 10)), keep=2, discard=discard, slot=0)
        try:
            (done,) = await service.submit([request], ANYONE).finished()
            saved, _ = await actions.save(0, "chat", ANYONE)
            assert (
                done.dropped_tokens and (await actions.restore(1, "chat", ANYONE)).tokens == saved == done.held_tokens
            )
            before, after = (slot.contents for slot in service.engine.slots.of()[:2])
            assert after.keys == before.keys and len(after.media) == images_left
        finally:
            await service.close(actions.close)

    asyncio.run(run())


def test_idle_slots_keep_images_only_up_to_a_total(tmp_path, monkeypatch):
    async def run():
        rig = seeing()
        service = EngineService(rig.runner, Letters, rig.settings, None, 4, tower=rig.tower)
        actions = SlotActions(service, SlotFolder(tmp_path, fingerprint_of()))
        try:
            for slot in range(2):
                request = ask(TOKENS, 1, slot=slot, media=(picture(slot, 20, 10, file_bytes=60),))
                await service.submit([request], ANYONE).finished()
            await actions.save(1, "chat", ANYONE)
            with pytest.raises(ConflictError, match="send its prompt again"):
                await actions.save(0, "chat", ANYONE)
        finally:
            await service.close(actions.close)

    monkeypatch.setattr(slots, "MOST_MEDIA_BYTES", 100)
    asyncio.run(run())


def test_every_damaged_byte_of_a_stored_tile_is_noticed(tmp_path):
    folder = SlotFolder(tmp_path, fingerprint_of())
    folder.save("a", [0] * 6, [], media=(picture(1, 1, 5),))
    whole = (tmp_path / "a").read_bytes()
    for at in range(120, len(whole), 3):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            (tmp_path / "a").write_bytes(damaged)
            with pytest.raises(RequestError):
                folder.load("a", 100, 100)


@pytest.mark.parametrize(("model", "cached"), [("axes", 512), ("both ways", 500)])
def test_the_disk_tier_holds_images_by_their_content_and_their_tower(model, cached, tmp_path):
    def run(first_seed, mark=fingerprint_of(model=model), **changed):  # noqa: B008
        rig = seeing(40, model=model, disk=DiskTier(tmp_path, 1 << 26, mark, MODELS[model].window))
        media = picture(first_seed, 300, 30, **changed), picture(2, 500, 30)
        result = rig.run(ask(prompt_of(540, 1), 2, media=media))
        rig.engine.disk.close()
        assert rig.engine.disk.size == sum(path.stat().st_size for path in tmp_path.iterdir())
        return result

    first, again = run(1), run(1, pixels=never)
    assert again.cached_tokens == cached and bits(again) == bits(first)
    assert run(3).cached_tokens == run(1, replace(fingerprint_of(model=model), sight=b"s" * 16)).cached_tokens == 256


def test_a_cancelled_prompt_leaves_no_part_of_a_tile_in_its_slot():
    rig = seeing(step_tokens=13)
    job = rig.submit(ask(TOKENS, 1, media=(picture(1, 20, 30),), slot=0))
    while job.sequence.held <= 20:
        rig.engine.step()
    rig.engine.cancel(job.sequence)
    assert rig.prompt_in(0) == Prompt(TOKENS[:20])
