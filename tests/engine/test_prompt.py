"""The cache compares a prompt's keys, and never its placeholder tokens."""

import pytest

from llmsrv.engine.prompt import Prompt
from tests.engine.pictures import picture
from tests.engine.rig import Rig, ask, bits, prompt_of

TOKENS = prompt_of(70, 1)


@pytest.mark.parametrize("model", ["plain", "both"])
@pytest.mark.parametrize("together", [False, True])
def test_equal_tokens_with_other_keys_share_only_what_comes_before(model, together):
    rig, jobs = Rig(40, model=model, step_tokens=13, sees=True), []
    for media in ((picture(1, 20, 30),), (picture(2, 20, 30),), ()):
        jobs.append(rig.submit(ask(TOKENS, 5, media=media)))
        if not together:
            rig.drain()
    rig.drain()
    assert all(job.result.cached_tokens <= 20 and bits(job.result) == bits(rig.solo(job.request)) for job in jobs)
    assert len({repr(job.result.logprobs) for job in jobs}) == 3


def test_equal_keys_share_the_medium_too():
    rig, request = Rig(sees=True), ask(TOKENS, 5, media=(picture(1, 20, 30),))
    first, again = rig.run(request), rig.run(request)
    assert again.cached_tokens == 69 and bits(again) == bits(first)


@pytest.mark.parametrize("starts", [(65,), (-1,), (0, 5), (30, 0)])
def test_media_lie_within_the_prompt_and_in_order(starts):
    with pytest.raises(ValueError, match="media"):
        Prompt(TOKENS, media=tuple(picture(1, start, 10) for start in starts))
