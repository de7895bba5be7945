"""Decides which kernel multiplies each matrix, and puts the norm and the gate around it.

torch's own kernel comes first wherever it has one, since others run it every day. Ours takes what
is left: 4-bit weights, experts with biases, and GPUs that torch's kernels are not built for. It
also takes thin products, of a few rows, where start-up has found it faster.

With `--exact` ours takes them all, since torch's kernels choose their order of adding by the number
of rows. Ours then adds up each output from its first input to its last, in every tile.
"""

import enum
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.workers.gpu import experts, fp8, linear, rowwise
from warmfleet.workers.gpu.device import Gpu
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.torch import reference
from warmfleet.workers.torch.ops import ExpertsLayer, Projection, SharedExpert, gates_and_ups

_GROUPED_ALIGNMENT = 8  # items: TMA copies rows of a multiple of 16 bytes
_MAX_GROUPS = 1023  # grouped_mm sets them up with one block of threads


class Way(enum.Enum):
    """What carries a product out."""

    CUBLAS = "cuBLAS"
    SCALED_MM = "torch's scaled_mm"
    GROUPED_MM = "torch's grouped_mm"
    TRITON = "our kernel"


TORCH_WAYS = (Way.SCALED_MM, Way.GROUPED_MM)  # Each has a check, and our kernel behind it.


