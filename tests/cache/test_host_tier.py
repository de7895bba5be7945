import pytest

from support.pools import keys, prefix, serve
from warmfleet.cache.events import HOST_STORED
from warmfleet.cache.host_tier import HostTier
from warmfleet.cache.pool import BlockPool


@pytest.fixture
def device():
    pool = BlockPool(8, "lru")
    serve(pool, prefix(1, 4))
    serve(pool, prefix(2, 4))
    return pool


def test_blocks_about_to_be_evicted_are_pinned_until_they_are_copied(device):
    host = HostTier(device, 8)
    offload = host.begin_offload(4)
    assert keys(device.hashes_of(offload.block_ids)) == keys(prefix(1, 4))
    assert (device.num_available, host.pool.count_written(offload.host_blocks)) == (4, 0)
    host.end_offload(offload, copied=True)
    events = host.pool.drain_events()
    assert (keys(events.hashes), set(events.kinds)) == (keys(prefix(1, 4)), {HOST_STORED})
    assert set(device.allocate(4)) == set(offload.block_ids)


@pytest.mark.parametrize("spoiled_by", ["failure", "reset"])
def test_a_spoiled_copy_leaves_nothing(device, spoiled_by):
    host = HostTier(device, 8)
    offload = host.begin_offload(4)
    if spoiled_by == "reset":
        host.pool.reset()
    host.end_offload(offload, copied=spoiled_by != "failure")
    assert (host.pool.num_free, len(host.pool.drain_events()), device.num_available) == (8, 0, 8)


def test_what_the_host_already_has_is_not_copied_again(device):
    host = HostTier(device, 8)
    host.end_offload(host.begin_offload(4), copied=True)
    serve(device, prefix(1, 4))
    assert keys(device.hashes_of(host.begin_offload(8).block_ids)) == keys(prefix(2, 4))


def test_no_more_is_reserved_than_the_host_holds(device):
    host = HostTier(device, 3)
    assert len(host.begin_offload(8).host_blocks) == 3
    assert host.begin_offload(8) is None
