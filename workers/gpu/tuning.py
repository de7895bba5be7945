"""Chooses a GPU's kernels at start-up: a way is used if it is right here, and faster."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from warmfleet.core.errors import ModelError
from warmfleet.workers.gpu import checks, flash_calls, graphs, linear, probe_steps
from warmfleet.workers.gpu.compared_step import ComparedStep, MadeUpStep, MixersStep
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.fla import LinearAttentionLibrary
from warmfleet.workers.gpu.flash import (
    FlashAttention2,
    FlashAttention4,
    FlashLibrary,
    model_refusal,
)
from warmfleet.workers.gpu.kernels import GpuKernels, StepBounds, Tuning
from warmfleet.workers.gpu.probe_steps import FEW_TOKENS, LONG_CHUNKS, MANY_TOKENS, Shape, plan_of
from warmfleet.workers.gpu.products import TORCH_WAYS, Way, tokens_that_fill
from warmfleet.workers.gpu.proof import Proof
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.probes import PROBED_POSITIONS
from warmfleet.workers.runner.startup import Deviation, RankSetup, SelfCheck
from warmfleet.workers.torch.model import TorchModel
from warmfleet.workers.torch.reference import DeviceState
from warmfleet.workers.torch.runner import new_state

_PLAIN_TORCH = "the model runs in plain torch, which is many times slower"
_NO_START = "the worker does not start"
_TIMED_DECODING: Shape = [(1, 0, 512)] * 4
_TIMED_CHUNK = 2048
_TIMED_PREFILL: Shape = [(_TIMED_CHUNK, 0, PROBED_POSITIONS)]
_TIMED_SHARERS = 256
_RAGGED_ROWS = 37
# Tokens in the steps that check the full pool. Only the second has a chunk that libraries take.
_FULL_POOL_SIZES = (200, 1200)

_Trial: TypeAlias = tuple[type[ComparedStep], Shape]  # a step, and how much of it to compare


def _trials(kind: type[ComparedStep], *shapes: Shape) -> list[_Trial]:
    return [(kind, shape) for shape in shapes]


class Tuner:
    """Checks and times the ways to run one rank's model, and leaves `kernels` set to the best.

    `choose` comes first, on a small pool of its own. The rest need the worker's real pool.
    """

    _WITHOUT_KERNELS = _PLAIN_TORCH

    def __init__(
        self, setup: RankSetup, check: SelfCheck, gpu: Gpu, model: TorchModel, info: RunnerInfo
    ) -> None:
        self._setup, self._check = setup, check
        max_tokens = info.max_num_batched_tokens
        self._bounds = StepBounds(
            info.spec.block_size,
            max(max_tokens, probe_steps.MAX_TOKENS),
            max(min(setup.options.max_num_seqs, max_tokens), probe_steps.MAX_SEQUENCES),
            model.max_positions,
        )
        self.kernels = GpuKernels(model, gpu, self._bounds, setup.options.exact)
        self._graph_sizes: list[int] = []
        # transformers' modules and expert parallelism wait for the device, which a graph cannot.
        if not (setup.options.enforce_eager or model.config.is_traced or setup.expert_peers):
            own = graphs.graph_sizes(model.config, gpu.num_processors, max_tokens)
            self._graph_sizes = min(setup.links.share(own), key=len)  # Ranks replay together.
        self._has_long_steps = max_tokens > _TIMED_CHUNK

        window = info.spec.groups.window
        self._whole_steps = [FEW_TOKENS, MANY_TOKENS]
        if window > 128:
            self._whole_steps.append(probe_steps.past_window(window))
        context = min(probe_steps.LONG_CONTEXT, max(setup.max_model_len, 512))
        self._long_steps = [
            probe_steps.sharing_a_prefix(min(size, self._bounds.max_tokens), context)
            for size in _FULL_POOL_SIZES
        ]
        num_sharers = min(_TIMED_SHARERS, self._bounds.max_num_seqs)
        self._timed_sharing = [(1, context - 64, context)] * num_sharers
        shapes = [*self._whole_steps, *self._tile_steps(linear.TILE_ROWS), _TIMED_DECODING]
        if self._has_long_steps:
            shapes += [LONG_CHUNKS, _TIMED_PREFILL, self._timed_sharing]
        self._info = replace(info, num_blocks=self._blocks_for(shapes, info))

    def choose(self) -> bool:
        """Returns whether the kernels can be used at all."""
        kernels, check = self.kernels, self._check
        state = new_state(kernels.model, self._info, 1)
        every_tile = _trials(MadeUpStep, *self._tile_steps(linear.TILE_ROWS))
        every_kernel = _trials(ComparedStep, *self._whole_steps) + every_tile
        for way in TORCH_WAYS:
            if check.agree(way not in kernels.torch_ways()):
                continue
            measure = functools.partial(self._deviation, state, every_tile, way)
            if not check.passes(way.value, measure, "our own kernel multiplies"):
                refused = kernels.tuning.refused_ways | {way}
                kernels.tuning = replace(kernels.tuning, refused_ways=refused)
        measure = functools.partial(self._deviation, state, every_kernel)
        if not check.passes("Triton kernels", measure, _PLAIN_TORCH):
            return False
        measure = functools.partial(checks.sampler_deviation, kernels, self._info)
        if not check.passes("fused sampler", measure, "sampling runs in plain torch"):
            kernels.tuning = replace(kernels.tuning, fused_sampler=False)

        thin = replace(kernels.tuning, thin_products=True)
        thin_tiles = _trials(MadeUpStep, *self._tile_steps([linear.THIN_ROWS]))
        trials = [(ComparedStep, FEW_TOKENS), *thin_tiles]
        self._try("thin products", thin, state, trials, _TIMED_DECODING)
        if check.agree(kernels.gpu.capability >= (9, 0)):
            early = replace(kernels.tuning, early_launches=True)
            self._try("early launches", early, state, every_kernel, _TIMED_DECODING)
        if self._has_long_steps:
            self._try_libraries(state)
        return True

    def graph_bytes(self, state: DeviceState) -> int:
        """Returns the memory to set aside for graphs, which need the real pool to be captured."""
        if not self._graph_sizes:
            return 0
        temporaries = self.kernels.graph_bytes(self._graph_sizes[-1], state)
        return temporaries + graphs.BYTES_EACH * len(self.kernels.forms(self._graph_sizes))

    def fit_to(self, num_blocks: int) -> int:
        """Drops the graphs of steps that such a pool cannot hold. Returns the blocks to allocate.

        That is more only for a pool too small for the checks.
        """
        most = max(graphs.ALWAYS_UP_TO, num_blocks * self._bounds.block_size)
        self._graph_sizes = [size for size in self._graph_sizes if size <= most]
        shapes = map(checks.shape_for, self.kernels.forms(self._graph_sizes))
        return max(num_blocks, self._blocks_for([*self._long_steps, *shapes], self._info))

    def check_full_pool(self, state: DeviceState) -> bool:
        """Checks long contexts in the pool's last blocks. Returns whether our kernels passed.

        Only here are offsets large enough to overflow 32 bits.
        """
        kernels, chosen = self.kernels, self.kernels.tuning
        trials = _trials(MixersStep, *self._long_steps)
        measure = functools.partial(self._deviation, state, trials[:1])
        kernels.tuning = chosen.without_libraries()
        if not self._check.passes("the full pool", measure, self._WITHOUT_KERNELS):
            return False
        if chosen.library_names():
            kernels.tuning = chosen
            measure = functools.partial(self._deviation, state, trials)
            if not self._check.passes("libraries, full pool", measure, "they are not used"):
                kernels.tuning = chosen.without_libraries()
        return True

    def add_graphs(self, state: DeviceState) -> bool:
        """Captures the graphs, and returns whether they passed their check and are in use."""
        if not self._graph_sizes:
            return False
        kernels, info = self.kernels, replace(self._info, num_blocks=len(state.pool))
        self._setup.links.on_leaving(kernels.drop_graphs)  # NCCL's abort would wait for them.
        measure = functools.partial(checks.graph_deviation, kernels, info, self._graph_sizes, state)
        passed = self._check.passes(
            "CUDA graphs", measure, "they are not used", has_collectives=True
        )
        if not passed:
            kernels.drop_graphs()
        return passed

    def _tile_steps(self, tiles: Sequence[int]) -> list[Shape]:
        """Returns steps that fill each of these tiles. The largest gets a second, ragged one."""
        sizes = {rows + _RAGGED_ROWS * (rows == linear.TILE_ROWS[-1]) for rows in tiles}
        for layer in self.kernels.model.experts_layers:
            sizes |= {max(1, tokens_that_fill(layer, rows)) for rows in tiles}
        sizes = {min(size, self._bounds.max_tokens, graphs.SIZES[-1]) for size in sizes}
        return [probe_steps.of_size(size) for size in sorted(sizes)]

    def _try_libraries(self, state: DeviceState) -> None:
        kernels, model, info = self.kernels, self.kernels.model, self._info
        trials = _trials(MixersStep, LONG_CHUNKS)
        for kind in (FlashAttention4, FlashAttention2):
            library = kind(info.max_num_batched_tokens, self._bounds.max_len)
            refusal = model_refusal(model)
            if kernels.flash_kind and not refusal:
                sizes = kernels.flash_kind.shape.head_size, info.spec.block_size
                refusal = library.load(*sizes, model.dtype, kernels.gpu.capability[0])
            if self._check.allows(library.name, refusal):
                self._try_flash(library, state)
        if shape := next(iter(model.config.delta_nets.values()), None):
            fla = LinearAttentionLibrary()
            if self._check.allows(fla.name, fla.load(shape, model.dtype)):
                tuning = replace(kernels.tuning, fla=fla)
                self._try(fla.name, tuning, state, trials, _TIMED_PREFILL, has_graph=False)

    def _try_flash(self, library: FlashLibrary, state: DeviceState) -> None:
        kernels, max_blocks = self.kernels, self._bounds.max_blocks
        assert kernels.flash_kind is not None
        chunks = flash_calls.LongChunks(library, kernels.gpu, max_blocks)
        tuning = replace(kernels.tuning, flash_chunks=chunks)
        self._try(chunks.name, tuning, state, _trials(MixersStep, LONG_CHUNKS), _TIMED_PREFILL)

        builder = kernels.flash_kind.inputs
        prefixes = flash_calls.SharedPrefixes(library, kernels.gpu, max_blocks, builder)
        num_pairs = sum(shared for _, shared, _ in self._timed_sharing)
        is_too_small = num_pairs < flash_calls.MIN_PREFIX_PAIRS
        refusal = "--max-num-seqs and --max-model-len leave it too little to do"
        if self._check.allows(prefixes.name, refusal if is_too_small else None):
            tuning = replace(kernels.tuning, flash_prefixes=prefixes)
            trials = _trials(MixersStep, self._timed_sharing)
            self._try(prefixes.name, tuning, state, trials, self._timed_sharing)

    def _deviation(
        self, state: DeviceState, trials: Sequence[_Trial], way: Way | None = None
    ) -> Deviation:
        kernels, info = self.kernels, replace(self._info, num_blocks=len(state.pool))
        tuning, peers = kernels.tuning, kernels.model.peers
        kernels.tuning = replace(tuning, min_prefix_pairs=0)
        kernels.model.peers = None  # so that no rank waits in a collective for one that has failed
        try:
            steps = [(kind, plan_of(info, shape, has_own_blocks=True)) for kind, shape in trials]
            return checks.kernel_deviation(kernels, state, steps, way)
        finally:
            kernels.tuning, kernels.model.peers = tuning, peers

    def _try(
        self,
        name: str,
        tuning: Tuning,
        state: DeviceState,
        trials: Sequence[_Trial],
        timed: Shape,
        has_graph: bool = True,
    ) -> None:
        """Keeps `tuning` if it is right, and runs the step `timed` faster than the present one."""
        kernels, before = self.kernels, self.kernels.tuning

        def time_both() -> tuple[float, float]:
            with_s = self._seconds(tuning, timed, state, has_graph)
            return with_s, self._seconds(before, timed, state, has_graph)

        kernels.tuning = tuning
        measure = functools.partial(self._deviation, state, trials)
        is_right = self._check.passes(name, measure, "that is not used")
        kernels.tuning = tuning if is_right and self._check.is_faster(time_both) else before

    def _seconds(self, tuning: Tuning, shape: Shape, state: DeviceState, has_graph: bool) -> float:
        kernels, plan = self.kernels, plan_of(self._info, shape)
        kernels.tuning, wanted = tuning, plan.wanted_rows()

        def step() -> None:
            kernels.project(kernels.model.head, kernels.forward(plan, wanted, state))

        try:
            if has_graph and self._graph_sizes:  # Or else Python's launches would be timed.
                kernels.capture([len(plan.token_ids)], state)
            with kernels.gpu.stepping():
                return kernels.gpu.seconds(step)
        finally:
            kernels.drop_graphs()

    @staticmethod
    def _blocks_for(shapes: Sequence[Shape], info: RunnerInfo) -> int:
        return max(probe_steps.blocks_for(shape, info.spec) for shape in shapes)


class ExactTuner(Tuner):
    """Checks the kernels of `--exact`, and proves that they are. It raises `ModelError` if not.

    It times nothing, since a choice by time could give two workers of one kind different bits.
    """

    _WITHOUT_KERNELS = _NO_START

    def __init__(
        self, setup: RankSetup, check: SelfCheck, gpu: Gpu, model: TorchModel, info: RunnerInfo
    ) -> None:
        super().__init__(setup, check, gpu, model, info)
        steps = [*self._tile_steps(linear.TILE_ROWS), self._long_steps[-1]]
        sizes = sorted({sum(num_tokens for num_tokens, _, _ in step) for step in steps})
        # Half of the positions are left for the longest chunk.
        context_len = min(max(setup.max_model_len, 512), PROBED_POSITIONS // 2)
        self._proof = Proof(info.spec, context_len, sizes)
        assert self._proof.max_position <= model.max_positions
        num_blocks = max(self._info.num_blocks, self._proof.num_blocks)
        self._info = replace(self._info, num_blocks=num_blocks)

    def choose(self) -> bool:
        """Checks and proves the kernels, and returns True."""
        kernels = self.kernels
        state = new_state(kernels.model, self._info, 1)
        trials = _trials(ComparedStep, *self._whole_steps)
        trials += _trials(MadeUpStep, *self._tile_steps(linear.TILE_ROWS))
        measure = functools.partial(self._deviation, state, trials)
        self._require(self._check.passes("Triton kernels", measure, _NO_START))
        measure = functools.partial(checks.sampler_deviation, kernels, self._info)
        self._require(self._check.passes("fused sampler", measure, _NO_START))

        # Tiles of different sizes use different instructions, and NVIDIA does not promise that
        # those round alike. If they do, the middle tile alone gives the same bits, only slower.
        if not self._proves("equal bits in all tiles", state, "all products take one tile"):
            kernels.tuning = replace(kernels.tuning, has_one_tile=True)
            self._require(self._proves("equal bits in one tile", state, _NO_START))
        return True

    def fit_to(self, num_blocks: int) -> int:
        return max(super().fit_to(num_blocks), self._proof.num_blocks)

    def check_full_pool(self, state: DeviceState) -> bool:
        self._require(super().check_full_pool(state))
        return True

    def add_graphs(self, state: DeviceState) -> bool:
        """Captures the graphs, and then proves the steps as they will run, over all ranks."""
        has_graphs = super().add_graphs(state)
        self._require(self._proves("equal bits as served", state, _NO_START))
        return has_graphs

    def _proves(self, name: str, state: DeviceState, fallback: str) -> bool:
        find = functools.partial(self._proof.find_inequality, self.kernels, self._info, state)
        return self._check.proves(name, find, fallback)

    def _require(self, has_passed: bool) -> None:
        """Raises unless the last check has passed. Nothing can stand in for an exact kernel."""
        if not has_passed:
            check = self._check.checks[-1]
            raise ModelError(
                f"{self.kernels.gpu.name} cannot run with --exact, since the start-up check of "
                f"{check.name} failed: {check.detail}."
            )
