"""A token's results have the same bits however its steps are arranged.

Each test scores some prompts one at a time in one chunk, and then again in random schedules.
"""

from dataclasses import replace

import numpy as np
import pytest

from support.adapter_steps import load, on_cpu
from support.adapters import adapter_folder, write_adapter
from support.families import FAMILIES, FP8_FORMATS, family_folder, write_family, write_fp8
from support.formats import FORMATS, write_4bit
from support.fp4 import write_quantized
from support.stepping import plan_of, tables_for
from warmfleet.workers.cpu import attention_plan, model
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.plan import NO_ADAPTER, ScoringPlan, StatePlan

# Each prompt's length, and how many tokens it has in common with the first. They cross rounds and
# parts of attention, and their prefixes nest.
PROMPTS = [(560, 560), (550, 530), (300, 270), (290, 270), (160, 130), (70, 0), (9, 0)]
CHUNKS = [1, 1, 1, 2, 3, 5, 16, 17, 50, 150]
NUM_TOP = 20  # as `plan_of` asks for
QUICK_FORMATS = [
    "gptq-act-order",
    "mxfp4",
    "block",
    "modelopt",
]  # one for each of the kernel's codes
OTHER_FORMATS = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in (*FORMATS, *FP8_FORMATS)
    if name not in QUICK_FORMATS
]


