"""The kernels of a hyper-connection, which make the rows that `ConnectionLayer` describes.

The first updates a run of columns of a few tokens' streams, and multiplies it by the same columns
of the weights. The second adds those products up in order, so that no bit depends on the step.
"""

import triton.language as tl
from torch import Tensor

from warmfleet.workers.gpu.elements import sigmoid
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2
from warmfleet.workers.gpu.mixers import KindContext, KindStep
from warmfleet.workers.runner.plan import StepPlan
from warmfleet.workers.torch.streams import ConnectionLayer

_TOKENS = 16
_COLUMNS = 64
_MIXED_COLUMNS = 1024


class ConnectionKernels:
    """The `MixerKind` of connections, which need nothing about a step."""

    def __init__(self, context: KindContext) -> None:
        pass

    def upload(self, plan: StepPlan, size: int) -> None:
        pass

    def upload_padding(self, size: int) -> None:
        pass

    def run(self, step: KindStep, layer: ConnectionLayer, *inputs: Tensor) -> Tensor:
        return connect(step.launch, layer, *inputs)


def connect(
    launch: Launcher, layer: ConnectionLayer, branch: Tensor, before: Tensor | None = None
) -> Tensor:
    """Does what `ConnectionLayer.run_plain` does."""
    num_tokens, hidden = branch.shape
    count = layer.num_streams
    num_gates = count * (count + 2)
    out = layer.weights.new_empty((num_tokens, layer.row_size))
    num_parts = -(-hidden // _COLUMNS)
    # The sum of the squares rides along, behind the products.
    num_sums = max(16, next_power_of_2(num_gates + 1))
    sums = out.new_empty((num_tokens, num_parts, num_sums))
    common = {"STREAMS": count, "HIDDEN": hidden, "ROW": layer.row_size, "SUMS": num_sums}
    launch(
        _add_branch,
        (-(-num_tokens // _TOKENS), num_parts),
        *(branch, before, layer.weights, out, sums, num_tokens),
        TOKENS=_TOKENS,
        COLUMNS=_COLUMNS,
        **common,
    )
    launch(
        _mix_streams,
        (num_tokens, -(-hidden // _MIXED_COLUMNS)),
        *(sums, layer.scales, layer.biases, out, float(layer.eps), float(layer.norm_eps)),
        PARTS=num_parts,
        PADDED_PARTS=next_power_of_2(num_parts),
        PADDED_STREAMS=next_power_of_2(count),
        ROUNDS=layer.num_rounds,
        COLUMNS=min(_MIXED_COLUMNS, next_power_of_2(hidden)),
        **common,
    )
    return out


@kernel
def _add_branch(
    branch: tl.tensor,
    before: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    num_tokens: int,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROW: tl.constexpr,
    SUMS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    GATES: tl.constexpr = STREAMS * (STREAMS + 2)
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gates = tl.arange(0, SUMS)
    is_token = tokens < num_tokens
    live = is_token & (columns < HIDDEN)
    added = tl.load(branch + tokens * HIDDEN + columns, live, 0.0).to(tl.float32)
    products = tl.zeros((TOKENS, SUMS), tl.float32)
    squares = tl.zeros((TOKENS,), tl.float32)
    for target in range(STREAMS):
        stream = added
        if before is not None:
            old = before + tokens * ROW + HIDDEN
            post = old + STREAMS * HIDDEN
            stream *= tl.load(post + target, is_token, 0.0)
            for source in tl.static_range(STREAMS):
                share = tl.load(post + STREAMS + source * STREAMS + target, is_token, 0.0)
                stream += share * tl.load(old + source * HIDDEN + columns, live, 0.0)
        tl.store(out + tokens * ROW + (1 + target) * HIDDEN + columns, stream, live)
        places = weights + (gates[:, None] * STREAMS + target) * HIDDEN + columns
        found = tl.load(places, (gates[:, None] < GATES) & (columns < HIDDEN), 0.0)
        products = tl.dot(stream, found.T, products, input_precision="ieee")
        squares += tl.sum(stream * stream, 1)
    products = tl.where(gates[None, :] == GATES, squares[:, None], products)
    parts = sums + (tokens * tl.num_programs(1) + tl.program_id(1)) * SUMS
    tl.store(parts + gates[None, :], products, is_token)


@kernel
def _entries(vector: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Returns `vector[places]`, for a matrix of places."""
    is_wanted = places[:, :, None] == tl.arange(0, vector.shape[0])[None, None, :]
    return tl.sum(tl.where(is_wanted, vector[None, None, :], 0.0), 2)


@kernel
def _mix_streams(
    sums: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROW: tl.constexpr,
    SUMS: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    ROUNDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes some columns of a token's next input. The token's first program writes its gates."""
    follow(EARLY)
    GATES: tl.constexpr = STREAMS * (STREAMS + 2)
    token = tl.program_id(0).to(tl.int64)
    parts = tl.arange(0, PADDED_PARTS)[:, None]
    gates = tl.arange(0, SUMS)
    places = sums + (token * PARTS + parts) * SUMS + gates[None, :]
    totals = tl.sum(tl.load(places, parts < PARTS, 0.0), 0)
    squares = tl.sum(tl.where(gates == GATES, totals, 0.0))
    logits = totals / tl.sqrt(squares / (STREAMS * HIDDEN) + norm_eps)
    logits *= tl.load(scales + gates, gates < GATES, 0.0)
    logits += tl.load(biases + gates, gates < GATES, 0.0)

    row = out + token * ROW
    sources = tl.arange(0, PADDED_STREAMS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_held = (sources < STREAMS) & (columns[None, :] < HIDDEN)
    streams = tl.load(row + (1 + sources) * HIDDEN + columns[None, :], is_held, 0.0)
    pre = sigmoid(_entries(logits, sources)) + eps
    tl.store(row + columns, tl.sum(pre * streams, 0), columns < HIDDEN)

    if tl.program_id(1) == 0:
        post = row + (1 + STREAMS) * HIDDEN
        tl.store(
            post + sources, 2 * sigmoid(_entries(logits, STREAMS + sources)), sources < STREAMS
        )
        targets = tl.arange(0, PADDED_STREAMS)[None, :]
        is_pair = (sources < STREAMS) & (targets < STREAMS)
        pairs = sources * STREAMS + targets
        comb = tl.where(targets < STREAMS, _entries(logits, 2 * STREAMS + pairs), -float("inf"))
        comb = tl.exp(comb - tl.max(comb, 1)[:, None])
        comb = tl.where(is_pair, comb / tl.sum(comb, 1)[:, None] + eps, 0.0)
        comb /= tl.sum(comb, 0)[None, :] + eps
        for _ in range(ROUNDS - 1):
            comb /= tl.sum(comb, 1)[:, None] + eps
            comb /= tl.sum(comb, 0)[None, :] + eps
        tl.store(post + STREAMS + pairs, comb, is_pair)
