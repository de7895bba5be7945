"""Around the experts' products: each token's choice, the sort by expert, and the weighted sum.

No count comes back to the host. The products are launched for the most rows that there can be.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from warmfleet.workers.gpu import inputs
from warmfleet.workers.gpu.elements import sigmoid
from warmfleet.workers.gpu.launch import Launcher, follow, kernel, next_power_of_2
from warmfleet.workers.gpu.linear import RowsByExpert
from warmfleet.workers.gpu.rowwise import place, tile
from warmfleet.workers.torch.ops import ExpertsLayer, SharedExpert

_NUM_TOKENS = tl.constexpr(inputs.NUM_TOKENS)
_SCORES, _CHOICES = 512, 2048  # that a program takes at a time
_SMALLEST = tl.constexpr(torch.finfo(torch.float32).tiny)


class Routes(NamedTuple):
    """Where a step's tokens go. Padding goes to no expert, and weighs 0."""

    rows: RowsByExpert
    places: Tensor  # [tokens, per token]: the row of each choice
    weights: Tensor  # float32 [tokens, per token]


def route(launch: Launcher, words: Tensor, layer: ExpertsLayer, scores: Tensor) -> Routes:
    """Chooses each token's experts, and sorts the choices by expert."""
    weights, choices = _choose_experts(launch, words, layer, scores)
    # Padding is sorted as one expert more, so that every row names a token that can be gathered.
    ends = choices.new_empty(scores.shape[1] + 1)
    tokens = choices.new_empty(choices.numel())
    places = torch.empty_like(choices)
    launch(
        _sort,
        (len(ends),),
        *(choices, ends, tokens, places, choices.numel()),
        PER_TOKEN=layer.per_token,
        TURN=_CHOICES,
    )
    return Routes(RowsByExpert(ends[:-1], tokens), places, weights)


