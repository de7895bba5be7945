"""Chooses a GPU's kernels at start-up: a way is used if it is right here, and faster."""

import functools
from dataclasses import replace

from warmfleet.workers.gpu import checks
from warmfleet.workers.gpu.checks import FEW_TOKENS, MANY_TOKENS, Shape, plan_of
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.fla import LinearAttentionLibrary
from warmfleet.workers.gpu.flash import FlashAttention2, FlashAttention4, model_refusal
from warmfleet.workers.gpu.kernels import GpuKernels, StepBounds, Tuning, graph_sizes
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.probes import PROBED_POSITIONS
from warmfleet.workers.runner.reference import DeviceState
from warmfleet.workers.runner.startup import RankSetup, SelfCheck
from warmfleet.workers.runner.torch_model import TorchModel
from warmfleet.workers.runner.torch_runner import new_state

LONG_CHUNKS: Shape = [(1, 0, 70), (1030, 0, 1100), (100, 0, 100)]
_TIMED_DECODING: Shape = [(1, 0, 512)] * 4
_TIMED_PREFILL: Shape = [(2048, 0, PROBED_POSITIONS)]


class Tuner:
    def __init__(
        self, setup: RankSetup, check: SelfCheck, gpu: Gpu, model: TorchModel, info: RunnerInfo
    ) -> None:
        self._setup, self._check, self._info = setup, check, info
        self._tolerance = checks.tolerance(model.dtype)
        max_tokens = info.max_num_batched_tokens
        bounds = StepBounds(
            info.spec.block_size,
            max(max_tokens, checks.MAX_TOKENS),
            max(min(setup.options.max_num_seqs, max_tokens), checks.MAX_SEQUENCES),
            model.max_positions,
        )
        self.kernels = GpuKernels(model, gpu, bounds)
        # transformers' modules may wait for the device, which a graph cannot.
        is_eager = setup.options.enforce_eager or model.config.is_traced
        self._graph_sizes = [] if is_eager else graph_sizes(max_tokens)

    @property
    def least_blocks(self) -> int:
        """That the pool needs for `add_graphs`."""
        shapes = map(checks.graph_shape, self._graph_sizes)
        return max((checks.blocks_for(shape, self._info.spec) for shape in shapes), default=0)

    def choose(self) -> bool:
        """Returns whether the kernels can be used at all. The model must have no peers yet, so
        that no rank waits in a collective for one that has failed.
        """
        kernels, info, check = self.kernels, self._info, self._check
        has_long_steps = info.max_num_batched_tokens > _TIMED_PREFILL[0][0]
        window = info.spec.groups.window
        checked = [FEW_TOKENS, MANY_TOKENS, *[checks.past_window(window)] * (window > 128)]
        shapes = [*checked, _TIMED_DECODING, *[LONG_CHUNKS, _TIMED_PREFILL] * has_long_steps]
        num_blocks = max(checks.blocks_for(shape, info.spec) for shape in shapes)
        state = new_state(kernels.model, replace(info, num_blocks=num_blocks), 1)

        slowly = "the model runs in plain torch, which is many times slower"
        if not self._is_right("Triton kernels", state, checked, slowly):
            return False
        measure = functools.partial(checks.sampler_error, kernels, info)
        if not check.passes(
            "fused sampler", measure, checks.SAMPLER_TOLERANCE, "sampling runs in plain torch"
        ):
            kernels.tuning = replace(kernels.tuning, fused_sampler=False)
        self._try(
            "thin products",
            replace(kernels.tuning, thin_products=True),
            state,
            [FEW_TOKENS],
            _TIMED_DECODING,
        )
        if check.agree(kernels.gpu.capability >= (9, 0)):
            early = replace(kernels.tuning, early_launches=True)
            self._try("early launches", early, state, [FEW_TOKENS, MANY_TOKENS], _TIMED_DECODING)
        if has_long_steps:
            self._try_libraries(state)
        return True

    def add_graphs(self, state: DeviceState) -> bool:
        if not self._graph_sizes:
            return False
        kernels = self.kernels
        self._setup.links.on_leaving(kernels.drop_graphs)  # NCCL's abort would wait for them.
        measure = functools.partial(
            checks.graph_error, kernels, self._info, self._graph_sizes, state
        )
        if not (
            passed := self._check.passes(
                "CUDA graphs", measure, self._tolerance, "they are not used", has_collectives=True
            )
        ):
            kernels.drop_graphs()
        return passed

    def _try_libraries(self, state: DeviceState) -> None:
        kernels, model, info = self.kernels, self.kernels.model, self._info
        for kind in (FlashAttention4, FlashAttention2):
            flash = kind(info.max_num_batched_tokens, kernels.bounds.max_len)
            sizes = [each.shape.head_size for each in kernels.kinds if not each.shape.window]
            refusal = model_refusal(model) or flash.load(
                max(sizes), info.spec.block_size, model.dtype, kernels.gpu.capability[0]
            )
            if self._check.allows(flash.name, refusal):
                tuning = replace(kernels.tuning, flash=flash)
                self._try(flash.name, tuning, state, [LONG_CHUNKS], _TIMED_PREFILL)
        if shape := next(iter(model.config.delta_nets.values()), None):
            fla = LinearAttentionLibrary()
            if self._check.allows(fla.name, fla.load(shape, model.dtype)):
                tuning = replace(kernels.tuning, fla=fla)
                self._try(fla.name, tuning, state, [LONG_CHUNKS], _TIMED_PREFILL)

    def _is_right(self, name: str, state: DeviceState, shapes: list[Shape], otherwise: str) -> bool:
        def measure() -> float:
            return checks.kernel_error(
                self.kernels, [plan_of(self._info, shape) for shape in shapes], state
            )

        return self._check.passes(name, measure, self._tolerance, otherwise)

    def _try(
        self, name: str, tuning: Tuning, state: DeviceState, checked: list[Shape], timed: Shape
    ) -> None:
        kernels, before = self.kernels, self.kernels.tuning
        kernels.tuning = tuning
        is_kept = self._is_right(
            name, state, checked, "that is not used"
        ) and self._check.is_faster(
            lambda: (self._seconds(tuning, timed, state), self._seconds(before, timed, state))
        )
        kernels.tuning = tuning if is_kept else before

    def _seconds(self, tuning: Tuning, shape: Shape, state: DeviceState) -> float:
        kernels, plan = self.kernels, plan_of(self._info, shape)
        kernels.tuning, wanted = tuning, plan.wanted_rows()
        try:
            if self._graph_sizes and shape is _TIMED_DECODING:
                kernels.capture([len(plan.token_ids)], state)
            with kernels.gpu.stepping():
                return kernels.gpu.seconds(
                    lambda: kernels.project(
                        kernels.model.head, kernels.forward(plan, wanted, state)
                    )
                )
        finally:
            kernels.drop_graphs()
