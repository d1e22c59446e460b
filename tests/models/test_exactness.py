"""Each family's replies keep their bits in a crowd, from a cached prefix, with draft tokens, and from a slot file."""

from dataclasses import replace

import pytest

from llmsrv.engine.prompt import Prompt
from llmsrv.engine.request import Request
from llmsrv.kv.store.slot_folder import SlotFolder
from llmsrv.models import load_model
from tests.engine.rig import GRAPHS, VOCABULARY_SIZE, Rig, ask, bits, fingerprint_of, prompt_of
from tests.models.family_cases import ENCODERS, IN_GGUF
from tests.models.family_files import write_file


@pytest.fixture(scope="module", params=[name for name in IN_GGUF if name not in ENCODERS])
def family(request, tmp_path_factory):
    """Gives the name under which a Rig finds the family's graph."""
    path = write_file(tmp_path_factory.mktemp("family") / "model.gguf", request.param, "Q8_0")
    graph = load_model(path).graph
    logits = replace(graph.logits, weight=graph.logits.weight.take(range(VOCABULARY_SIZE)))  # the rig's tokens
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(GRAPHS, request.param, replace(graph, head=(*graph.head[:-1], logits)))
        yield request.param


def test_a_crowd_with_draft_tokens_and_shifts_equals_each_solo_run(family):
    rig = Rig(12, 3, 48, model=family, draft="model", step_tokens=24, context_shift=True)
    jobs = [rig.submit(ask(prompt_of(20 + 9 * n, n), 16, n, heat=0, keep=3, discard=9)) for n in range(3)]
    rig.drain()
    assert [bits(job.result) for job in jobs] == [bits(rig.solo(job.request)) for job in jobs]
    assert any(job.result.accepted_tokens for job in jobs) and jobs[-1].result.dropped_tokens


def test_the_next_turn_reuses_its_prefix_and_so_does_a_restored_slot(family, tmp_path):
    saver, restorer = Rig(model=family), Rig(model=family)
    folder = SlotFolder(tmp_path, fingerprint_of(model=family))
    saver.run(ask(prompt_of(37, 1), 4, slot=0))
    held = saver.held(0)
    saver.save(folder, "slot", held)
    saved = folder.load("slot", 256, VOCABULARY_SIZE)
    assert restorer.run(Request(Prompt(saved.tokens), 0, slot=1), saved.kv).cached_tokens == len(held)
    turn = ask([*held, 7, 8], 4)
    expected = bits(saver.solo(turn))
    for result in (saver.run(turn), restorer.run(turn)):
        assert bits(result) == expected and result.cached_tokens == len(held)
