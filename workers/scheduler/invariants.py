"""Checks what must hold in the scheduler between any two steps. It is slow, and meant for tests."""

import numpy as np

from warmfleet.cache.pool import NO_BLOCKS, BlockPool
from warmfleet.core.arrays import BlockIds
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.kernels import NO_ROW
from warmfleet.workers.scheduler.ledger import Ledger
from warmfleet.workers.scheduler.requests import State
from warmfleet.workers.scheduler.step import Step


def check_sequences(
    table: BatchTable, admission: Admission, ledger: Ledger, steps: list[Step]
) -> None:
    """Asserts that each sequence is in the one place that its state names."""
    sequences = [each for request in ledger.requests.values() for each in request.sequences]
    states = [sequence.state for sequence in sequences]
    assert len(sequences) == ledger.num_sequences and State.ENDED not in states
    assert states.count(State.WAITING) == len(admission.waiting) + len(admission.waiting.idle)
    assert states.count(State.BLOCKED) == table.lora_slots.num_blocked
    assert states.count(State.FORK) == sum(len(sequence.forks) for sequence in sequences)
    assert admission.running == {s.row: s for s in sequences if s.state is State.RUNNING}
    by_tenant = [each for holding in admission.tenants.values() for each in holding.sequences]
    assert len(by_tenant) == len(admission.running)
    assert all(each in admission.tenants[each.tenant].sequences for each in by_tenant)
    assert table.sequences == {s.row: s for s in sequences if s.row != NO_ROW}
    taken_rows = _taken_rows(table, steps)
    assert table.num_free_rows + len(taken_rows) == len(table.records)
    table.lora_slots.check_invariants(table.sequences, taken_rows)

    stops = [token_id for each in ledger.requests.values() for token_id in each.stop_token_ids]
    assert ledger.stop_counts.sum() == len(stops) and ledger.stop_counts[stops].all()
    for request in ledger.requests.values():
        assert request.sequences[0].state not in (State.HELD, State.FORK), "nothing moves it on"


def check_rows(table: BatchTable, pool: BlockPool, steps: list[Step], block_size: int) -> None:
    """Asserts that each row's counts agree, and that the blocks it reads hold its own prefix."""
    held_rows = np.array(_held_rows(steps), int)
    holds = np.bincount(held_rows, minlength=len(table.records))
    assert (holds == table.records["num_holds"]).all()
    num_drafts = sum(step.samples.num_drafts for step in steps)
    for row in table.sequences:
        record = table.records[row]
        slack = 1 if record["num_holds"] else 0  # A step in flight has moved the counts on.
        assert record["num_placeholders"] <= min(1 + num_drafts, record["num_holds"])
        assert record["num_computed"] < record["num_tokens"] + slack
        assert record["num_tokens"] <= record["max_len"]
        blocks = table.full_attention_blocks(row)
        assert not table.has_full_attention or record["num_computed"] <= len(blocks) * block_size
        if not record["is_cacheable"]:
            continue
        assert record["num_sealed"] <= record["num_hashed"] + slack
        sealed = blocks[: min(record["num_sealed"], record["num_hashed"])]
        assert (pool.hashes_of(sealed) == table.chains[row, 1 : 1 + len(sealed)]).all()
        for step in steps:
            sealed = sealed[~np.isin(sealed, step.pending)]
        assert pool.count_written(sealed) == len(sealed), "it counts on a block that is not written"


def blocks_of_rows(table: BatchTable, steps: list[Step]) -> BlockIds:
    """Returns every block that a row holds, and asserts that no two rows may write to one."""
    rows = _taken_rows(table, steps)
    writable = np.concatenate([NO_BLOCKS, *map(table.writable, rows)])
    assert len(writable) == len(set(writable.tolist())), "two sequences may write one block"
    fork_copies = [table.fork_copies, *(step.fork_copies for step in steps)]
    originals = [copies[0] for by_row in fork_copies for copies in by_row.values()]
    return np.concatenate([writable, *originals, *map(table.sealed, rows)])


def check_holders(pool: BlockPool, held: list[BlockIds]) -> None:
    """Asserts that exactly these blocks of a pool are in use."""
    pool.check_invariants()
    distinct = np.unique(np.concatenate(held)).astype(np.int32)
    assert pool.num_running == len(distinct), "a block is held by nobody, or was lost"
    assert not pool.count_idle(distinct)


def _held_rows(steps: list[Step]) -> list[int]:
    return [row for step in steps for row in step.held_rows.tolist()]


def _taken_rows(table: BatchTable, steps: list[Step]) -> set[int]:
    return {*table.sequences, *_held_rows(steps)}
