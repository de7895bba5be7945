"""Packs weights, and lists the kernel calls of products, MLPs and mixtures of experts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warmfleet.core.arrays import Floats, Longs
from warmfleet.models.builder import Activation, Gated, GatedInput, Linear, Mixture, Normed, Product
from warmfleet.models.matrix import Matrix, Provenance, can_stack, origin_of
from warmfleet.workers.cpu.bfloat16 import Input
from warmfleet.workers.cpu.experts import ExpertChooser
from warmfleet.workers.cpu.linear import ExpertRows, Finish, block_rows, linear
from warmfleet.workers.cpu.lora_slots import CpuAdapters
from warmfleet.workers.cpu.low_rank import NO_CHANGES
from warmfleet.workers.cpu.machine import Arena, activations
from warmfleet.workers.cpu.packing import PackedMatrix, gated_rows, pack, pack_gated, pack_vector
from warmfleet.workers.cpu.program import Cell, Stage
from warmfleet.workers.cpu.replaced_norms import NOT_REPLACED, SlotWeights
from warmfleet.workers.cpu.rowwise import rms_norm


class Products:
    """Calls go to `stages`, and are over the first `rows[0]` rows. All layers share the buffers."""

    def __init__(
        self,
        rows: Longs,
        max_num_rows: int,
        eps: float,
        dtype: DTypeLike,
        rounds: bool,
        adapters: CpuAdapters | None = None,
    ) -> None:
        self.stages: list[Stage] = []
        self.rows = rows
        self._max_num_rows, self._eps, self._dtype, self._rounds = max_num_rows, eps, dtype, rounds
        self._arena, self._adapters = Arena(), adapters
        self._buffers: dict[tuple[str, int, int], Input] = {}
        self._routers: dict[tuple[int, int], ExpertChooser] = {}
        self._last_norm: tuple[Normed[Input], NDArray[Any]] | None = None

    def buffer(self, use: str, width: int, num_rows: int = 0) -> Input:
        key = (use, width, num_rows or self._max_num_rows)
        if key not in self._buffers:
            self._buffers[key] = Input(activations(key[2], width), self._rounds)
        return self._buffers[key]

    def pack(self, *matrices: Matrix) -> PackedMatrix:
        """A 16-bit dtype narrows float32 weights. Narrower ones stay as they are."""
        return pack(matrices, self._arena, self._dtype)

    def norm(self, x: Normed[Input], out: NDArray[Any]) -> None:
        weight, size = pack_vector(x.weight), len(x.weight)
        replaced = self.offer_norm(x.weight)
        self.stages.append(rms_norm(self.rows, x.x.floats, weight, out, size, self._eps, replaced))

    def offer_norm(self, weight: Floats) -> Cell[SlotWeights]:
        """Lets adapters replace a norm's weight, if it has an origin."""
        return self._adapters.offer_norm(weight) if self._adapters else NOT_REPLACED

    def forget_norm(self) -> None:
        """Until this is called, products of one `Normed` in a row compute it once."""
        self._last_norm = None

    def into(self, use: str, product: Product[Input]) -> Floats:
        out = self.buffer(use, product.matrix.shape[0]).floats
        self.write(product, out)
        return out

    def write(
        self, term: Product[Input] | Mixture[Input], out: Floats, finish: Finish = Finish.SET
    ) -> None:
        if isinstance(term, Mixture):
            self._mix(term, out, finish == Finish.ADD)
            return
        matrix, bias = self.pack(term.matrix), _biases([Linear(term.matrix, term.bias)])
        x = self.feed(term.x, matrix)
        assert x is not out
        self._multiply(term.matrix.origin, x, matrix, out, finish, bias)

    def feed(
        self, x: Input | Normed[Input] | Gated[Input] | GatedInput[Input], matrix: PackedMatrix
    ) -> NDArray[Any]:
        """Has `x` written in the type that `matrix` multiplies fastest, and returns where."""
        if isinstance(x, Normed):
            out, last = self.buffer("normed", len(x.weight)).to(matrix), self._last_norm
            if last is None or last[0] is not x or last[1] is not out:
                self.norm(x, out)
                self._last_norm = x, out
        elif isinstance(x, Gated):
            out = self.buffer("inner", x.gate.matrix.shape[0]).to(matrix)
            self._gate(x.x, [x.gate], [x.up], x.activation, out)
        elif isinstance(x, GatedInput):
            out, gate = self.buffer("inner", len(x.columns)).to(matrix), self.pack(x.gate)
            source, ups = self.feed(x.x, gate), x.inputs.floats[:, x.columns.start :]
            self._multiply(
                x.gate.origin, source, gate, out, Finish.GATE, activation=x.activation, ups=ups
            )
        else:
            out = x.to(matrix)
            self.stages += x.round_for(matrix, self.rows)
        return out

    def _multiply(
        self, origin: Provenance | None, x: NDArray[Any], *rest: Any, **more: Any
    ) -> None:
        """`linear`, with each row's adapter. Experts have none."""
        changes = NO_CHANGES
        if self._adapters and origin and not more.get("groups"):
            project_down, changes = self._adapters.add(origin, x)
            self.stages.append(project_down)
        self.stages.append(linear(self.rows, x, *rest, **more, changes=changes))

    def _gate(
        self,
        x: Normed[Input],
        gates: Sequence[Linear],
        ups: Sequence[Linear],
        activation: Activation,
        out: NDArray[Any],
        groups: ExpertRows | None = None,
    ) -> None:
        """One product where gate and up have one form, and else two."""

        def multiply(
            origin: Provenance | None, matrix: PackedMatrix, *rest: Any, **more: Any
        ) -> None:
            source = self.feed(x, matrix)
            self._multiply(
                origin, source, matrix, *rest, activation=activation, groups=groups, **more
            )

        left, right = ([each.matrix for each in side] for side in (gates, ups))
        width = left[0].shape[0]
        if all(map(can_stack, zip(left, right, strict=True))):
            bias = _biases(gates, ups, columns=gated_rows(width))
            both = origin_of([left[0], right[0]])
            paired = pack_gated(left, right, self._arena, self._dtype)
            multiply(both and both.take(gated_rows(width)), paired, out, Finish.GATE_PAIRS, bias)
        else:
            held = self.buffer("ups", width, len(out) if groups else 0).floats
            multiply(right[0].origin, self.pack(*right), held, Finish.SET, _biases(ups))
            multiply(left[0].origin, self.pack(*left), out, Finish.GATE, _biases(gates), ups=held)

    def _mix(self, mixture: Mixture[Input], out: Floats, adds: bool) -> None:
        x, routing, experts = mixture.x, mixture.routing, mixture.experts
        downs = [each.down for each in experts]
        (width, size), down = downs[0].matrix.shape, self.pack(*(each.matrix for each in downs))
        key = (len(experts), routing.per_token)
        if key not in self._routers:
            self._routers[key] = ExpertChooser(
                *key, self._max_num_rows, block_rows(max(width, size))
            )
        router, scores = self._routers[key], self.into("scores", routing.scores)
        calls, groups = router.route(self.rows, scores, routing.renormalizes, routing.scales)
        self.stages += calls

        inner = self.buffer("inner", size, router.num_choices).to(down)
        results = self.buffer("results", width, router.num_choices).floats
        gates, ups = [each.gate for each in experts], [each.up for each in experts]
        self._gate(x, gates, ups, experts[0].activation, inner, groups)
        groups = groups._replace(sources=None)
        self.stages.append(
            linear(self.rows, inner, down, results, bias=_biases(downs), groups=groups)
        )

        shared = None
        if (mlp := mixture.shared) is not None:
            assert mixture.shared_gate is not None
            shared = (
                self.into("shared", Product(Gated(x, mlp.gate, mlp.up, mlp.activation), *mlp.down)),
                self.into("scores", Product(x, mixture.shared_gate)),
            )
        self.stages.append(router.combine(self.rows, results, out, width, adds, shared))


def _biases(*sides: Sequence[Linear], columns: Any = slice(None)) -> Floats | None:
    """A row for each expert, of `columns` from the biases of all `sides`."""
    if sides[0][0].bias is None:
        return None
    rows: list[Any] = [[each.bias for each in side] for side in sides]
    return pack_vector(np.hstack(rows)[:, columns])
