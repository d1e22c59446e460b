from hypothesis import given, settings
from hypothesis import strategies as st

from llmsrv.kv.cache import KvCache
from llmsrv.kv.index import common_length

# Long runs of one token, so that sequences often share whole pages.
sequences = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 20)), min_size=1, max_size=4).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


def compute(cache, tokens):
    table = cache.allocate(cache.index.match(tokens, len(tokens) - 1), len(tokens))
    cache.advance(table, tokens, len(tokens) - table.held)
    cache.release(table, tokens)


def shared(a, b):
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(st.lists(sequences, min_size=1, max_size=8), sequences)
def test_a_match_is_the_longest_prefix_ever_computed(known, wanted):
    cache = KvCache(100)
    for tokens in known:
        compute(cache, tokens)
        assert common_length(tokens, wanted) == shared(tokens, wanted)
    assert cache.index.match(wanted, len(wanted)).length == max(shared(tokens, wanted) for tokens in known)


def test_the_least_recently_used_conversation_is_evicted_from_its_end():
    cache, old, recent = KvCache(9), [1] * 64, [2] * 64
    for tokens in (recent, old, recent[:63], [3] * 20):
        compute(cache, tokens)
    assert [cache.index.match(tokens, 64).length for tokens in (old, recent)] == [48, 64]
