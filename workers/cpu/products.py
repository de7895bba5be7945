"""Packs weights, and lists the kernel calls of products, MLPs and mixtures of experts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warmfleet.core.arrays import Floats, Longs
from warmfleet.models.builder import (
    Activation,
    Gated,
    GatedInput,
    Linear,
    Mixture,
    Mlp,
    Normed,
    Product,
)
from warmfleet.models.matrix import Matrix, Provenance, can_stack, origin_of
from warmfleet.workers.cpu.bfloat16 import Input
from warmfleet.workers.cpu.experts import ExpertChooser
from warmfleet.workers.cpu.linear import ExpertRows, Finish, block_rows, linear
from warmfleet.workers.cpu.lora_slots import CpuAdapters
from warmfleet.workers.cpu.low_rank import NO_LORA
from warmfleet.workers.cpu.machine import Arena, activations
from warmfleet.workers.cpu.packing import PackedMatrix, gated_rows, pack, pack_gated, pack_vector
from warmfleet.workers.cpu.program import Cell, Stage
from warmfleet.workers.cpu.rowwise import NOT_REPLACED, ReplacedNorm, rms_norm


class Products:
    """Appends kernel calls to `stages`, each over the first `rows[0]` rows of its buffers.

    Layers run one after the other, so they all share the buffers.
    """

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
        self.token_ids = np.zeros(max_num_rows, np.int32)  # of those rows, for a routing's table
        # With expert parallelism, this makes the stage that stands in for `run_experts`.
        self.spread: Callable[[Mixture[Input], Floats, ExpertRows, Floats], Stage] | None = None
        self._max_num_rows = max_num_rows
        self._eps = eps
        self._dtype = dtype
        self._rounds = rounds
        self._arena = Arena()
        self._adapters = adapters
        self._buffers: dict[tuple[str, int, int], Input] = {}
        self._routers: dict[tuple[int, int], ExpertChooser] = {}
        self._last_norm: tuple[Normed[Input], NDArray[Any]] | None = None

    def take_stages(self) -> list[Stage]:
        """Returns the stages so far, and starts a new list."""
        stages = self.stages
        self.stages = []
        return stages

    def buffer(self, use: str, width: int, num_rows: int = 0) -> Input:
        """Returns the buffer of this name and size. By default it has a row for each token."""
        num_rows = num_rows or self._max_num_rows
        key = (use, width, num_rows)
        if key not in self._buffers:
            self._buffers[key] = Input(activations(num_rows, width), self._rounds)
        return self._buffers[key]

    def pack(self, *matrices: Matrix) -> PackedMatrix:
        """Packs matrices. A 16-bit dtype narrows float32 weights, and leaves narrower ones be."""
        return pack(matrices, self._arena, self._dtype)

    def norm(self, x: Normed[Input], out: NDArray[Any]) -> None:
        """Adds the call that writes an RMS norm to `out`."""
        weight = pack_vector(x.weight)
        size = len(x.weight)
        replaced = self.offer_norm(x.weight)
        eps = self._eps if x.eps is None else x.eps
        self.stages.append(rms_norm(self.rows, x.x.floats, weight, out, size, eps, replaced))

    def offer_norm(self, weight: Floats) -> Cell[ReplacedNorm]:
        """Lets adapters replace a norm's weight, if it has an origin."""
        return self._adapters.offer_norm(weight) if self._adapters else NOT_REPLACED

    def forget_norm(self) -> None:
        """Makes the next product compute its norm anew, since the stream or the rows changed."""
        self._last_norm = None

    def computed(self, use: str, product: Product[Input]) -> Input:
        """Adds a product that is written to the buffer named `use`, and returns that."""
        out = self.buffer(use, product.matrix.shape[0])
        self.write(product, out.floats)
        return out

    def into(self, use: str, product: Product[Input]) -> Floats:
        """Does as `computed`, for a kernel that reads the buffer's floats."""
        return self.computed(use, product).floats

    def write(
        self, term: Product[Input] | Mixture[Input], out: Floats, finish: Finish = Finish.SET
    ) -> None:
        """Adds the calls that write a product or a mixture to `out`, or add it there."""
        if isinstance(term, Mixture):
            self._mix(term, out, finish)
            return
        matrix = self.pack(term.matrix)
        bias = _biases([Linear(term.matrix, term.bias)])
        x = self.feed(term.x, matrix)
        assert x is not out
        self._multiply(term.matrix.origin, x, matrix, out, finish, bias=bias)

    def feed(
        self, x: Input | Normed[Input] | Gated[Input] | GatedInput[Input], matrix: PackedMatrix
    ) -> NDArray[Any]:
        """Adds the calls that write `x` in the type that `matrix` multiplies fastest.

        Returns the array that they write.
        """
        if isinstance(x, Normed):
            out = self.buffer("normed", len(x.weight)).to(matrix)
            last = self._last_norm
            # Products that follow each other often read one norm, which is then computed once.
            if last is None or last[0] is not x or last[1] is not out:
                self.norm(x, out)
                self._last_norm = x, out
        elif isinstance(x, Gated):
            out = self.buffer("inner", x.up.matrix.shape[0]).to(matrix)
            self._gate(x.x, [] if x.gate is None else [x.gate], [x.up], x.activation, out)
        elif isinstance(x, GatedInput):
            out = self.buffer("inner", len(x.columns)).to(matrix)
            gate = self.pack(x.gate)
            source = self.feed(x.x, gate)
            ups = x.inputs.floats[:, x.columns.start :]
            self._multiply(
                x.gate.origin, source, gate, out, Finish.GATE, activation=x.activation, ups=ups
            )
        else:
            out = x.to(matrix)
            self.stages += x.round_for(matrix, self.rows)
        return out

    def _multiply(
        self,
        origin: Provenance | None,
        x: NDArray[Any],
        matrix: PackedMatrix,
        out: NDArray[Any],
        finish: Finish,
        *,
        groups: ExpertRows | None = None,
        **options: Any,
    ) -> None:
        """Adds a `linear` call, with each row's adapter. Experts have no adapters."""
        lora = NO_LORA
        if self._adapters and origin and groups is None:
            project_down, lora = self._adapters.add(origin, x)
            self.stages.append(project_down)
        self.stages.append(
            linear(self.rows, x, matrix, out, finish, groups=groups, lora=lora, **options)
        )

    def _gate(
        self,
        x: Input | Normed[Input],
        gates: Sequence[Linear],
        ups: Sequence[Linear],
        activation: Activation,
        out: NDArray[Any],
        groups: ExpertRows | None = None,
    ) -> None:
        """Adds the first half of an MLP, or of each expert's.

        That is one product where gate and up are stored in one format, or where there are no
        gates, and else two.
        """
        multiply = functools.partial(self._multiply, activation=activation, groups=groups)
        gate_matrices = [each.matrix for each in gates]
        up_matrices = [each.matrix for each in ups]
        width = up_matrices[0].shape[0]
        if not gates:
            up = self.pack(*up_matrices)
            origin = up_matrices[0].origin
            multiply(origin, self.feed(x, up), up, out, Finish.ACTIVATE, bias=_biases(ups))
            return
        if all(map(can_stack, zip(gate_matrices, up_matrices, strict=True))):
            order = gated_rows(width)
            origin = origin_of([gate_matrices[0], up_matrices[0]])
            if origin is not None:
                origin = origin.take(order)
            both = pack_gated(gate_matrices, up_matrices, self._arena, self._dtype)
            bias = _biases(gates, ups, columns=order)
            multiply(origin, self.feed(x, both), both, out, Finish.GATE_PAIRS, bias=bias)
            return

        held = self.buffer("ups", width, len(out) if groups else 0).floats
        up = self.pack(*up_matrices)
        multiply(up_matrices[0].origin, self.feed(x, up), up, held, Finish.SET, bias=_biases(ups))
        gate = self.pack(*gate_matrices)
        source = self.feed(x, gate)
        origin = gate_matrices[0].origin
        multiply(origin, source, gate, out, Finish.GATE, bias=_biases(gates), ups=held)

    def _mix(self, mixture: Mixture[Input], out: Floats, finish: Finish) -> None:
        """Adds a mixture of experts: route, run the experts on their groups of rows, combine."""
        width, inner_size = mixture.experts[0].down.matrix.shape
        router = self._router_for(mixture, max_depth=max(width, inner_size))
        logits = self.into("scores", mixture.routing.scores)
        calls, groups = router.route(self.rows, logits, mixture.routing, self.token_ids)
        self.stages += calls

        x: Input | Normed[Input] = mixture.x
        if mixture.latent:
            x = self.computed("latent", Product(mixture.x, *mixture.latent.inward))
        elif mixture.gates_input:
            x = self.buffer("gated input", width)
            self.norm(mixture.x, x.floats)
            self.stages.append(router.gate_input(self.rows, x.floats, logits))
        if self.spread is None:
            results = self.run_experts(mixture.experts, x, groups, router.num_choices)
        else:
            if isinstance(x, Normed):
                x = self.buffer("sent", width)
                self.norm(mixture.x, x.floats)
            results = self.buffer("results", width, router.num_choices).floats
            self.stages.append(self.spread(mixture, x.floats, groups, results))

        if mixture.latent:
            mixed = self.buffer("latent", width)
            self.stages.append(router.combine(self.rows, results, mixed.floats, width, adds=False))
            self.write(Product(mixed, *mixture.latent.outward), out, finish)
        else:
            shared = self._run_shared_expert(mixture)
            adds = finish == Finish.ADD
            self.stages.append(router.combine(self.rows, results, out, width, adds, shared))

    def run_experts(
        self, experts: Sequence[Mlp], x: Input | Normed[Input], groups: ExpertRows, num_choices: int
    ) -> Floats:
        """Adds the experts' own products. Their results have a row for each choice, by expert."""
        downs = [each.down for each in experts]
        width, inner_size = downs[0].matrix.shape
        down = self.pack(*(each.matrix for each in downs))
        inner = self.buffer("inner", inner_size, num_choices).to(down)
        results = self.buffer("results", width, num_choices).floats
        gates = [each.gate for each in experts if each.gate]
        self._gate(x, gates, [each.up for each in experts], experts[0].activation, inner, groups)
        in_place = groups._replace(sources=None)
        self.stages.append(
            linear(self.rows, inner, down, results, bias=_biases(downs), groups=in_place)
        )
        return results

    def _router_for(self, mixture: Mixture[Input], max_depth: int) -> ExpertChooser:
        """Returns the chooser that all layers with these numbers of experts share."""
        num_experts = mixture.routing.num_experts
        per_token = mixture.routing.per_token
        if (num_experts, per_token) not in self._routers:
            self._routers[num_experts, per_token] = ExpertChooser(
                num_experts, per_token, self._max_num_rows, block_rows(max_depth)
            )
        return self._routers[num_experts, per_token]

    def _run_shared_expert(self, mixture: Mixture[Input]) -> tuple[Floats, Floats] | None:
        """Adds the shared expert, if there is one. Returns its result and its gate's logit."""
        mlp = mixture.shared
        if mlp is None:
            return None
        assert mixture.shared_gate is not None
        gated = Gated(mixture.x, mlp.gate, mlp.up, mlp.activation)
        result = self.into("shared", Product(gated, mlp.down.matrix, mlp.down.bias))
        return result, self.into("scores", Product(mixture.x, mixture.shared_gate))


def _biases(*sides: Sequence[Linear], columns: Any = slice(None)) -> Floats | None:
    """Returns the biases of all `sides` next to each other, [experts, `columns`], or None."""
    if sides[0][0].bias is None:
        return None
    rows: list[Any] = [[each.bias for each in side] for side in sides]
    return pack_vector(np.hstack(rows)[:, columns])
