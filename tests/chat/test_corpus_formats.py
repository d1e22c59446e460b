"""Each published template gets its own call format and reasoning markers."""

import pytest

from tests.chat.corpus import source_of, whole_corpus
from tests.chat.speakers import Speaker, check_calls, check_reasoning

THINK = "</think>"
# Each template has its format, and the closer of its reasoning if it has any.
EXPECTED = {
@@
}


@pytest.mark.slow
@whole_corpus
@pytest.mark.parametrize("controls", [True, False])
def test_format_calls_and_reasoning(name, controls):
    speaker = Speaker(source_of(name), controls=controls)
    syntax = speaker.chat._syntax
    assert (syntax.name, syntax.thoughts.closer if syntax.frame.reasons else None) == EXPECTED[name]
    check_calls(speaker)
    if syntax.frame.reasons:
        check_reasoning(speaker)
