"""Compares each fast path on a GPU with a plain one, on the model's own weights and shapes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from warmfleet.workers.gpu import probe_steps
from warmfleet.workers.gpu.compared_step import (
    ComparedStep,
    Comparison,
    loose_limits,
    row_error,
)
from warmfleet.workers.gpu.graphs import StepForm
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.gpu.probe_steps import fill, plan_of
from warmfleet.workers.gpu.products import Way
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.plan import LogitEdits, LogitRules, StepPlan, TokenMasks
from warmfleet.workers.runner.probes import with_adapters
from warmfleet.workers.runner.startup import Deviation
from warmfleet.workers.torch.reference import DeviceState, PlainKernels
from warmfleet.workers.torch.runner import LOGIT_ROWS

_SAMPLER_LIMIT = 1e-3


def kernel_deviation(
    kernels: GpuKernels,
    state: DeviceState,
    steps: Sequence[tuple[type[ComparedStep], StepPlan]],
    way: Way | None = None,
) -> Deviation:
    """Compares each plan by its kind of step, and returns the worst of all operations.

    With a `way`, only the products that take it count.
    """
    model, comparisons = kernels.model, []
    with kernels.gpu.stepping():
        if model.adapters:
            model.adapters.make_up()
            steps = [*steps, *((kind, _with_adapters(kernels, plan)) for kind, plan in steps)]
        for kind, plan in steps:
            fill(state, plan)
            step = kind(kernels, plan, state)
            step.project(model.head, model.forward(step)[:LOGIT_ROWS])
            comparisons += step.comparisons
        return worst([each for each in comparisons if way in (None, each.way)])


def sampler_deviation(kernels: GpuKernels, info: RunnerInfo) -> Deviation:
    """The error is 1 if a token differs, and else the largest between log-probabilities."""
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 9, 0.9, 0), (1.5, 0, 0.7, 0.01)]
    count, vocab_size, rng = len(settings), info.vocab_size, np.random.default_rng(0)
    temperatures, top_ks, top_ps, min_ps = np.array(settings, np.float32).T
    plan = replace(
        plan_of(info, [(1, 0, 1)] * count).sampling,
        temperatures=temperatures,
        top_ks=top_ks.astype(np.int32),
        top_ps=top_ps,
        min_ps=min_ps,
        seeds=rng.integers(0, 2**64, count, np.uint64),
    )
    rows = np.arange(count, dtype=np.int32)
    rules = LogitRules(
        LogitEdits(
            rows, rows, np.full(count, 1.5, np.float32), np.array([50, 0, 3, 3], np.float32)
        ),
        TokenMasks(
            rows[1:], rng.integers(-(2**31), 2**31, (count - 1, -(-vocab_size // 32)), np.int32)
        ),
    )
    places = "the tokens", "their log-probabilities", "the best tokens", "their log-probabilities"
    with kernels.gpu.stepping():
        (wide,) = kernels.gpu.upload(rng.normal(0, 3, (count, vocab_size)).astype(np.float32))
        logits, outcomes = wide.to(kernels.model.dtype), []
        for each in (kernels, PlainKernels(kernels.model, kernels.gpu)):
            tokens = wide.new_zeros((2, count), dtype=torch.int32)
            each.sample(logits, plan, LogitRules(), tokens[0])
            each.sample(logits, plan, rules, tokens[1])
            outcomes.append([tokens, *each.score(logits, tokens[0], 3)])
        return worst(
            [
                Comparison((ours - plain).abs().max().float().clamp(max=1), _SAMPLER_LIMIT, place)
                for place, ours, plain in zip(places, *outcomes, strict=True)
            ]
        )


def graph_deviation(
    kernels: GpuKernels, info: RunnerInfo, sizes: Sequence[int], state: DeviceState
) -> Deviation:
    """Captures the graphs, and leaves them in use.

    Each then runs a step unlike the one that it was captured with, which is compared with the same
    step without a graph.
    """
    tuning, limit = kernels.tuning, loose_limits(kernels.model.dtype).ordinary

    def run(form: StepForm) -> Tensor:
        plan = plan_of(info, shape_for(form))
        if form.has_adapters:
            plan = _with_adapters(kernels, plan)
        kernels.tuning = replace(tuning, min_prefix_pairs=0) if form.has_flash_prefixes else tuning
        # With all rows wanted, both ways round alike, and so choose the same experts.
        rows = np.arange(form.size, dtype=np.int32)
        try:
            with kernels.gpu.stepping():
                fill(state, plan)
                (wanted,) = kernels.gpu.upload(plan.wanted_rows())
                return kernels.forward(plan, rows, state)[wanted]
        finally:
            kernels.tuning = tuning

    kernels.drop_graphs()
    expected = {form: run(form) for form in kernels.forms(sizes)}
    kernels.capture(sizes, state)
    return worst(
        [
            Comparison(row_error(run(form), rows), limit, f"the graph of {form.size:,} tokens")
            for form, rows in expected.items()
        ]
    )


def shape_for(form: StepForm) -> probe_steps.Shape:
    """Returns a step that the graph of this form serves."""
    if form.has_flash_prefixes:
        return probe_steps.sharing_a_prefix(form.size, 400)
    return probe_steps.of_size(form.size)


def worst(comparisons: Sequence[Comparison]) -> Deviation:
    """Waits for the device, and returns the error that is furthest towards or past its limit."""
    if not comparisons:  # Only another rank has such operations.
        return Deviation(0.0, 1.0)
    errors = torch.stack([each.error for each in comparisons]).tolist()
    return Deviation.worst(
        Deviation(error, each.limit, each.place)
        for error, each in zip(errors, comparisons, strict=True)
    )


def _with_adapters(kernels: GpuKernels, plan: StepPlan) -> StepPlan:
    assert kernels.model.adapter_room is not None
    return with_adapters(plan, kernels.model.adapter_room.num_slots)
