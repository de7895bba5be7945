"""The tasks that a step is cut into. No kernel runs here."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from support.attention import attention_shape, nested_step, step_of, with_windows
from warmfleet.workers.gpu.inputs import COLUMN_BLOCKS, MERGES, NARROW, WIDE, InputBuilder, Tiling

FULL = attention_shape(4, 1, 16)
H100 = Tiling(num_tokens=(4, 32), num_at_once=(49, 16))  # for Llama-3.1-8B


def records(words, kind, width):
    start, count = words[2 * kind : 2 * kind + 2]
    return words[start : start + count * width].reshape(-1, width).tolist()


def tasks_of(words, kinds=(NARROW, WIDE)):
    """Each task's members, where its table is, and its range of keys."""
    for members, count, table, start, _, end in (t for k in kinds for t in records(words, k, 6)):
        yield words[members : members + 4 * count].reshape(-1, 4)[:, :3].tolist(), table, start, end


def keys_read(plan, tiling=H100):
    words = InputBuilder(tiling, 16, 8192, 10**6, FULL).build(plan, len(plan.token_ids))
    return [end - start for _, _, start, end in tasks_of(words)]


@settings(max_examples=150)
@given(
    seed=st.integers(0, 999),
    block_size=st.sampled_from([1, 16, 48, 256]),
    query_lens=st.lists(st.sampled_from([1, 1, 1, 1, 2, 5, 16, 70]), min_size=1, max_size=40),
    tiling=st.sampled_from([H100, Tiling((1, 4), (2, 1)), Tiling((16, 128), (396, 132))]),
    depth=st.sampled_from([0, 3, 14]),
    padding=st.integers(0, 5),
)
def test_each_token_meets_each_of_its_keys_once(
    seed, block_size, query_lens, tiling, depth, padding
):
    rng = np.random.default_rng(seed)
    plan = nested_step(rng, block_size, query_lens, rng.choice([16, 64, 300], depth), most_own=600)
    size = len(plan.token_ids) + padding
    builder = InputBuilder(tiling, block_size, size, plan.block_tables.size, FULL)
    words = builder.build(plan, size)
    assert len(words) <= builder.max_words
    tables = np.repeat(plan.block_tables, query_lens, axis=0)
    ranges, targets = defaultdict(list), defaultdict(list)
    for kind in (NARROW, WIDE):
        for members, table, start, end in tasks_of(words, [kind]):
            assert 0 < len(members) <= tiling.num_tokens[kind] and start < end
            blocks = np.arange(start // block_size, -(-end // block_size))
            for token, position, target in members:
                assert position == plan.positions[token]
                assert (words[table + blocks] == tables[token, blocks]).all()
                ranges[token].append((start, end))
                targets[token].append(target)
    merges = {token: range(first, first + n) for token, first, n in records(words, MERGES, 3)}
    for token, position in enumerate(plan.positions):
        starts, ends = zip(*sorted(ranges[token]), strict=True)
        assert starts == (0, *ends[:-1]) and ends[-1] > position
        assert sorted(targets[token]) == list(merges.get(token, [token]))
    partial = Counter(row for rows in merges.values() for row in rows)
    assert all(size <= row < builder.max_output_rows and n == 1 for row, n in partial.items())


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    block_size=st.sampled_from([1, 16, 48]),
    query_lens=st.lists(st.sampled_from([1, 1, 1, 2, 5, 70]), min_size=1, max_size=12),
    window=st.sampled_from([1, 17, 100, 600]),
)
def test_a_window_layer_reads_each_window_once_and_nothing_before(
    seed, block_size, query_lens, window
):
    plan = nested_step(np.random.default_rng(seed), block_size, query_lens, most_own=300)
    plan, size = with_windows(plan, block_size, window), len(plan.token_ids)
    most_blocks = len(query_lens) * (window // block_size + 3) + size // block_size
    builder = InputBuilder(H100, block_size, size, most_blocks, replace(FULL, window=window), 2)
    words, ranges = builder.build(plan, size), defaultdict(list)
    assert words[COLUMN_BLOCKS] <= most_blocks and len(words) <= builder.max_words
    tables = np.repeat(plan.windows.block_tables[1], query_lens, axis=0)
    for members, table, start, end in tasks_of(words):
        assert min(position for _, position, _ in members) - window < start < end
        blocks = np.arange(start // block_size, -(-end // block_size))
        for token, position, _ in members:
            assert (words[table + words[COLUMN_BLOCKS] + blocks] == tables[token, blocks]).all()
            ranges[token] += range(max(start, position - window + 1), min(end, position + 1))
    for token, position in enumerate(plan.for_column(0, block_size).positions):
        assert sorted(ranges[token]) == list(range(max(0, position - window + 1), position + 1))


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    block_size=st.sampled_from([1, 16, 48, 256]),
    query_lens=st.lists(st.sampled_from([1, 1, 2, 5, 70]), min_size=1, max_size=40),
    max_tasks=st.sampled_from([1, 3, 32]),
)
def test_the_tasks_that_another_kernel_takes_and_those_left_are_all_of_them(
    seed, block_size, query_lens, max_tasks
):
    def work(members, blocks, num_keys):
        return [(token, target, tuple(blocks), num_keys) for token, target in members]

    def work_of(words):
        return [
            each
            for members, table, start, end in tasks_of(words)
            for each in work(
                [(token, target) for token, _, target in members],
                words[table + start // block_size : table - (-end // block_size)],
                end - start,
            )
        ]

    plan = nested_step(np.random.default_rng(seed), block_size, query_lens, (300, 64), 600)
    builder = InputBuilder(H100, block_size, len(plan.token_ids), plan.block_tables.size, FULL)
    words = builder.build(plan, len(plan.token_ids))
    before = work_of(words)
    assert builder.take_unmasked(words, max_tasks, 1 << 40) is None
    taken = builder.take_unmasked(words, max_tasks, 0)
    after = work_of(words)
    for task, num_keys in enumerate(taken.key_lens if taken else ()):
        rows = slice(*taken.token_starts[task : task + 2])
        assert task < max_tasks and plan.positions[taken.tokens[rows]].min() + 1 >= num_keys
        members = zip(taken.tokens[rows], taken.targets[rows], strict=True)
        after += work(members, taken.block_tables[task, : -(-num_keys // block_size)], num_keys)
    assert sorted(after) == sorted(before)


def test_agents_read_each_prefix_once_for_each_full_task_and_fill_the_gpu():
    tables = [
        [*range(512 * (i % 4), 512 * (i % 4 + 1)), *range(4000 + 9 * i, 4009 + 9 * i)]
        for i in range(256)
    ]
    lengths = keys_read(step_of(16, [1] * 256, [8192 + 130] * 256, tables))
    assert Counter(lengths) == {4096: 16, 130: 256}


def test_every_level_of_nested_prefixes_is_read_once():
    def table(i):
        levels = [100 * (8 * level + (i >> (3 - level))) for level in range(4)]
        return [first + block for first in levels for block in range(5)]

    plan = step_of(16, [1] * 8, [320] * 8, list(map(table, range(8))))
    assert sum(keys_read(plan)) == 80 * (1 + 2 + 4 + 8)


def test_one_long_stream_is_split_to_fill_the_gpu():
    lengths = keys_read(step_of(16, [1], [16000], [list(range(1000))]))
    assert len(lengths) == 49 and max(lengths) <= 384


def test_a_full_batch_of_short_streams_is_not_split():
    tables = np.arange(256 * 64).reshape(256, 64).tolist()
    assert keys_read(step_of(16, [1] * 256, [1024] * 256, tables)) == [1024] * 256
