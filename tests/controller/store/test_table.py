"""The store's table is private to a tenant, bounded, and forgets in time."""

from hypothesis import given
from hypothesis import strategies as st

from warmfleet.controller.store.table import RecordTable


def test_a_record_is_its_tenants_alone_until_it_expires():
    table = RecordTable(lifetime_s=10)
    assert table.put("a", "key", [b"x", b"y", b"x"], 0)
    assert table.get("b", "key", 0) is None and not table.delete("b", "key")
    table.put("a", "later", [b"x"], 5)
    assert table.get("a", "key", 9) == [b"x", b"y", b"x"]
    assert table.get("a", "key", 10) is None
    table.expire(10)
    assert not table.delete("a", "key") and table.get("a", "later", 10) == [b"x"]
    table.expire(15)
    assert table.num_bytes == 0


def test_a_conversation_costs_its_length_once_however_many_turns_repeat_it():
    table, messages = RecordTable(), [bytes([turn]) * 10_000 for turn in range(100)]
    for turn in range(100):
        table.put("a", str(turn), messages[: turn + 1], 0)
    assert table.num_bytes < 1.2 * 100 * 10_000


def test_a_flood_costs_only_the_tenant_that_sends_it_and_its_oldest_first():
    table = RecordTable(max_bytes=100_000)
    table.put("quiet", "key", [b"q" * 20_000], 0)
    for number in range(200):
        assert table.put("loud", str(number), [bytes([number]) * 5000], 1)
    assert not table.put("loud", "huge", [b"h" * 30_000], 1)
    assert table.get("quiet", "key", 1) and table.get("loud", "198", 1)
    assert table.get("loud", "0", 1) is None


def test_a_few_huge_records_do_not_push_out_the_small_ones_of_the_same_tenant():
    table, removed = RecordTable(max_bytes=1_000_000), []
    table.on_removed = lambda tenant, key: removed.append(key)
    table.put("shared", "small", [b"s" * 1000], 0)
    for number in range(20):
        assert table.put("shared", str(number), [bytes([number]) * 200_000], 1)
    assert table.get("shared", "small", 1)
    assert removed == [str(number) for number in range(16)]


PARTS = st.lists(st.sampled_from([b"", b"a" * 100, b"b" * 300, b"c" * 900]), max_size=4)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("wxyz"), st.none() | PARTS)))
def test_it_gives_back_what_was_put_or_nothing_and_stays_within_its_bound(steps):
    table, plain = RecordTable(max_bytes=4000), {}
    for tenant, key, parts in steps:
        if parts is None:
            table.delete(tenant, key)
            plain[tenant, key] = None
        elif table.put(tenant, key, parts, 0):
            plain[tenant, key] = parts
            assert table.get(tenant, key, 0) == parts
        assert table.num_bytes <= 4000
        assert all(table.get(*where, 0) in (None, parts) for where, parts in plain.items())
    table.expire(10**9)
    assert table.num_bytes == 0
