"""Gives a prediction head the kernels that its model runs on."""

import numpy as np

from warmfleet.workers.gpu import linear
from warmfleet.workers.gpu.kernels import GpuKernels, GpuStep
from warmfleet.workers.gpu.products import tokens_that_fill
from warmfleet.workers.runner.base import Runner, run_step
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.runner.probes import draft_pass, probe_step, with_head_plan
from warmfleet.workers.torch.head import TorchHeadModel
from warmfleet.workers.torch.reference import DeviceState


class HeadKernels(GpuKernels):
    """Runs a head with its model's tuning, but with no graphs, and no library's attention."""

    def __init__(self, head: TorchHeadModel, of_model: GpuKernels) -> None:
        super().__init__(head, of_model.gpu, of_model.bounds, of_model.is_exact)
        self.tuning = of_model.tuning.without_libraries()
        self._sampler = of_model._sampler  # whose lists take hundreds of MB
        self._is_compiling = False

    def begin(self, plan: StepPlan, state: DeviceState) -> GpuStep:
        step = super().begin(plan, state)
        if not plan.is_draft:  # Only its keys and values are wanted, so no program attends.
            for kind in self.kinds:
                step.counts[kind] = (0,) * len(step.counts[kind])
        elif self._is_compiling:
            step.launch_every_kernel()
        return step

    def compile(self, runner: Runner, max_num_seqs: int) -> None:
        """Launches each kernel in each of its tiles, so that no request waits for a compilation.

        The model's checks have not done that, since a product's kernel has its widths built in.
        """
        info = runner.info
        most_tokens = info.max_num_batched_tokens
        # The product that takes in several streams has a row for each.
        num_streams = max(1, self.model.config.num_streams)
        sizes = {*linear.TILE_ROWS, *(max(1, rows // num_streams) for rows in linear.TILE_ROWS)}
        for size in sorted({min(size, most_tokens) for size in sizes}):
            tables = np.zeros((1, -(-size // info.spec.block_size)), np.int32)
            run_step(runner, with_head_plan(probe_step(info, [size], [size], tables)))

        sizes = {1, *linear.TILE_ROWS}
        for layer in self.model.experts_layers:
            sizes |= {max(1, tokens_that_fill(layer, rows)) for rows in linear.TILE_ROWS}
        self._is_compiling = True
        for size in sorted({min(size, most_tokens, max_num_seqs) for size in sizes}):
            run_step(runner, draft_pass(info, size))
        self._is_compiling = False
