"""Mamba-2 and the short convolution in the GPU's kernels, against plain torch and transformers."""

from dataclasses import replace

import pytest
import torch

from support.families import family_folder, write_family
from support.stepping import (
    assert_scores_like_transformers,
    plan_of,
    random_prompts,
    score_in_chunks,
    tables_for,
)
from support.sweeps import sweep
from support.torch_runners import fused_runner
from warmfleet.workers.gpu import mamba
from warmfleet.workers.gpu.compared_step import MixersStep
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.gpu.launch import Launcher


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nemotron-3", "granite-4-h", "lfm2"])
def test_one_graph_serves_runs_and_single_tokens(gpu, name, monkeypatch):
    folder = family_folder(name)
    runner = fused_runner(gpu, folder, graphs=[24], thin_products=False)
    monkeypatch.delattr(GpuKernels, "begin")  # so that no step can run without a graph
    assert_scores_like_transformers(runner, folder, random_prompts(23, 4), sizes=(19, 1, 3))


@pytest.mark.slow
def test_exact_kernels_give_the_same_bits_in_any_chunks(gpu, tmp_path):
    keys = {"hybrid_override_pattern": "M*", "num_hidden_layers": 2}
    runner = fused_runner(gpu, write_family(tmp_path, "nemotron-3", **keys), exact=True)
    prompt, other = random_prompts(8, 3)
    (alone,) = score_in_chunks(runner, [prompt], sizes=(7,))
    assert score_in_chunks(runner, [prompt, other], sizes=(5, 1, 1))[0] == alone


@sweep(("name", "forgets"), [("granite-4-h", False), ("lfm2", False), ("granite-4-h", True)])
def test_the_start_up_check_compares_results_and_states(gpu, name, forgets, monkeypatch):
    runner = fused_runner(gpu, family_folder(name), torch.bfloat16)
    if forgets:  # A planted fault: the scan writes its states to a copy of the pool.
        scan = mamba.Mamba2Kind._scan

        def scan_on_a_copy(self, step, *rest):
            state = replace(step.state, state_rows=step.state.state_rows.clone())
            return scan(self, step._replace(state=state), *rest)

        monkeypatch.setattr(mamba.Mamba2Kind, "_scan", scan_on_a_copy)
    prompts = random_prompts(18, 1)
    plan = plan_of(runner.info, prompts, [0, 0], tables_for(runner.info, prompts, 0))
    step = MixersStep(runner.kernels, plan, runner.state)
    layer = runner.kernels.model.mixer_layers[0]
    width = runner.kernels.model.projections[0].weight.num_outputs
    with torch.inference_mode():
        step.run_mixer(layer, torch.zeros(19, width, dtype=torch.bfloat16, device=gpu.where))
    failed = [each.place for each in step.comparisons if not each.error <= each.limit]
    assert any("recurrent state" in each.place for each in step.comparisons)
    assert bool(failed) == forgets and all("recurrent state" in place for place in failed)


def test_ranks_that_share_a_group_norm_it_as_one_rank_does(gpu):
    whole = fused_runner(gpu, family_folder("granite-4-h")).kernels.model.mixer_layers[0]
    x = torch.randn(5, whole.shape.inner_size, generator=torch.Generator().manual_seed(0))
    x = x.to(gpu.where)
    own, others = x.chunk(2, 1)
    half = replace(
        whole,
        norm=replace(whole.norm, is_split=True),
        gains=whole.gains.chunk(2)[0],
        sum_over_ranks=lambda table: table.add_(others.square().sum(1)),
    )
    found = mamba._normalized(Launcher(), half, own.contiguous(), torch.float32)
    torch.testing.assert_close(found, whole._normalize(x).chunk(2, 1)[0])
