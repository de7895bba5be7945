"""The start-up checks pass on right kernels and find wrong ones; and a started worker at work."""

import dataclasses

import numpy as np
import pytest
import torch

from support.attention import step_info
from support.engines import Driver
from support.families import edit_config, write_family
from support.gpu_doubles import note_kernel_forms
from support.stepping import random_prompts, small_options
from support.torch_runners import fused_runner
from warmfleet.workers.gpu import checks, rowwise
from warmfleet.workers.gpu.attention import PagedAttention
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.gpu.sampler import GpuSampler
from warmfleet.workers.runner.build import MachineShare, build_runner, start_runner


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    write_family(folder, "tied")
    edit_config(folder, num_hidden_layers=1)
    return str(folder)


def test_a_started_worker_gives_the_cpus_answers_and_compiles_nothing_more(gpu, model, monkeypatch):
    """With forks, chunks, cached prompts, penalties and scores, as the scheduler plans them."""
    forms = note_kernel_forms(monkeypatch)
    options = small_options(
        model, device="cuda", max_num_batched_tokens=24, max_num_seqs=4, num_blocks=9
    )
    monkeypatch.setattr("warmfleet.workers.gpu.kernels._GRAPH_SIZES", (1, 8))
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


def without_merges(attend):
    return lambda self, launch, words, counts, *rest: attend(
        self, launch, words, (*counts[:2], 0), *rest
    )


def storing_nothing(rotate):
    return lambda *args: rotate(*args[:-1], args[-1].clone())


def forgetting_the_residual(project):
    return lambda self, projection, x, onto=None, rows=0: project(self, projection, x)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (PagedAttention, "__call__", without_merges),
        (rowwise, "rotate_and_store", storing_nothing),
        (GpuKernels, "project", forgetting_the_residual),
    ],
)
def test_a_wrong_operation_is_found(gpu, model, monkeypatch, owner, name, fault):
    runner = fused_runner(gpu, model, torch.float16)
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    error = checks.kernel_error(
        runner.kernels, [checks.plan_of(runner.info, checks.FEW_TOKENS)], runner.state
    )
    assert not error <= checks.tolerance(torch.float16)


def test_a_sampler_with_other_noise_is_found(gpu, model, monkeypatch):
    def reseeded(self, logits, plan, *rest):
        sample(self, logits, dataclasses.replace(plan, seeds=plan.seeds + 1), *rest)

    runner, sample = fused_runner(gpu, model), GpuSampler.sample
    monkeypatch.setattr(GpuSampler, "sample", reseeded)
    assert checks.sampler_error(runner.kernels, runner.info) > checks.SAMPLER_TOLERANCE


def test_a_graph_that_misses_its_new_inputs_is_found(gpu, model, monkeypatch):
    def capture_on_other_inputs(self, *args):
        capture(self, *args)
        self.kinds[0].words = self.words.clone()

    runner, capture = fused_runner(gpu, model), GpuKernels.capture
    monkeypatch.setattr(GpuKernels, "capture", capture_on_other_inputs)
    error = checks.graph_error(runner.kernels, runner.info, [4], runner.state)
    assert not error <= checks.tolerance(torch.bfloat16)


@pytest.mark.parametrize("block_size", [1, 16, 256])
def test_a_made_up_step_writes_each_slot_once_within_the_blocks_that_it_asks_for(block_size):
    info = step_info(block_size)
    for shape in (checks.FEW_TOKENS, checks.MANY_TOKENS, *map(checks.graph_shape, (1, 3, 4, 2048))):
        plan = checks.plan_of(info, shape)
        assert len(set(plan.kv_slots)) == len(plan.token_ids) == sum(new for new, _, _ in shape)
        assert plan.block_tables.max() < checks.blocks_for(shape, info.spec)
