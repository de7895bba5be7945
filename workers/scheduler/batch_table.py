"""The batch table: a row of arrays for each admitted sequence, and the blocks that it holds."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from warmfleet.cache.hashing import hash_next_blocks
from warmfleet.cache.pool import NO_BLOCKS, BlockPool
from warmfleet.cache.prefixes import longest_prefix
from warmfleet.cache.reuse_hints import END_TURN, TOOL_USE, UNCHANGED, UNFINISHED
from warmfleet.core.arrays import BlockIds, Bools, Hashes, Ints, Tokens
from warmfleet.core.spec import CacheGroup, FullAttentionGroup, RecurrentGroup, WindowGroup
from warmfleet.wire.generation import Priority
from warmfleet.workers.runner.plan import HeadPlan, StepPlan
from warmfleet.workers.scheduler import kernels
from warmfleet.workers.scheduler.group_blocks import (
    FullAttentionBlocks,
    GroupBlocks,
    Registration,
    join_blocks,
)
from warmfleet.workers.scheduler.kernels import (
    NO_LOGPROBS,
    NO_ROW,
    RECORD,
    SAMPLING_COLUMNS,
    BatchArrays,
)
from warmfleet.workers.scheduler.lora_slots import LoraSlotTable
from warmfleet.workers.scheduler.requests import Limits, Sequence, enter_images, extend_hashes
from warmfleet.workers.scheduler.state_blocks import StateBlocks
from warmfleet.workers.scheduler.window_blocks import WindowBlocks

_BLANK_RECORD = dict.fromkeys(RECORD.names or (), 0)  # in the order of the columns
_sampling_values = operator.attrgetter(*SAMPLING_COLUMNS)


class Hit(NamedTuple):
    """The longest cached prefix that every cache group can continue from."""

    num_blocks: int  # of tokens
    by_group: list[BlockIds]  # what each group reuses
    num_matched: int = 0  # if more: the further blocks lack only their window or state

    @property
    def blocks(self) -> BlockIds:
        """The reused blocks of all groups."""
        return join_blocks(self.by_group)


class BatchTable:
    """Gives each admitted sequence a row, and walks the cache groups on its behalf.

    A row and its blocks outlive their sequence for as long as a step in flight holds them.
    """

    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        num_rows = limits.max_num_seqs
        max_blocks = limits.blocks_for(limits.max_len) + 1
        self._limits = limits
        self._pool = pool
        self._has_tails = bool(limits.groups.tails)
        self.has_full_attention = limits.groups.has_full
        # Pages that no sequence reaches are never touched, so a long context costs no memory.
        arrays = BatchArrays(
            records=np.zeros(num_rows, RECORD),
            tokens=np.zeros((num_rows, limits.max_len), np.int32),
            block_tables=np.zeros((num_rows, max_blocks), np.int32),
            chains=np.zeros((num_rows, max_blocks, 2), np.uint64),
        )
        self.records, self.tokens, self.block_tables, self.chains = arrays
        self._groups = [_blocks_of_group(group, limits, pool, arrays) for group in limits.groups]

        # These are views of the records' columns.
        self.num_tokens = self.records["num_tokens"]
        self.num_computed = self.records["num_computed"]
        self.num_scheduled = self.records["num_scheduled"]
        self.num_placeholders = self.records["num_placeholders"]
        self.num_sealed = self.records["num_sealed"]
        self._num_blocks = self.records["num_blocks"]
        self._num_hashed = self.records["num_hashed"]
        self._num_drafts = self.records["num_drafts"]
        self._num_holds = self.records["num_holds"]
        self._is_cacheable = self.records["is_cacheable"]
        self._is_prefilling = self.records["is_prefilling"]
        self._is_over = self.records["is_over"]
        self._sampling = {f"{name}s": self.records[name] for name in SAMPLING_COLUMNS}

        self.sequences: dict[int, Sequence] = {}  # by row
        self.lora_slots = LoraSlotTable(limits.num_lora_slots, num_rows)
        self._free_rows = list(reversed(range(num_rows)))
        self._endings: dict[int, int] = {}  # by row, from a stop until its blocks are freed
        # Copies for the next step to make, by the fork's row: [2, copies], from and to. The blocks
        # that they are made from stay referenced until then.
        self.fork_copies: dict[int, BlockIds] = {}
        self._leaders = np.zeros(num_rows, np.int32)  # by the row of a fork
        self.has_head = False  # whether steps also keep a prediction head's keys and states
        self.newest_sampled_rows: Ints = np.empty(0, np.int32)  # the newest step's own array
        self.on_add: Callable[[Sequence], None] = lambda _: None
        self.on_remove: Callable[[Sequence], None] = lambda _: None

    @property
    def num_free_rows(self) -> int:
        return len(self._free_rows)

    @property
    def is_empty(self) -> bool:
        """Whether no sequence has a row, and no step in flight holds one."""
        return len(self._free_rows) == len(self.records)

    def is_held(self, row: int) -> bool:
        """Returns whether a step in flight holds a row."""
        return bool(self._num_holds[row])

    def will_register(self, row: int, block: int) -> bool:
        """Returns whether a row has yet to compute a block of its prompt, for the cache."""
        return bool(self._is_cacheable[row] and self.num_sealed[row] <= block)

    # Admission

    def find(self, hashes: Hashes) -> Hit:
        """Looks up the longest cached prefix of a prompt. It takes no reference."""
        limits = self._limits
        if not self._has_tails:  # The pool finds a run of full attention's blocks in one pass.
            blocks = self._pool.lookup(hashes)
            return Hit(len(blocks), [blocks] if self._groups else [])
        match = longest_prefix(limits.groups, limits.block_size, hashes, self._is_registered)
        by_group = [group.find(hashes[: match.num_usable]) for group in self._groups]
        return Hit(match.num_usable, by_group, match.num_matched)

    def count_to_admit(self, hit: Hit, num_fresh: int) -> int:
        """Returns how many available blocks it takes to reuse a hit and compute `num_fresh` more
        blocks of tokens. A cached block that nobody holds stops being available when it is reused.
        """
        count = 0
        for group, shared in zip(self._groups, hit.by_group, strict=True):
            count += self._pool.count_idle(shared) + group.count_to_admit(len(shared), num_fresh)
        return count

    def count_to_prefill(self, num_fresh: int) -> int:
        """Estimates how many more blocks a prefill allocates as it goes."""
        return sum(group.count_to_prefill(num_fresh) for group in self._groups)

    def will_soon_have(self, hashes: Hashes) -> bool:
        """Returns whether a running sequence is about to make one of these prefixes a hit."""
        return any(group.will_soon_have(hashes) for group in self._groups)

    def add(self, leader: Sequence, hit: Hit, num_fresh: int, resume_points: set[int]) -> None:
        """Gives rows to a sequence and its forks. It takes over the references to `hit`."""
        next_fork = NO_ROW
        for fork in reversed(leader.forks):
            next_fork = self._take_row(fork, next_fork)
        row = self._take_row(leader, next_fork)
        self._is_prefilling[row] = True
        self._num_blocks[row] = hit.num_blocks + num_fresh
        self.num_sealed[row] = hit.num_blocks
        # The last token always runs, for its logits.
        num_cached = hit.num_blocks * self._limits.block_size
        self.num_computed[row] = min(num_cached, len(leader.tokens) - 1)
        for group, shared in zip(self._groups, hit.by_group, strict=True):
            group.add(row, shared, resume_points)

    def skip_to(self, row: int, hit: Hit) -> None:
        """Moves a row that has not run yet past a longer prefix than it was admitted with."""
        for group, shared in zip(self._groups, hit.by_group, strict=True):
            group.begin_skip(row, shared)
        self.num_sealed[row] = hit.num_blocks
        self.num_computed[row] = hit.num_blocks * self._limits.block_size
        for group, shared in zip(self._groups, hit.by_group, strict=True):
            group.end_skip(row, shared)

    def full_attention_blocks(self, row: int) -> BlockIds:
        """Returns a row's block table, which is empty if the model has no full attention."""
        if not self.has_full_attention:
            return NO_BLOCKS
        return self.block_tables[row, : self._num_blocks[row]]

    # A step

    def has_room_for(self, num_blocks: int) -> bool:
        """Returns whether so many blocks are available, if need be once the groups have shed."""
        if num_blocks <= self._pool.num_available:
            return True
        for group in self._groups:
            group.shed()
        return num_blocks <= self._pool.num_available

    def grow(self, rows: Ints) -> bool:
        """Gives each row room for its next token. Returns False, and gives none, if it cannot."""
        counts = [group.count_missing(rows) for group in self._groups]
        if not any(counts):
            return True
        if not self.has_room_for(sum(counts)):
            return False
        for group, count in zip(reversed(self._groups), reversed(counts), strict=True):
            if count:
                group.grow(rows, count)
        return True

    def register_scheduled_blocks(self, rows: Ints) -> Registration:
        """Puts the blocks that the step will fill into the prefix cache, before the step runs.

        Steps run in order, so a later request of the same batch may already reuse them. A window
        may lack blocks, and a recurrent layer needs its chunk to end on a snapshot. Either pushes
        some tokens to the next step.
        """
        num_deferred = 0
        pending: list[BlockIds] = []
        # Full attention goes last, when the others have cut the chunks to their final length.
        for group in reversed(self._groups):
            registration = group.prepare(rows)
            num_deferred += registration.num_deferred
            pending.insert(0, registration.pending)
        return Registration(num_deferred, join_blocks(pending))

    def schedule_chunk(self, row: int, count: int) -> Registration:
        """Gives a row tokens of its prompt, and does `register_scheduled_blocks` for it."""
        self.num_scheduled[row] = count
        if self._has_tails or not self._is_cacheable[row]:
            return self.register_scheduled_blocks(np.array([row], np.int32))
        # With full attention alone nothing cuts the chunk, and its blocks are one slice.
        first = self.num_sealed.item(row)
        end = (self.num_computed.item(row) + count) // self._limits.block_size
        blocks = self.block_tables[row, first:end].copy()
        self._pool.register(blocks, self.chains[row, first + 1 : end + 1])
        return Registration(0, blocks)

    def add_draft(self, row: int, draft: Tokens) -> None:
        """Schedules guessed tokens after a row's one real token, if each group can undo them."""
        for group in self._groups:
            if not group.prepare_draft(row):
                return
        start = self.num_tokens[row]
        self.tokens[row, start : start + len(draft)] = draft
        self.num_scheduled[row] = 1 + len(draft)
        self._num_drafts[row] = len(draft)

    def sampling_columns(self, rows: Ints) -> dict[str, Any]:
        """Returns these rows' sampling parameters, under their names in `SamplingPlan`."""
        index = rows.astype(np.intp)  # NumPy would convert it again for each column.
        return {name: column[index] for name, column in self._sampling.items()}

    def add_groups_to_plan(self, plan: StepPlan, rows: Ints) -> StepPlan:
        """Returns the plan with every cache group's block tables in it."""
        for group in self._groups:
            plan = group.add_to_plan(plan, rows)
        return plan

    def add_windows_to_plan(self, plan: StepPlan, rows: Ints) -> StepPlan:
        """Returns a pass of the head with any window tables in it. No head is recurrent."""
        for group in self._groups:
            if isinstance(group, WindowBlocks):
                plan = group.add_to_plan(plan, rows)
        return plan

    def plan_head(self, rows: Ints) -> HeadPlan | None:
        """Returns the head's part of the next step. A fork's state is copied with its block."""
        if not self.has_head:
            return None
        forks = np.fromiter(self.fork_copies, np.int32)
        return HeadPlan(rows, copies=np.stack([self._leaders[forks], forks], 1))

    def hold(self, rows: Ints) -> None:
        """Keeps rows and their blocks for a step in flight, even if their sequences leave."""
        kernels.change_holds(self.records, rows, 1)

    def release(self, rows: Ints) -> None:
        """Ends a `hold`, and frees the rows whose sequences have left meanwhile."""
        for row in kernels.change_holds(self.records, rows, -1).tolist():
            self._free_row(row)

    def set_back(self, rows: Ints) -> None:
        """Tells the groups that the step about to be committed has rejected these rows' drafts."""
        for group in self._groups:
            group.set_back(rows)

    def register_generated_blocks(self, rows: Ints) -> None:
        """Hashes and registers the block that each row has just filled with generated tokens."""
        rows = rows[self._is_cacheable[rows]]
        if not len(rows):
            return
        parents, blocks = kernels.gather_unhashed(
            self.records, self.tokens, self.chains, rows, self._limits.block_size
        )
        if self._limits.vision is not None:
            self._enter_images(rows, parents)
        hashes = hash_next_blocks(parents, blocks)
        kernels.append_hashes(self.records, self.chains, rows, hashes)
        for group in self._groups:
            group.register_generated(rows, hashes)

    def _enter_images(self, rows: Ints, parents: Hashes) -> None:
        """Makes each parent cover the images that start in its row's next block."""
        for row, parent in zip(rows.tolist(), parents, strict=True):
            submission = self.sequences[row].request.submission
            block = self._num_hashed.item(row)
            entered = enter_images(submission, block, parent.tobytes(), self._limits.block_size)
            parent[:] = np.frombuffer(entered, np.uint64)

    def commit_groups(self, rows: Ints, context_lens: Ints) -> None:
        """Tells the groups that the oldest step has brought these rows to these lengths."""
        for group in self._groups:
            group.commit(rows, context_lens)

    def undo_groups(self, rows: Ints) -> set[int]:
        """Tells the groups that every step in flight is dropped. Returns the rows that are lost."""
        # The steps may have overwritten the states that a head would have to start from again.
        lost: set[int] = set(rows.tolist()) if self.has_head else set()
        for group in self._groups:
            lost |= group.undo(rows)
        return lost

    # Forks

    def relink(self, leader: Sequence) -> None:
        """Brings an admitted leader's rows up to date after it lost a fork."""
        self.records["choice"][leader.row] = leader.choice
        rows = [leader.row, *(fork.row for fork in leader.forks), NO_ROW]
        for row, next_fork in itertools.pairwise(rows):
            self.records["next_fork"][row] = next_fork

    def trade_tokens(self, leader: Sequence, fork: Sequence) -> None:
        """Gives each the first token that a step in flight samples for the other, if one does."""
        if leader.row != NO_ROW and self.num_placeholders[leader.row]:
            pair = [leader.row, fork.row]
            last_samples = self.records["last_sample"]
            last_samples[pair] = last_samples[pair[::-1]]
            self.newest_sampled_rows[last_samples[pair]] = pair

    def fork(self, leader: int, fork: int) -> bool:
        """Shares the leader's prompt with a fork. Returns False if there is no room for that.

        A block that is only partly filled is copied by the next step, since both will write to it.
        """
        if sum(group.count_to_fork(leader) for group in self._groups) > self._pool.num_available:
            return False
        num_computed = int(self.num_computed[leader])
        self._num_blocks[fork] = self._limits.blocks_for(num_computed)
        self.num_sealed[fork] = num_computed // self._limits.block_size
        self.num_computed[fork] = num_computed
        open_ends = [group.fork(leader, fork) for group in self._groups]
        originals = np.concatenate(open_ends)
        if len(originals):
            for blocks in filter(len, open_ends):
                blocks[:] = self._pool.allocate(len(blocks), int(self.records["label"][fork]))
            self._leaders[fork] = leader
            self.fork_copies[fork] = np.stack([originals, np.concatenate(open_ends)])
        return True

    # Leaving

    def save(self, sequence: Sequence) -> None:
        """Copies a sequence's tokens and hashes out of its row, before it is preempted."""
        row = sequence.row
        sequence.tokens = self.tokens[row, : self.num_tokens[row]].copy()
        hashes = self.chains[row, 1 : 1 + self._num_hashed[row]].copy()
        sequence.hashes = extend_hashes(
            sequence.request, hashes, sequence.tokens, self._limits.block_size
        )

    def note_stop(self, sequence: Sequence) -> None:
        """Notes that a sequence has ended its turn, and whether with a tool call, for eviction."""
        submission = sequence.request.submission
        answer = self.tokens[sequence.row, len(submission.prompt) : self.num_tokens[sequence.row]]
        has_called = any(token_id in answer for token_id in submission.call_token_ids)
        self._endings[sequence.row] = TOOL_USE if has_called else END_TURN

    def remove(self, sequence: Sequence) -> None:
        """Takes a sequence out of its row, which is freed as soon as no step holds it."""
        self.on_remove(sequence)
        row = sequence.row
        sequence.row = NO_ROW
        del self.sequences[row]
        if sequence.priority is Priority.IDLE:  # No turn has ended: what eviction knew still holds.
            self._endings[row] = UNCHANGED
        self._is_over[row] = True
        self._is_cacheable[row] = False
        if not self._num_holds[row]:
            self._free_row(row)

    def forget_cache(self) -> None:
        """Makes sure that no block which is held now enters the cache."""
        self._is_cacheable[:] = False
        for group in self._groups:
            group.forget_cache()

    def cached_hashes(self, row: int) -> Hashes:
        """Returns a copy of the hashes of the blocks that a row has computed for the cache."""
        num_filled = self.num_computed.item(row) // self._limits.block_size
        count = min(num_filled, self._num_hashed.item(row)) if self._is_cacheable[row] else 0
        return self.chains[row, 1 : 1 + count].copy()

    def sealed(self, row: int) -> BlockIds:
        """Returns the blocks of all groups that a row holds and only reads."""
        return join_blocks([group.sealed(row) for group in self._groups])

    def writable(self, row: int) -> BlockIds:
        """Returns the blocks of all groups that a row may still write to."""
        return join_blocks([group.writable(row) for group in self._groups])

    def _is_registered(self, hashes: Hashes) -> Bools:
        return self._pool.find(hashes) >= 0

    def _free_row(self, row: int) -> None:
        ending = self._endings.pop(row, UNFINISHED)
        # What is freed first is evicted first, and a window or a state is useless without the rest.
        for group in reversed(self._groups):
            group.free(row, ending)
        copies = self.fork_copies.pop(row, None)
        if copies is not None:
            self._pool.free(copies[0])
        self.lora_slots.free_row(row)
        self._free_rows.append(row)

    def _take_row(self, sequence: Sequence, next_fork: int) -> int:
        """Writes a sequence to a free row, as one that has no blocks yet, and returns the row."""
        row = self._free_rows.pop()
        sequence.row = row
        self.sequences[row] = sequence
        self._write_record(sequence, next_fork)
        self.tokens[row, : len(sequence.tokens)] = sequence.tokens
        if sequence.request.is_cacheable:
            self.chains[row, 0] = np.frombuffer(sequence.request.submission.root, "<u8")
            self.chains[row, 1 : 1 + len(sequence.hashes)] = sequence.hashes
        self.lora_slots.assign(sequence)
        self.on_add(sequence)
        return row

    def _write_record(self, sequence: Sequence, next_fork: int) -> None:
        request = sequence.request
        submission = request.submission
        sampling = submission.sampling
        vocab_size = self._limits.vocab_size
        # NumPy takes a whole record in the time that it takes for a few single fields.
        record = _BLANK_RECORD.copy()
        record.update(zip(SAMPLING_COLUMNS, _sampling_values(sampling), strict=True))
        record["top_k"] = min(sampling.top_k, vocab_size)
        record["key"] = submission.key
        record["choice"] = sequence.choice
        if sampling.logprobs is None:
            record["num_logprobs"] = NO_LOGPROBS
        else:
            record["num_logprobs"] = min(sampling.logprobs, vocab_size)
        record["num_prompt_tokens"] = len(submission.prompt)
        record["num_tokens"] = len(sequence.tokens)
        record["max_len"] = sequence.max_len
        record["num_hashed"] = len(sequence.hashes)
        record["is_cacheable"] = request.leaves_blocks
        record["label"] = self._pool.owners.label_of(submission.owner)
        record["has_rules"] = sequence.edits is not None or sequence.constraint is not None
        record["next_fork"] = next_fork
        self.records[sequence.row] = tuple(record.values())


def _blocks_of_group(
    group: CacheGroup, limits: Limits, pool: BlockPool, arrays: BatchArrays
) -> GroupBlocks:
    match group:
        case FullAttentionGroup():
            return FullAttentionBlocks(limits, pool, arrays)
        case WindowGroup():
            return WindowBlocks(group, limits, pool, arrays)
        case RecurrentGroup():
            return StateBlocks(group, limits, pool, arrays)
