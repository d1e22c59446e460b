"""The cache compares a prompt's keys, and never its placeholder tokens."""

import asyncio

import pytest

from llmsrv.engine.prompt import Prompt
from llmsrv.engine.service.engine_service import EngineService
from llmsrv.engine.service.slot_actions import SlotActions
from llmsrv.kv.store.disk_tier import DiskTier
from llmsrv.kv.store.slot_folder import SlotFolder
from llmsrv.kv.tenants import ANYONE
from llmsrv.system.errors import RequestError
from tests.engine.rig import GRAPHS, Letters, Rig, ask, bits, fingerprint_of, picture, prompt_of

TOKENS = prompt_of(70, 1)


@pytest.mark.parametrize("model", ["plain", "both"])
@pytest.mark.parametrize("together", [False, True])
def test_equal_tokens_with_other_keys_share_only_what_comes_before(model, together):
    rig, jobs = Rig(40, model=model, step_tokens=13), []
    for media in ((picture(1, 20, 30),), (picture(2, 20, 30),), ()):
        jobs.append(rig.submit(ask(TOKENS, 5, media=media)))
        if not together:
            rig.drain()
    rig.drain()
    assert all(job.result.cached_tokens <= 20 and bits(job.result) == bits(rig.solo(job.request)) for job in jobs)
    assert len({repr(job.result.logprobs) for job in jobs}) == 3


def test_equal_keys_share_the_medium_too():
    rig, request = Rig(), ask(TOKENS, 5, media=(picture(1, 20, 30),))
    first, again = rig.run(request), rig.run(request)
    assert again.cached_tokens == 69 and bits(again) == bits(first)


def test_the_disk_tier_holds_only_the_blocks_before_a_medium(tmp_path):
    def restarted():
        return Rig(60, disk=DiskTier(tmp_path, 1 << 26, fingerprint_of(), GRAPHS["plain"].window))

    tokens, first = prompt_of(800, 1), restarted()
    first.run(ask(tokens, 1, media=(picture(1, 300, 30),)))
    first.engine.disk.flushed().result()
    assert len(list(tmp_path.iterdir())) == 1
    (text := restarted()).run(ask(tokens, 1))
    text.engine.disk.flushed().result()
    assert restarted().run(ask(tokens, 1, media=(picture(1, 300, 30),))).cached_tokens == 256


def test_a_slot_with_a_medium_is_not_saved_as_its_placeholders(tmp_path):
    async def run():
        rig = Rig()
        service = EngineService(rig.runner, Letters, rig.settings, None, 4)
        actions = SlotActions(service, SlotFolder(tmp_path, fingerprint_of()))
        await service.submit([ask(TOKENS, 1, slot=0, media=(picture(1, 20, 30),))], ANYONE).finished()
        try:
            await actions.save(0, "chat", ANYONE)
        finally:
            await service.close(actions.close)

    with pytest.raises(RequestError, match="holds media"):
        asyncio.run(run())


@pytest.mark.parametrize("starts", [(65,), (-1,), (0, 5), (30, 0)])
def test_media_lie_within_the_prompt_and_in_order(starts):
    with pytest.raises(ValueError, match="media"):
        Prompt(TOKENS, media=tuple(picture(1, start, 10) for start in starts))