def start(folder, block_size=16, adapters=(), **options):
    sizes = {"num_blocks": 80_000 // block_size, "max_num_batched_tokens": 1100}
    runner = on_cpu(folder, block_size=block_size, enable_lora=bool(adapters), **sizes, **options)
    for slot, adapter in enumerate(adapters):
        load(runner, slot, adapter)
    return runner


def draw_prompts(rng):
    first = rng.integers(0, 259, PROMPTS[0][0]).tolist()
    return [first[:same] + rng.integers(0, 259, size - same).tolist() for size, same in PROMPTS]


def run_chunks(runner, prompts, tables, lora_slots, chunks, is_wanted):
    """Runs one step of {prompt: range}. Returns each wanted (prompt, position)'s results."""
    live = list(chunks)
    sequences = [prompts[i][: chunks[i].stop] for i in live]
    plan = plan_of(runner.info, sequences, [chunks[i].start for i in live], tables[live])
    if plan.states:  # Each prompt keeps its own, wherever it is in the step.
        own = plan_of(runner.info, prompts, [0] * len(prompts), tables).states.sources[live]
        plan = replace(plan, states=StatePlan(own, own))
    if lora_slots is not None and (lora_slots[live] != NO_ADAPTER).any():
        plan = replace(plan, adapters=lora_slots[live])
    places = [(i, position) for i in live for position in chunks[i]]
    rows = np.union1d(np.flatnonzero(is_wanted(len(places))), plan.sampling.rows).astype(np.int32)
    scoring = ScoringPlan(rows, np.full(len(rows), 7, np.int32), NUM_TOP)
    result = run_step(runner, replace(plan, scoring=scoring, hidden_rows=rows))

    # A token is sampled with the very log-probability that scoring gives it.
    sampled = np.searchsorted(rows, plan.sampling.rows)
    assert result.logprobs.chosen.tobytes() == result.scores.top[sampled, 0].tobytes()
    values = np.hstack([result.scores.chosen[:, None], result.scores.top, result.hidden_states])
    assert np.isfinite(values).all()
    return {places[row]: each.tobytes() for row, each in zip(rows, values, strict=True)}


def score_alone(runner, prompts, lora_slots):
    runner.set_num_threads(1)
    tables, found = tables_for(runner.info, prompts, 0), {}
    for i, prompt in enumerate(prompts):
        found |= run_chunks(runner, prompts, tables, lora_slots, {i: range(len(prompt))}, np.ones)
    return found


def score_in_random_steps(runner, prompts, lora_slots, rng):
    """Prompts take the first one's blocks where they can, once it has filled them."""
    size, tables = runner.info.spec.block_size, tables_for(runner.info, prompts, 0)
    runner._blocks[:] = 0xFF  # NaN, or in FP8 a huge number, as a block's last owner may leave
    done = [0] * len(prompts)
    for i, (_, same) in enumerate(PROMPTS[1:], 1):
        has_same_adapter = lora_slots is None or lora_slots[i] == lora_slots[0]
        if has_same_adapter and not runner.info.spec.groups.is_recurrent:
            done[i] = same // size * size
            tables[i, : same // size] = tables[0, : same // size]
    starts, found = list(done), {}
    while left := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
        # Those that share wait for each other, so that they then decode together.
        ready = [i for i in left if not starts[i] or done[0] >= max(starts)]
        chunks = {}
        for i in rng.permutation(ready)[: rng.integers(1, 2 * len(ready) + 1)].tolist():
            is_near_end = len(prompts[i]) - done[i] <= 30
            count = int(rng.choice(CHUNKS[:6] if is_near_end else CHUNKS))
            chunks[i] = range(done[i], min(done[i] + count, len(prompts[i])))
            done[i] = chunks[i].stop
        # More threads than cores take turns, which is slow. Their plans can run on one as well.
        runner.set_num_threads(int(rng.choice([1, 2, 16], p=[0.4, 0.1, 0.5])))
        runner._threads.max_threads = 2 if runner._threads.num_threads == 2 else 1
        share = rng.choice([0.2, 1])
        is_wanted = lambda count, share=share: rng.random(count) < share  # noqa: E731
        found |= run_chunks(runner, prompts, tables, lora_slots, chunks, is_wanted)
    return found


def count_differences(folder, seed=0, adapters=(), **options):
    rng = np.random.default_rng([seed, *folder.rpartition("/")[2].encode()])
    prompts = draw_prompts(rng)
    lora_slots = np.array([0, 0, 1, 0, NO_ADAPTER, 1, 0], np.int32) if adapters else None
    expected = score_alone(start(folder, 16, adapters, **options), prompts, lora_slots)
    runner = start(folder, int(rng.choice([1, 4, 16, 32, 128])), adapters, **options)
    found = score_in_random_steps(runner, prompts, lora_slots, rng)
    assert len(found) > 200
    return sum(bits != expected[place] for place, bits in found.items())


@pytest.fixture
def bfloat16_products(monkeypatch):
    """Rounds as a CPU with bfloat16 instructions does. On others their arithmetic is emulated."""
    monkeypatch.setattr(model, "has_fast_products", lambda: True)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_in_bfloat16(name, bfloat16_products):
    assert count_differences(family_folder(name), dtype="bfloat16") == 0


@pytest.mark.parametrize(
    ("name", "dtype", "kv_cache_dtype"),
    [
        ("gpt-oss", "float32", "auto"),
        ("gemma-2", "float32", "fp8"),
        ("qwen3.5-moe", "float32", "auto"),
        ("llama-2", "float16", "auto"),
    ],
)
def test_other_dtypes(name, dtype, kv_cache_dtype):
    assert count_differences(family_folder(name), dtype=dtype, kv_cache_dtype=kv_cache_dtype) == 0


def test_a_window_of_several_parts_and_heads_of_no_whole_panels(tmp_path):
    folder = write_family(tmp_path / "model", "mistral-window", sliding_window=400, head_dim=40)
    assert count_differences(folder) == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*QUICK_FORMATS, *OTHER_FORMATS])
def test_every_weight_format(tmp_path, name, dtype, bfloat16_products):
    if name in FP8_FORMATS:
        folder, _ = write_fp8(tmp_path, name)
    elif name == "modelopt":
        folder, _ = write_quantized(tmp_path, "llama-3", name)
    else:
        folder, _ = write_4bit(tmp_path, "gpt-oss" if name == "mxfp4" else "llama-3", name)
    assert count_differences(folder, dtype=dtype) == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_beside_other_adapters(dtype, bfloat16_products):
    base = family_folder("llama-3")
    saved = write_adapter(base, 1, r=20, modules_to_save=["lm_head", "input_layernorm"])
    assert count_differences(base, adapters=[adapter_folder(base), saved], dtype=dtype) == 0


def test_parts_that_are_cut_at_other_positions_are_caught(monkeypatch):
    monkeypatch.setattr(attention_plan, "PART_KEYS", 192)  # for the planner, and not the kernels
    assert count_differences(family_folder("llama-3")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("name", ["tied", "gemma-4", "gpt-oss", "qwen3.5-moe"])
def test_more_schedules_with_this_cpus_own_bfloat16(name, seed):
    assert count_differences(family_folder(name), seed, dtype="bfloat16") == 0
