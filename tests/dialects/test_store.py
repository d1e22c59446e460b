from llmsrv.http.api.openai.response_store import Exchange, TenantResponses, new_store
from llmsrv.kv.tenants import Tenant


def exchange(size, earlier=None):
    return Exchange(earlier, bytes(size), ())


def test_the_response_used_longest_ago_goes_first():
    stored = TenantResponses(35_000)
    for name in "abc":
        stored.add(name, exchange(10_000), b"{}")
    stored.get("a")
    stored.add("d", exchange(10_000), b"{}")
    assert [name for name in "abcd" if stored.get(name)] == ["a", "c", "d"]


def test_a_conversation_is_counted_once_and_outlives_its_first_responses():
    stored, last = TenantResponses(200_000), None
    for number in range(10):
        assert stored.add(str(number), last := exchange(10_000, last), b"")
    assert stored.size == last.whole_size
    assert all(stored.delete(str(number)) for number in range(9)) and stored.size == last.whole_size
    assert stored.delete("9") and stored.size == 0
    assert stored.add("late", late := exchange(1, last), b"") and stored.size == late.whole_size


def test_one_that_is_too_large_is_not_stored_and_evicts_nothing():
    stored = TenantResponses(20_000)
    stored.add("a", first := exchange(10_000), b"")
    assert not stored.add("b", exchange(10_000, first), b"") and stored.get("a") and not stored.get("b")


def test_tenants_have_equal_shares():
    store = new_store(50_000, [Tenant("kim"), Tenant("kim"), Tenant("lee")])
    store["kim"].add("own", exchange(10_000), b"")
    for number in range(9):
        store["lee"].add(str(number), exchange(10_000), b"")
    assert store["kim"].get("own") and not store["lee"].get("own") and 20_000 < store["lee"].size <= 25_000
