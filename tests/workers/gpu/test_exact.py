"""The kernels of `--exact`: they are right, and no token's bits depend on its step."""

import dataclasses
import types

import numpy as np
import pytest
import torch

from support.adapter_steps import ROOM, load
from support.adapters import write_adapter
from support.attention import (
    assert_close,
    attention_shape,
    nested_step,
    random_pool,
    step_of,
    written_out_attention,
)
from support.families import family_folder, write_family
from support.formats import write_4bit
from support.gpu_doubles import HAS_GPU, note_kernel_forms, pretend_gpu
from support.stepping import (
    plan_of,
    random_prompts,
    reference_logprobs,
    score_in_chunks,
    small_options,
    tables_for,
)
from support.sweeps import sweep
from support.torch_runners import fused_runner
from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.models import open_checkpoint
from warmfleet.workers.gpu import checks, graphs, inputs, linear, probe_steps, proof, rowwise
from warmfleet.workers.gpu.exact_attention import ExactAttention
from warmfleet.workers.gpu.exact_inputs import PART_STARTS, ExactInputBuilder
from warmfleet.workers.gpu.inputs import Tiling, counts_of
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.rotary import LayerPool
from warmfleet.workers.gpu.sampler import GpuSampler
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.plan import NO_ADAPTER, WindowPlan
from warmfleet.workers.runner.probes import with_adapters
from warmfleet.workers.runner.startup import Deviation
from warmfleet.workers.start.build import MachineShare, check_model, start_runner


