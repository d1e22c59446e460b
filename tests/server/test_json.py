"""JSON read and written in pieces equals the standard library's, wherever the pieces are cut."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmsrv.http import json_input, json_output
from llmsrv.system.errors import RequestError

TEXTS = st.text('ab"\\[]{},:é🦉\0', max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)
QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


def lazily(value):
    if isinstance(value, dict):
        return {name: lazily(part) for name, part in value.items()}
    return map(lazily, value) if isinstance(value, list) else value


@QUICK
@given(VALUES, st.integers(1, 9), st.booleans(), st.sampled_from([None, 1]))
def test_reading(value, piece_bytes, escapes, indent):
    data = json.dumps([value], ensure_ascii=escapes, indent=indent).encode()
    with mock.patch.multiple(json_input, _PIECE_BYTES=piece_bytes, _PAUSE_SECONDS=0, MOST_DEPTH=depth([value])):
        assert json_input.memory_for(data) >= len(data) and json_input.load(data) == [value]
        with pytest.raises(RequestError, match="nests"):
            json_input.memory_for(b"[%b]" % data)


@pytest.mark.parametrize("escapes", [False, True])
def test_only_a_string_with_a_wide_character_costs_four_times_its_length(escapes):
    def cost(*texts):
        data = json.dumps(texts, ensure_ascii=escapes).encode()
        with mock.patch.object(json_input, "_PIECE_BYTES", 1000):
            return json_input.memory_for(data) // 10_000

    long = "A" * 10_000
    assert cost("é", long, "é", long) == 2
    assert cost(long + "é", long) == cost(long, 'é"' + long) == 5


@QUICK
@given(VALUES, st.integers(1, 40))
def test_writing(value, size):
    chunks = list(json_output.chunks(lazily(value), size))
    assert json.loads(b"".join(chunks)) == json.loads(json_output.dumps(lazily(value))) == value
    assert all(len(chunk) >= size for chunk in chunks[:-1])


@QUICK
@given(
    st.lists(st.sampled_from(["\ud83e", "\udd89", "\\", "\\ud83e", "u", "é", '"']), max_size=24), st.integers(12, 40)
)
def test_half_a_surrogate_pair_is_replaced(pieces, size):
    text = "".join(pieces)
    mended = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    with mock.patch.multiple(json_input, _MENDED_BYTES=size, _PIECE_BYTES=size, _PAUSE_SECONDS=0):
        assert json_input.load(json.dumps({text: [text]}).encode()) == {mended: [mended]}


def test_other_faults_remain_beside_half_a_pair():
    for data in (b'["\\ud83e", ]', b'["\\ud83e\xff"]', b'["\\ud83"]'):
        with pytest.raises(RequestError, match="not valid JSON"):
            json_input.load(data)
