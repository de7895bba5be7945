"""Each start-up check passes what is right, and finds a fault that is planted for it."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.nn import functional

from support import flash_stand_in
from support.attention import step_info
from support.engines import Driver
from support.families import family_folder, write_family, write_fp8
from support.formats import write_4bit
from support.gpu_doubles import HAS_GPU, note_kernel_forms, pretend_gpu
from support.stepping import random_prompts, small_options
from warmfleet.workers.gpu import attention, flash_calls, graphs, lora, probe_steps, rotary, rowwise
from warmfleet.workers.gpu.attention import PagedAttention
from warmfleet.workers.gpu.delta_net import DeltaRule
from warmfleet.workers.gpu.fla import LinearAttentionLibrary
from warmfleet.workers.gpu.inputs import NARROW, TASK_WORDS, InputBuilder
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.gpu.launch import Launcher, kernel
from warmfleet.workers.gpu.linear import ProductKernel
from warmfleet.workers.gpu.products import GpuProducts
from warmfleet.workers.gpu.sampler import GpuSampler
from warmfleet.workers.runner.startup import Deviation, SelfCheck
from warmfleet.workers.start.build import MachineShare, build_runner, start_runner


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return write_family(folder, "tied", num_hidden_layers=1, max_position_embeddings=8192)


@pytest.mark.slow
def test_a_started_worker_gives_the_cpus_answers_and_compiles_nothing_more(gpu, model, monkeypatch):
    """With forks, chunks, cached prompts, penalties and scores, as the scheduler plans them."""
    forms = note_kernel_forms(monkeypatch)
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "max_model_len": 128}
    options = small_options(model, device="cuda", num_blocks=9, **limits)
    monkeypatch.setattr(graphs, "SIZES", (1, 8, 2048))
    started, prompts = start_runner(options, MachineShare(), None), random_prompts(0, 5, shared=64)
    assert [check.name for check in started.checks if not check.passed] == []
    assert started.runner.info.description.endswith("CUDA graphs")
    at_start, outcomes = set(forms), []
    for runner in (started.runner, build_runner(options.model_copy(update={"device": "cpu"}))):
        driver = Driver(runner, max_num_seqs=4)
        answers = [
            driver.submit(prompts[0], 3, n=2, temperature=1.0, top_p=0.9, seed=7),
            driver.submit(prompts[1], 3, repetition_penalty=2.0, logprobs=2),
            driver.submit(prompts[1][:4], 2, prompt_logprobs=0),
        ]
        driver.run()
        scores = [*answers[2].start.prompt_logprobs.chosen, *answers[1].logprobs[0][-1].top[0]]
        outcomes.append(([answer.tokens for answer in answers], scores))
    assert outcomes[0][0] == outcomes[1][0]
    np.testing.assert_allclose(outcomes[0][1], outcomes[1][1], atol=1e-3)
    assert forms == at_start


class _Checked(BaseException):
    """Ends a start once the check that a test is about has run."""


@pytest.fixture
def outcome(monkeypatch):
    """Starts a worker up to one check, and returns that. The checks before it pass unrun."""
    if HAS_GPU:
        pytest.skip("a planted fault could take a real GPU down")
    cuda, passes = pretend_gpu(monkeypatch), SelfCheck.passes
    monkeypatch.setattr(graphs, "SIZES", (1, 8, 2048))

    def start(name, folder, **changes):
        def only_that_one(self_check, its_name, measure, *rest, **keywords):
            if its_name != name:
                return passes(self_check, its_name, lambda: Deviation(0.0, 1.0), *rest, **keywords)
            cuda.runs_kernels = True
            passes(self_check, its_name, measure, *rest, **keywords)
            raise _Checked(self_check.checks[-1])

        cuda.runs_kernels = False
        monkeypatch.setattr(SelfCheck, "passes", only_that_one)
        values = {"dtype": "bfloat16", "max_num_seqs": 8, "max_model_len": 320}
        values |= {"max_num_batched_tokens": 32, "enforce_eager": name != "CUDA graphs"}
        with pytest.raises(_Checked) as checked:
            start_runner(small_options(folder, **values | changes), MachineShare(), None)
        return checked.value.args[0]

    return start


@pytest.fixture
def plant(monkeypatch):
    """Replaces a function with `fault`, which is given the real one before its own arguments."""

    def replace(owner, name, fault):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: fault(real, *args, **kwargs))

    return replace


def assert_found(check, place):
    assert check.passed is False and place in check.detail, check


def without_merges(attend, self, launch, words, counts, *rest):
    attend(self, launch, words, (*counts[:2], 0), *rest)


def storing_no_values(rotate, *arguments):
    *first, pool, squares = arguments
    return rotate(*first, pool._replace(values=pool.values.clone()), squares)


def forgetting_the_residual(project, self, projection, x, onto=None):
    return project(self, projection, x)


def five_percent_off(normalize, *arguments):
    return normalize(*arguments) * 1.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "fault", "place"),
    [
        (PagedAttention, "__call__", without_merges, "the attention of layer 0"),
        (rotary, "rotate_and_store", storing_no_values, "layer 0"),
        (GpuProducts, "project", forgetting_the_residual, "cuBLAS"),
        (rowwise, "normalize", five_percent_off, "limit 0.03"),
    ],
)
def test_a_wrong_operation_is_found_and_named(outcome, plant, model, owner, name, fault, place):
    plant(owner, name, fault)
    assert_found(outcome("Triton kernels", model), place)


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_a_product_that_is_wrong_in_one_row_of_a_full_tile(outcome, plant, tmp_path, is_right):
    def faulty(project, self, launch, tile_rows, projection, x, *rest, **keywords):
        out = project(self, launch, tile_rows, projection, x, *rest, **keywords)
        out[127:128] *= 1.1
        return out

    if not is_right:
        plant(ProductKernel, "__call__", faulty)
    folder, _ = write_4bit(tmp_path, "tied", "awq")
    check = outcome("Triton kernels", folder, max_num_batched_tokens=200)
    assert check.passed == is_right and (is_right or "our kernel" in check.detail)


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_a_recurrent_layer_that_keeps_no_state(outcome, plant, monkeypatch, is_right):
    monkeypatch.setattr(probe_steps, "MAX_TOKENS", 8)
    monkeypatch.setattr("warmfleet.workers.gpu.tuning.MANY_TOKENS", [(2, 0, 5)])
    if not is_right:
        plant(DeltaRule, "recur", lambda recur, *args: recur(*args[:-1], args[-1].clone()))
    check = outcome("Triton kernels", family_folder("qwen3.5-moe"), max_num_batched_tokens=8)
    assert check.passed == is_right and (is_right or "recurrent state" in check.detail)


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_adapters_that_go_to_the_wrong_tokens(outcome, plant, model, is_right):
    if not is_right:
        plant(lora, "list_tiles", lambda list_tiles, slots: list_tiles(slots[::-1]))
    check = outcome("Triton kernels", model, enable_lora=True, max_loras=2, max_lora_rank=8)
    assert check.passed == is_right and (is_right or "an adapter" in check.detail)


@pytest.mark.parametrize("is_right", [True, False])
def test_fp8_products_that_take_a_neighbours_scales(outcome, plant, tmp_path, is_right):
    def faulty(multiply, a, b, a_scales, *rest):
        return multiply(a, b, a_scales.roll(1, 0), *rest)

    if not is_right:
        plant(functional, "scaled_mm", faulty)
    assert outcome("torch's scaled_mm", write_fp8(tmp_path, "channel")[0]).passed == is_right


@pytest.mark.parametrize("is_right", [True, False])
def test_grouped_products_that_give_a_row_to_the_next_expert(outcome, plant, is_right):
    def faulty(multiply, a, b, offs):
        return multiply(a, b, offs=torch.cat([(offs[:1] - 1).clamp(min=0), offs[1:]]))

    if not is_right:
        plant(functional, "grouped_mm", faulty)
    assert outcome("torch's grouped_mm", family_folder("mixtral")).passed == is_right


def test_a_sampler_with_other_noise(outcome, plant, model):
    def reseeded(sample, self, logits, plan, *rest):
        sample(self, logits, dataclasses.replace(plan, seeds=plan.seeds + 1), *rest)

    plant(GpuSampler, "sample", reseeded)
    assert_found(outcome("fused sampler", model), "error 1,")


def test_thin_products_that_leave_their_norms_gains_out(outcome, plant, model):
    def faulty(project, self, launch, tile_rows, projection, *rest):
        if projection.norm is not None:
            projection = dataclasses.replace(projection, norm=torch.ones_like(projection.norm))
        return project(self, launch, tile_rows, projection, *rest)

    plant(ProductKernel, "__call__", faulty)
    assert_found(outcome("thin products", model), "our kernel")


def test_an_early_launch_that_runs_before_its_input_is_written(outcome, plant, model):
    def faulty(launch, self, function, grid, first, *values, **options):
        if self.is_early and function is rowwise._gate:
            first[-1] = 0
        launch(self, function, grid, first, *values, **options)

    plant(Launcher, "__call__", faulty)
    assert_found(outcome("early launches", model), "an MLP")


def test_a_graph_that_misses_its_new_inputs(outcome, plant, model):
    def on_other_inputs(capture, self, *arguments):
        capture(self, *arguments)
        self.kinds[0].words = self.words.clone()

    plant(GpuKernels, "capture", on_other_inputs)
    assert_found(outcome("CUDA graphs", model, max_num_batched_tokens=8), "the graph of")


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_one_key_of_8192_that_attention_leaves_out(outcome, plant, model, is_right):
    def faulty(build, *arguments):
        words = build(*arguments)
        first, count = words[2 * NARROW], words[2 * NARROW + 1] + words[2 * NARROW + 3]
        starts = words[first : first + count * TASK_WORDS].reshape(-1, TASK_WORDS)[:, 3]
        starts += starts == 0
        return words

    if not is_right:
        plant(InputBuilder, "build", faulty)
    sizes = {"max_model_len": 8192, "num_blocks": 600, "max_num_batched_tokens": 85}
    check = outcome("the full pool", model, **sizes)
    assert check.passed == is_right and (is_right or "the attention" in check.detail)


def offsets_in_32_bits(blocks, keys, POOL: tl.constexpr):
    return blocks * POOL[1] + (keys % POOL[0] * POOL[2]).to(blocks.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_offsets_that_overflow_past_2_31(outcome, monkeypatch, model, is_right):
    if not is_right:
        monkeypatch.setattr(attention, "_offsets", kernel(offsets_in_32_bits))
    block_items = 2 * 16 * 16
    start = functools.partial(outcome, "the full pool", model, kv_cache_dtype="fp8")
    assert is_right or start(num_blocks=200).passed
    assert start(num_blocks=2**31 // block_items + 200).passed == is_right


LONG_STEPS = {"max_num_batched_tokens": 2049, "max_model_len": 512, "max_num_seqs": 40}


def without_a_mask(*arguments, causal, **keywords):
    return flash_stand_in.attend(*arguments, causal=False, **keywords)


def with_sums_to_the_base_2(*arguments, **keywords):
    out, log_sums = flash_stand_in.attend(*arguments, **keywords)
    return out, log_sums / np.log(2)


def with_block_ids_of_10_bits(*arguments, page_table, **keywords):
    return flash_stand_in.attend(*arguments, page_table=page_table % 1024, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("flash-attn-4 for long chunks", without_a_mask),
        ("flash-attn-4 for shared prefixes", with_sums_to_the_base_2),
        ("libraries, full pool", with_block_ids_of_10_bits),
    ],
)
def test_a_wrong_flash_attn(outcome, monkeypatch, tmp_path, model, name, fault, is_right):
    monkeypatch.setattr(flash_calls, "MIN_PREFIX_PAIRS", 1)
    monkeypatch.setattr(flash_calls, "PREFIX_STEP_SIZES", range(20, 1025))
    calls = flash_stand_in.install(
        monkeypatch, tmp_path, 4, flash_stand_in.attend if is_right else fault
    )
    check = outcome(name, model, num_blocks=2000, **LONG_STEPS)
    assert calls and check.passed == is_right and (is_right or "the attention" in check.detail)


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_a_wrong_flash_linear_attention(real_fla, outcome, plant, monkeypatch, tmp_path, is_right):
    def from_no_state(run, self, layer, qkv, ba, state):
        return run(self, layer, qkv, ba, state * 0)

    monkeypatch.setattr("warmfleet.workers.gpu.fla.MIN_RUN_TOKENS", 9)
    monkeypatch.setattr("warmfleet.workers.gpu.tuning.LONG_CHUNKS", [(1, 0, 5), (12, 0, 20)])
    if not is_right:
        plant(LinearAttentionLibrary, "_run", from_no_state)
    folder = write_family(tmp_path, "qwen3.5", num_hidden_layers=2)
    check = outcome("flash-linear-attention", folder, **LONG_STEPS)
    assert check.passed == is_right and (is_right or "recurrent" in check.detail)


@pytest.mark.parametrize("block_size", [1, 16, 256])
def test_a_made_up_step_writes_each_slot_once_in_the_last_blocks_of_the_pool(block_size):
    info = step_info(block_size)
    info.num_blocks = 100_000
    sized = map(probe_steps.of_size, (1, 3, 4, 2048, 8192))
    for shape in (probe_steps.MANY_TOKENS, probe_steps.sharing_a_prefix(200, 8192), *sized):
        plan = probe_steps.plan_of(info, shape)
        assert len(set(plan.kv_slots)) == len(plan.token_ids) == sum(new for new, _, _ in shape)
        first = info.num_blocks - probe_steps.blocks_for(shape, info.spec)
        assert first <= plan.block_tables.min() <= plan.block_tables.max() < info.num_blocks
        assert len(shape) <= probe_steps.MAX_SEQUENCES
