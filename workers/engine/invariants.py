"""What must hold between any two steps. Slow: for tests."""

from collections.abc import Iterable

import numpy as np

from warmfleet.cache.events import DEVICE, HOST
from warmfleet.cache.host_tier import Offload
from warmfleet.cache.pool import BlockPool
from warmfleet.workers.kv.leases import Lease
from warmfleet.workers.scheduler.kernels import NO_SLOT
from warmfleet.workers.scheduler.requests import Sequence, State
from warmfleet.workers.scheduler.scheduler import Scheduler
from warmfleet.workers.scheduler.transfers import Fetch, Lookup


def check_invariants(
    scheduler: Scheduler,
    pool: BlockPool,
    host: BlockPool | None,
    copies: Iterable[Fetch | Offload | Lookup],
    leases: Iterable[Lease],
) -> None:
    _check_sequences(scheduler)
    slots = scheduler.admission.slots
    slots.adapters.check_invariants(slots.occupants, _taken_slots(scheduler))
    forks_copies = [slots.copies, *(step.copies for step in scheduler.in_flight)]
    held = {int(block) for each in forks_copies for copy in each.values() for block in copy[0]}
    held_on_host: set[int] = set()
    writable: list[int] = []
    for sequence in slots.occupants.values():
        _check_slot(scheduler, pool, sequence)
    for slot in _taken_slots(scheduler):
        held.update(slots.sealed(slot).tolist())
        writable += slots.blocks_of(slot)[slots.num_sealed[slot] :].tolist()
        writable += slots.lanes.writable(slot).tolist() if slots.lanes else []
    assert len(writable) == len(set(writable)), "two sequences may write one block"
    held.update(writable, scheduler.admission.kept.blocks().tolist())
    for copy in copies:
        if isinstance(copy, Lookup):
            continue
        held.update(copy.block_ids.tolist())
        if isinstance(copy, Offload):
            held_on_host.update(copy.slots.tolist())
            continue
        held.update(copy.found.tolist())
        if isinstance(copy.source, np.ndarray):
            held_on_host.update(copy.source.tolist())
    for lease in leases:
        held.update(lease.places[lease.tiers == DEVICE].tolist())
        held_on_host.update(lease.places[lease.tiers == HOST].tolist())
    for tier, places in ((pool, held), (host, held_on_host)):
        if tier is not None:
            tier.check_invariants()
            assert tier.num_running == len(places), "a block is held by nobody, or was lost"
            assert not tier.count_idle(np.array(list(places), np.int32))


def _check_sequences(scheduler: Scheduler) -> None:
    admission, ledger = scheduler.admission, scheduler.ledger
    sequences = [each for request in ledger.requests.values() for each in request.sequences]
    states = [sequence.state for sequence in sequences]
    assert len(sequences) == ledger.num_sequences and State.ENDED not in states
    assert states.count(State.WAITING) == len(admission.waiting)
    assert states.count(State.ASIDE) == sum(map(len, admission.slots.adapters.aside.values()))
    assert admission.running == {s.slot: s for s in sequences if s.state is State.RUNNING}
    assert admission.slots.occupants == {s.slot: s for s in sequences if s.slot != NO_SLOT}
    assert (
        admission.slots.num_vacant + len(_taken_slots(scheduler)) == scheduler.limits.max_num_seqs
    )
    assert states.count(State.FORK) == sum(len(sequence.forks) for sequence in sequences)
    stops = [token_id for each in ledger.requests.values() for token_id in each.stop_token_ids]
    assert ledger.stop_counts.sum() == len(stops) and ledger.stop_counts[stops].all()
    for request in ledger.requests.values():
        assert request.sequences[0].state not in (State.HELD, State.FORK), "nothing moves it on"


def _check_slot(scheduler: Scheduler, pool: BlockPool, sequence: Sequence) -> None:
    slots, block_size = scheduler.admission.slots, scheduler.limits.block_size
    row = slots.rows[sequence.slot]
    num_drafts = sum(step.num_drafts for step in scheduler.in_flight)
    assert row["num_unseen"] <= min(1 + num_drafts, row["num_holds"])
    assert row["num_computed"] < row["num_tokens"] + bool(row["num_holds"])
    assert row["num_tokens"] <= row["max_len"]
    assert row["num_computed"] <= row["num_blocks"] * block_size
    if row["publishes"]:
        assert row["num_sealed"] <= row["num_hashed"] + bool(row["num_holds"])
        sealed = slots.blocks_of(sequence.slot)[: min(row["num_sealed"], row["num_hashed"])]
        assert (pool.hashes_of(sealed) == slots.chains[sequence.slot, 1 : 1 + len(sealed)]).all()
        for step in scheduler.in_flight:
            sealed = sealed[~np.isin(sealed, step.promised)]
        assert pool.count_written(sealed) == len(sealed), "it counts on a block that is not written"


def _taken_slots(scheduler: Scheduler) -> set[int]:
    slots = scheduler.admission.slots
    held = [slot for step in scheduler.in_flight for slot in step.held.tolist()]
    assert (
        np.bincount(np.array(held, int), minlength=len(slots.rows)) == slots.rows["num_holds"]
    ).all()
    return {*slots.occupants, *held}