def _choose_experts(
    launch: Launcher, words: Tensor, layer: ExpertsLayer, scores: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each token's weights and its experts, both [tokens, per token]."""
    per_token = layer.per_token
    groups = layer.groups
    num_tokens, num_experts = scores.shape
    choices = scores.new_empty((num_tokens, per_token), dtype=torch.int32)
    weights = scores.new_empty((num_tokens, per_token), dtype=torch.float32)
    padded = next_power_of_2(num_experts)
    rows = max(1, _SCORES // padded)
    launch(
        _choose,
        (-(-num_tokens // rows),),
        words,
        scores,
        layer.scales,
        layer.score_bias,
        layer.chosen,
        choices,
        weights,
        num_tokens,
        EXPERTS=num_experts,
        PADDED=padded,
        PER_TOKEN=per_token,
        PADDED_PER_TOKEN=next_power_of_2(per_token),
        RENORMALIZES=layer.renormalizes,
        FUNCTION=layer.score_function,
        GROUPS=groups and (groups.count, groups.per_token, groups.num_summed),
        ROWS=rows,
    )
    return weights, choices


@kernel
def _ranked(values: tl.tensor, is_expert: tl.tensor) -> tl.tensor:
    """Puts every expert's value, even a NaN, above those of the padding and of taken experts."""
    return tl.where(is_expert, tl.where(values > -1e30, values, -1e30), -float("inf"))


@kernel
def _log_scores(logits: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Returns the logarithm of each score, which stays apart where scores would round to 0."""
    if FUNCTION == "softmax":
        shifted = logits - tl.max(logits, 1, keep_dims=True)
        logs = shifted - tl.log(tl.sum(tl.exp(shifted), 1, keep_dims=True))
    else:
        # log(1 + small), by its series where the sum would lose the digits of `small`.
        small = tl.exp(-tl.abs(logits))
        tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        if FUNCTION == "sigmoid":
            logs = tl.minimum(logits, 0.0) - tail
        else:
            tl.static_assert(FUNCTION == "sqrtsoftplus")
            logs = tl.log(tl.maximum(tl.maximum(logits, 0.0) + tail, _SMALLEST)) / 2
    return logs


@kernel
def _within_best_groups(
    ranking: tl.tensor, experts: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """Returns `ranking` with -inf outside each row's best groups. `GROUPS` has their fields."""
    COUNT: tl.constexpr = GROUPS[0]
    PER_TOKEN: tl.constexpr = GROUPS[1]
    NUM_SUMMED: tl.constexpr = GROUPS[2]
    SIZE: tl.constexpr = EXPERTS // COUNT
    groups = experts // SIZE
    of_group = tl.zeros_like(ranking)  # Each expert gets the score of its group.
    for group in range(COUNT):
        left = tl.where(groups == group, ranking, -float("inf"))
        for _ in tl.static_range(NUM_SUMMED):
            best, expert = tl.max(left, 1, return_indices=True)
            of_group += tl.where(groups == group, best[:, None], 0.0)
            left = tl.where(experts == expert[:, None], -float("inf"), left)
    of_group = _ranked(of_group, experts < EXPERTS)
    for _ in tl.static_range(PER_TOKEN):
        first = tl.argmax(of_group, 1)
        of_group = tl.where(groups == first[:, None] // SIZE, -float("inf"), of_group)
    return tl.where(of_group == -float("inf"), ranking, -float("inf"))


@kernel
def _choose(
    words: tl.tensor,
    scores: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    given: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    num_rows: int,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PADDED_PER_TOKEN: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    FUNCTION: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Carries out a `Routing`. Whatever the scores, no expert is chosen twice, unless `given`."""
    follow(EARLY)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, turns = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_PER_TOKEN)[None, :]
    is_real = (rows < num_rows) & (rows < tl.load(words + _NUM_TOKENS))
    at, held = rows * PER_TOKEN + turns, (rows < num_rows) & (turns < PER_TOKEN)
    logits = tl.load(scores + rows * EXPERTS + experts, is_real & (experts < EXPERTS), 0.0)
    logits = _ranked(logits.to(tl.float32), experts < EXPERTS)
    logs = _log_scores(logits, FUNCTION)

    left = logits  # They rank as their scores do, unless those have a bias or are summed.
    if bias is not None or GROUPS is not None:
        left = tl.exp(logs)
        if bias is not None:
            left += tl.load(bias + experts, experts < EXPERTS, 0.0)
        left = _ranked(left, experts < EXPERTS)
    if GROUPS is not None:
        left = _within_best_groups(left, experts, EXPERTS, GROUPS)

    chosen = tl.zeros((ROWS, PADDED_PER_TOKEN), tl.int32)
    shares = tl.full((ROWS, PADDED_PER_TOKEN), -float("inf"), tl.float32)  # as logarithms, at first
    for turn in tl.static_range(PER_TOKEN):
        if given is None:
            expert = tl.argmax(left, 1)[:, None]
        else:
            expert = tl.load(given + rows * PER_TOKEN + turn, is_real, 0)
        own = tl.sum(tl.where(experts == expert, logs, 0.0), 1, keep_dims=True)
        chosen = tl.where(turns == turn, expert, chosen)
        shares = tl.where(turns == turn, own, shares)
        left = tl.where(experts == expert, -float("inf"), left)
    if RENORMALIZES:
        shares = tl.exp(shares - tl.max(shares, 1, keep_dims=True))
        shares /= tl.sum(shares, 1, keep_dims=True)
    else:
        shares = tl.exp(shares)
    if scales is not None:
        shares *= tl.load(scales + chosen).to(tl.float32)
    tl.store(choices + at, tl.where(is_real, chosen, EXPERTS), held)
    tl.store(weights + at, tl.where(is_real, shares, 0.0), held)


@kernel
def _sort(
    choices: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    num_choices: int,
    PER_TOKEN: tl.constexpr,
    TURN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program gives rows to the choices of one expert, after those of all earlier experts."""
    follow(EARLY)
    expert = tl.program_id(0)
    num_earlier = tl.zeros((TURN,), tl.int32)
    for first in range(0, num_choices, TURN):
        at = first + tl.arange(0, TURN)
        num_earlier += (tl.load(choices + at, at < num_choices, expert) < expert).to(tl.int32)
    end = tl.sum(num_earlier, 0)
    for first in range(0, num_choices, TURN):
        at = first + tl.arange(0, TURN)
        is_mine = tl.load(choices + at, at < num_choices, -1) == expert
        ranks = tl.cumsum(is_mine.to(tl.int32), 0)
        tl.store(tokens + end + ranks - 1, at // PER_TOKEN, is_mine)
        tl.store(places + at, end + ranks - 1, is_mine)
        end += tl.max(ranks, 0)
    tl.store(ends + expert, end)


def combine(
    launch: Launcher,
    parts: Tensor,
    routes: Routes,
    shared: SharedExpert | None,
    onto: Tensor | None,
) -> Tensor:
    """Sums each token's rows of `parts` by their weights, onto `onto` if there is one."""
    num_tokens, per_token = routes.weights.shape
    out = parts.new_empty((num_tokens, parts.shape[1])) if onto is None else onto
    grid, options = tile(num_tokens, out.shape[1], whole_rows=False)
    operands = parts, routes.places, routes.weights, *(shared or (None, None)), out, num_tokens
    launch(_combine, grid, *operands, PER_TOKEN=per_token, ADDS=onto is not None, **options)
    return out


@kernel
def _combine(
    parts: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_gates: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    PER_TOKEN: tl.constexpr,
    ADDS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    rows, columns, live = place(num_rows, WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if shared is not None:
        total = tl.load(shared + rows * WIDTH + columns, live, 0.0).to(tl.float32)
        total *= sigmoid(tl.load(shared_gates + rows, rows < num_rows, 0.0).to(tl.float32))
    for turn in tl.static_range(PER_TOKEN):
        shares = tl.load(weights + rows * PER_TOKEN + turn, rows < num_rows, 0.0)
        sources = tl.load(places + rows * PER_TOKEN + turn, rows < num_rows, 0).to(tl.int64)
        # Nothing has written the parts of padding.
        found = tl.load(parts + sources * WIDTH + columns, live & (shares != 0), 0.0)
        total += shares * found.to(tl.float32)
    if ADDS:
        total += tl.load(out + rows * WIDTH + columns, live, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, total, live)