def with_freed_blocks(plan, block_size, window):
    """Gives a step the window tables of a scheduler, which start where each window does."""
    starts = plan.positions[plan.query_starts[:-1]]
    firsts = (np.maximum(starts - window + 1, 0) // block_size).astype(np.int32)
    pairs = zip(plan.block_tables, firsts, strict=True)
    tables = np.stack([np.roll(table, -first) for table, first in pairs])
    return dataclasses.replace(plan, windows=WindowPlan(firsts, tables[None], plan.kv_slots[None]))


def tasks_by_token(words):
    """Returns the ranges of keys of each token's tasks, in the order that they are folded in."""
    found = {}
    first_word, count = words[:2]
    for task in words[first_word:][: count * inputs.TASK_WORDS].reshape(count, -1):
        members_at, num_members, table_at, start, _, end = task.tolist()
        for token, _, row in words[members_at:][: 4 * num_members].reshape(-1, 4)[:, :3].tolist():
            found.setdefault(token, []).append((row, start, end, table_at))
    return {token: sorted(tasks) for token, tasks in found.items()}


@pytest.mark.parametrize("seed", range(24))
def test_only_a_tokens_first_task_has_several_parts_and_all_stay_within_bounds(seed):
    rng = np.random.default_rng(seed)
    block_size, window = rng.choice([1, 5, 16, 48, 512]), rng.choice([0, 0, 700])
    query_lens = rng.choice([1, 1, 1, 3, 40], rng.integers(1, 12)).tolist()
    plan = nested_step(rng, block_size, query_lens, (300, 700, 5000), most_own=3000)
    size = len(plan.token_ids)
    tiling = Tiling((8, 8), (int(rng.choice([1, 30, 5000])),) * 2)
    max_blocks = int((-(-plan.context_lens // block_size)).sum())
    builder = ExactInputBuilder(
        tiling, block_size, size, max_blocks, attention_shape(4, 1, 16, window=window)
    )
    words = builder.build(with_freed_blocks(plan, block_size, window or 10**6), size)
    assert len(words) <= builder.max_words

    sequences = np.repeat(np.arange(len(query_lens)), query_lens)
    by_token = tasks_by_token(words)
    assert sorted(by_token) == list(range(size))
    for token, tasks in by_token.items():
        rows, starts, ends, _ = np.array(tasks).T
        position = plan.positions[token]
        assert starts[0] <= (max(0, position - window + 1) if window else 0) and ends[-1] > position
        assert (starts[1:] == ends[:-1]).all() and np.isin(starts[1:], PART_STARTS).all()
        assert (ends[1:] <= PART_STARTS[np.searchsorted(PART_STARTS, starts[1:]) + 1]).all()
        assert rows.tolist() == [token] or size <= rows[0] < rows[-1] < size + builder.max_partials
        for _, start, end, table_at in tasks:
            columns = np.arange(start // block_size, -(-end // block_size))
            assert (words[table_at + columns] == plan.block_tables[sequences[token], columns]).all()


def attend(gpu, shape, plan, block_size, queries, pool, sinks, num_at_once):
    """Returns the attention of a step, and its number of tasks."""
    attention, size = ExactAttention(shape, queries.dtype, gpu), len(queries)
    tiling = attention.tiling._replace(num_at_once=(num_at_once,) * 2)
    builder = ExactInputBuilder(tiling, block_size, 64, 10**5, shape)
    words = builder.build(with_freed_blocks(plan, block_size, shape.window or 10**6), size)
    out, partials = torch.full_like(queries, torch.nan), attention.new_partials(2048)
    for each in partials:
        each.fill_(torch.nan)
    operands = *gpu.upload(words), counts_of(words), queries, LayerPool(*pool), out, partials, sinks
    attention(Launcher(is_exact=True), *operands)
    return out, counts_of(words)[0]


@sweep(
    ("dtype", "length", "rules"),
    [
        (torch.float32, 530, {}),
        (torch.float32, 530, {"window": 290, "soft_cap": 1.5}),
        (torch.bfloat16, 530, {}),
        (torch.float16, 4620, {"window": 900}),  # where parts have doubled
    ],
)
def test_attention_is_right_and_the_same_in_a_chunk_in_parts_and_shared(gpu, dtype, length, rules):
    shape, generator = attention_shape(4, 1, 16, **rules), torch.Generator().manual_seed(0)
    sinks = torch.tensor([-9.0, 0.0, 2.0, 5.0], device=gpu.where) if rules else None
    queries = (2 * torch.randn(24, 4, 16, generator=generator)).to(gpu.where, dtype)

    def run(block_size, rows, num_at_once):
        """Each list of `rows` is a sequence's chunk, and all have the same blocks."""
        table = np.random.default_rng(0).permutation(-(-length // block_size))
        pool = random_pool(step_of(block_size, [1], [length], [table]), block_size, 1, 16)
        pool = pool.to(gpu.where, dtype)
        ends = [length - 23 + chunk[-1] for chunk in rows]
        plan = step_of(block_size, list(map(len, rows)), ends, [table] * len(rows))
        own = queries[np.concatenate(rows)]
        found, num_tasks = attend(gpu, shape, plan, block_size, own, pool, sinks, num_at_once)
        assert_close(found, written_out_attention(own, *pool, plan, shape, sinks))
        return found, num_tasks

    whole, num_tasks = run(16, [range(24)], num_at_once=1)
    assert num_tasks == (3 if dtype == torch.float32 else 2)  # Each tile folds all its parts.
    in_parts, num_tasks = run(5, [[23]], num_at_once=100)
    assert num_tasks >= 3 and torch.equal(in_parts, whole[23:])
    shared, num_tasks = run(48, [[20, 21], [2], [22]], num_at_once=1)
    assert num_tasks > 3 or rules
    assert torch.equal(shared, whole[[20, 21, 2, 22]])


def test_a_log_probability_does_not_depend_on_how_many_of_the_best_are_asked_for(gpu):
    logits = torch.randn(6, 259, generator=torch.Generator().manual_seed(0)).to(gpu.where)
    sampler, token_ids = GpuSampler(259, gpu), logits.new_zeros(6, dtype=torch.int32)
    assert torch.equal(*(sampler.score(logits, token_ids, count)[0] for count in (0, 5)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"), [("gemma-4", None), ("gpt-oss", "mxfp4"), ("qwen3.5-moe", "awq")]
)
def test_a_family_is_right_and_has_the_same_bits_in_any_chunks(gpu, tmp_path, family, name):
    folder, twin = write_4bit(tmp_path, family, name) if name else [family_folder(family)] * 2
    runner, (prompt, other) = fused_runner(gpu, folder, exact=True), random_prompts(28, 3)
    (alone,) = score_in_chunks(runner, [prompt], sizes=(27,))
    expected = reference_logprobs(twin, prompt)[range(27), prompt[1:]]
    np.testing.assert_allclose(alone, expected, atol=1e-3)
    assert score_in_chunks(runner, [prompt, other], sizes=(26, 1))[0] == alone


@pytest.mark.slow
def test_a_neighbour_whose_adapter_replaces_norms_changes_no_bit(gpu, tmp_path):
    folder = write_family(tmp_path, "qwen3.5", num_hidden_layers=2)
    runner = fused_runner(gpu, folder, torch.bfloat16, adapters=ROOM, exact=True)
    norms = ["norm", "input_layernorm", "q_norm", "k_norm"]
    load(runner, 0, write_adapter(folder, target_modules=["up_proj"], modules_to_save=norms))
    prompts, rows = random_prompts(6, 3), np.arange(6, dtype=np.int32)
    plan = plan_of(runner.info, prompts, [0, 0], tables_for(runner.info, prompts, 0))
    plain, beside, own = (
        run_step(runner, dataclasses.replace(plan, hidden_rows=rows, adapters=slots)).hidden_states
        for slots in (None, np.int32([NO_ADAPTER, 0]), np.int32([0, 0]))
    )
    assert (beside == plain).all() and (own != plain).any()


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_family(tmp_path_factory.mktemp("llama"), "llama-3", **sizes)


@pytest.fixture
def cuda(monkeypatch):
    """Leaves only the proof to run kernels at start-up. Other tests compare them with torch."""
    if HAS_GPU:
        pytest.skip("test_on_gpu.py starts the real thing")
    pretended = pretend_gpu(monkeypatch)
    pretended.runs_kernels = False
    find_inequality = proof.Proof.find_inequality

    def with_kernels(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(pretended, "runs_kernels", True)
            return find_inequality(*arguments)

    monkeypatch.setattr(proof.Proof, "find_inequality", with_kernels)
    monkeypatch.setattr(checks, "worst", lambda comparisons: Deviation(0.0, 1.0))
    monkeypatch.setattr(graphs, "SIZES", (8, 32))
    return pretended


def start(folder, **changes):
    values = {"max_num_seqs": 8, "max_model_len": 320, "max_num_batched_tokens": 32, "exact": True}
    return start_runner(small_options(folder, **values | changes), MachineShare(), None)


def proofs(started):
    return {check.name: check.passed for check in started.checks if "equal bits" in check.name}


@pytest.mark.slow
def test_a_worker_proves_that_it_is_exact_and_times_nothing(cuda, one_layer, monkeypatch):
    monkeypatch.delattr("warmfleet.workers.runner.startup.SelfCheck.is_faster")
    started = start(one_layer, enable_lora=True, max_loras=2, max_lora_rank=8)
    assert proofs(started) == {"equal bits in all tiles": True, "equal bits as served": True}
    assert started.runner.info.spec.is_exact
    assert started.runner.info.description.endswith("Triton, exact, CUDA graphs")


@pytest.mark.slow
def test_a_gpu_whose_tiles_round_differently_keeps_to_one(cuda, one_layer, monkeypatch, caplog):
    multiply = linear.ProductKernel.__call__

    def thin_rounds_otherwise(kernel, launch, tile_rows, *operands, **more):
        out = multiply(kernel, launch, tile_rows, *operands, **more)
        return out.mul_(1 + 2**-23) if tile_rows == linear.THIN_ROWS else out

    monkeypatch.setattr(linear.ProductKernel, "__call__", thin_rounds_otherwise)
    started = start(one_layer, enforce_eager=True)
    assert list(proofs(started).values()) == [False, True, True]
    assert "all products take one tile" in caplog.text


@pytest.mark.slow
def test_a_worker_whose_last_bit_depends_on_the_batch_does_not_start(cuda, one_layer, monkeypatch):
    normalize = rowwise.normalize

    def rounds_by_the_batch(launch, x, *more, **keywords):
        out = normalize(launch, x, *more, **keywords)
        return out.mul_(1 + 2**-23) if len(x) == 2 else out

    monkeypatch.setattr(rowwise, "normalize", rounds_by_the_batch)
    with pytest.raises(ModelError, match=r"--exact.*a token on a shared prefix gave other bits"):
        start(one_layer)


@pytest.mark.parametrize("name", ["kernel_deviation", "sampler_deviation"])
def test_nothing_stands_in_for_an_exact_kernel_that_is_wrong(cuda, one_layer, monkeypatch, name):
    monkeypatch.setattr(checks, name, lambda *_: Deviation(0.5, 0.1))
    with pytest.raises(ModelError, match=r"cannot run with --exact.*error 0\.5"):
        start(one_layer)


def test_what_cannot_be_exact_refuses_the_option(cuda, one_layer):
    checkpoint = types.SimpleNamespace(name="it", config=open_checkpoint(one_layer).config)
    checkpoint.config = dataclasses.replace(checkpoint.config, num_parameters=1)
    with pytest.raises(ConfigError, match="transformers' modules"):
        check_model(small_options(one_layer, exact=True), checkpoint)
    cuda.properties.major = 7
    cuda.properties.minor = 5
    with pytest.raises(ModelError, match=r"--exact needs our Triton kernels.*too old"):
        start(one_layer)


@pytest.mark.slow
def test_no_exact_step_compiles_after_start_up(cuda, monkeypatch, tmp_path):
    monkeypatch.setattr(proof.Proof, "find_inequality", lambda *_: None)
    monkeypatch.setattr(graphs, "SIZES", (1, 8, 2048))
    forms, folder = note_kernel_forms(monkeypatch), write_4bit(tmp_path, "qwen3.5-moe", "awq")[0]
    runner = start(folder, max_num_batched_tokens=256, num_blocks=200, enable_lora=True).runner
    at_start = set(forms)
    runner.kernels.drop_graphs()
    for count in (1, 7, 17, 70, 256):
        plan = probe_steps.plan_of(runner.info, probe_steps.of_size(count))
        run_step(runner, plan)
        run_step(runner, with_adapters(plan, 1))
    assert forms == at_start