@dataclass(frozen=True, slots=True)
class GpuProducts:
    """A step's products, with what start-up has allowed."""

    gpu: Gpu
    kernel: linear.ProductKernel
    launch: Launcher
    dtype: torch.dtype
    refused: frozenset[Way] = frozenset()  # torch's kernels that failed their check here
    thin_is_ours: bool = False
    has_one_tile: bool = False  # for a GPU on which tiles of other sizes round otherwise

    def way(self, projection: Projection, num_rows: int) -> Way:
        """Picks the way for a dense product of so many rows."""
        weight = projection.weight
        if self.launch.is_exact:
            return Way.TRITON
        if self.thin_is_ours and num_rows <= linear.THIN_ROWS:
            return Way.TRITON
        if weight.scales is None:
            return Way.CUBLAS
        if self.dtype != torch.float32 and fp8.can_multiply(weight, self.gpu.capability):
            return self._unless_refused(Way.SCALED_MM)
        return Way.TRITON

    def experts_way(self, layer: ExpertsLayer, num_tokens: int) -> Way:
        """Picks the way for both products of a layer's experts."""
        if self.launch.is_exact:
            return Way.TRITON
        if self.thin_is_ours and _tile_rows(layer, num_tokens) == linear.THIN_ROWS:
            return Way.TRITON
        projections = layer.inward, layer.outward
        if self.dtype != torch.bfloat16 or layer.count > _MAX_GROUPS:
            return Way.TRITON
        if any(each.bias is not None for each in projections):
            return Way.TRITON
        if all(fp8.can_multiply(each.weight, self.gpu.capability) for each in projections):
            return self._unless_refused(Way.SCALED_MM)
        # On other GPUs grouped_mm reads the offsets on the host, which a graph cannot.
        if self.gpu.capability[0] in (9, 10) and all(map(_is_plain_and_aligned, projections)):
            return self._unless_refused(Way.GROUPED_MM)
        return Way.TRITON

    def project(self, projection: Projection, x: Tensor, onto: Tensor | None = None) -> Tensor:
        way = self.way(projection, len(x))
        if self.launch.is_exact and projection.activation is not None:
            # A step with any adapter cannot fuse the gate, and its other tokens must round alike.
            inward_sums = self._in_triton(replace(projection, activation=None), x, None)
            return self._gated_and_added(projection, inward_sums, onto)
        if way is Way.TRITON:
            return self._in_triton(projection, x, onto)
        if way is Way.SCALED_MM:
            rounded = rowwise.normalize_to_fp8(
                self.launch, x, projection.norm, projection.eps, projection.weight.group
            )
            return self._in_fp8(projection, rounded, onto)
        if projection.norm is not None:
            x = rowwise.normalize(self.launch, x, projection.norm, projection.eps)
        if projection.activation is None:
            return reference.multiply(projection, x, onto)
        return self._gated_and_added(projection, reference.multiply(projection, x), onto)

    def mlp(
        self, inward: Projection, outward: Projection, x: Tensor, onto: Tensor | None = None
    ) -> Tensor:
        if self.way(outward, len(x)) is not Way.SCALED_MM:
            return self.project(outward, self.project(inward, x), onto)
        assert inward.activation is not None
        inward_sums = self.project(replace(inward, activation=None), x)
        rounded = rowwise.gate_to_fp8(
            self.launch, inward.activation, inward_sums, outward.weight.group
        )
        return self._in_fp8(outward, rounded, onto)

    def mix(
        self,
        words: Tensor,
        layer: ExpertsLayer,
        x: Tensor,
        scores: Tensor,
        shared: SharedExpert | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        """`words` are the step's, and say which of the tokens are padding."""
        routes = experts.route(self.launch, words, layer, scores)
        if layer.run_everywhere is None:
            parts = self._run_experts(layer, x, routes.rows, len(x))
        else:
            # The host needs the counts to size the exchange, so this waits for the GPU.
            ends = routes.rows.ends
            counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
            rows = x.index_select(0, routes.rows.tokens[: sum(counts)])  # without the padding
            parts = x.new_empty((len(routes.rows.tokens), x.shape[1]))
            parts[: len(rows)] = layer.run_everywhere(self._run_grouped_rows, rows, counts)
        return experts.combine(self.launch, parts, routes, shared, onto)

    def _run_experts(
        self, layer: ExpertsLayer, x: Tensor, rows: linear.RowsByExpert, num_tokens: int
    ) -> Tensor:
        """Returns a result for each of the `rows`, which name rows of `x`."""
        way = self.experts_way(layer, num_tokens)
        if way is Way.TRITON:
            tile_rows = linear.MIDDLE_ROWS if self.has_one_tile else _tile_rows(layer, num_tokens)
            inner = self.kernel(self.launch, tile_rows, layer.inward, x, experts=rows)
            return self.kernel(self.launch, tile_rows, layer.outward, inner, experts=rows)
        multiply = self._experts_in_fp8 if way is Way.SCALED_MM else self._experts_in_bfloat16
        return multiply(layer, x.index_select(0, rows.tokens), rows.ends)

    def _run_grouped_rows(self, layer: ExpertsLayer, rows: Tensor, counts: list[int]) -> Tensor:
        """Runs this worker's experts on rows that have come from all workers."""
        ends = torch.tensor(counts, device=rows.device).cumsum(0, dtype=torch.int32)
        in_order = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        num_tokens = -(-len(rows) // layer.per_token)
        return self._run_experts(layer, rows, linear.RowsByExpert(ends, in_order), num_tokens)

    def _unless_refused(self, way: Way) -> Way:
        return Way.TRITON if way in self.refused else way

    def _in_triton(self, projection: Projection, x: Tensor, onto: Tensor | None) -> Tensor:
        weight = projection.weight
        tile_rows = linear.MIDDLE_ROWS if self.has_one_tile else linear.tile_rows_for(len(x))
        is_thin = self.thin_is_ours and tile_rows == linear.THIN_ROWS
        fuses_norm = is_thin and linear.may_fuse_norm(x.dtype) and weight.order is None
        if projection.norm is not None and not fuses_norm:
            x = rowwise.normalize(self.launch, x, projection.norm, projection.eps)
            projection = replace(projection, norm=None)
        if weight.order is not None:  # once, and not for each strip of the weights
            x = x.index_select(1, weight.order)
            projection = replace(projection, weight=replace(weight, order=None))
        return self.kernel(self.launch, tile_rows, projection, x, onto)

    def _in_fp8(self, projection: Projection, x: fp8.Rounded, onto: Tensor | None) -> Tensor:
        out = fp8.multiply(x, projection.weight).to(self.dtype)
        if projection.bias is not None:
            out.add_(projection.bias)
        return self._gated_and_added(projection, out, onto)

    def _gated_and_added(self, projection: Projection, out: Tensor, onto: Tensor | None) -> Tensor:
        if projection.activation is not None:
            halves = gates_and_ups(projection.activation, out)
            out = rowwise.gate(self.launch, projection.activation, *halves)
        return out if onto is None else onto.add_(out)

    def _experts_in_bfloat16(self, layer: ExpertsLayer, rows: Tensor, ends: Tensor) -> Tensor:
        inward_sums = functional.grouped_mm(rows, layer.inward.weight.values.mT, offs=ends)
        inner = self._gated_and_added(layer.inward, inward_sums, None)
        return functional.grouped_mm(inner, layer.outward.weight.values.mT, offs=ends)

    def _experts_in_fp8(self, layer: ExpertsLayer, rows: Tensor, ends: Tensor) -> Tensor:
        assert layer.inward.activation is not None
        rounded = rowwise.normalize_to_fp8(self.launch, rows, None, 0.0, 0)
        inward_sums = fp8.multiply_by_experts(rounded, layer.inward.weight, ends)
        rounded = rowwise.gate_to_fp8(self.launch, layer.inward.activation, inward_sums, 0)
        return fp8.multiply_by_experts(rounded, layer.outward.weight, ends)


def tokens_that_fill(layer: ExpertsLayer, tile_rows: int) -> int:
    """Returns the most tokens for which our kernel takes an expert's rows in tiles of this size.

    A tile holds twice an even share, so that most experts' weights are read once.
    """
    return tile_rows * layer.count // (2 * layer.per_token)


def _tile_rows(layer: ExpertsLayer, num_tokens: int) -> int:
    fitting = (rows for rows in linear.TILE_ROWS if num_tokens <= tokens_that_fill(layer, rows))
    return next(fitting, linear.TILE_ROWS[-1])


def _is_plain_and_aligned(projection: Projection) -> bool:
    weight = projection.weight
    sizes = weight.num_outputs, weight.num_columns
    return weight.scales is None and not any(size % _GROUPED_ALIGNMENT for size in sizes)
