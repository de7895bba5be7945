"""A mixture of experts in plain torch: what the kernels of every device are checked against."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.models.builder import ExpertGroups, ScoreFunction
from warmfleet.workers.torch.ops import ExpertsLayer, SharedExpert, activate, gates_and_ups

_SMALLEST = torch.finfo(torch.float32).tiny
_NEAR_TIE = 1e-6  # between two scores


def mix(layer: ExpertsLayer, x: Tensor, logits: Tensor, shared: SharedExpert | None) -> Tensor:
    """Returns the weighted sum of each token's experts. It waits for the device, to group them."""
    weights, chosen = route(layer, logits)
    # A choice is an index into the flattened [tokens, per token].
    by_expert = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=logits.shape[1]).tolist()
    rows = x[by_expert // layer.per_token]
    if layer.run_everywhere is None:
        results = run_experts(layer, rows, counts)
    else:
        results = layer.run_everywhere(run_experts, rows, counts)

    by_choice = results[by_expert.argsort()].unflatten(0, weights.shape)
    out: Tensor = (by_choice * weights[:, :, None]).sum(1)
    if shared:
        out.addcmul_(shared.result, shared.gates.sigmoid())
    return out.to(x.dtype)


def run_experts(layer: ExpertsLayer, rows: Tensor, counts: list[int]) -> Tensor:
    """Runs one expert after another, each on the next `counts[expert]` of the rows."""
    results = torch.empty_like(rows)
    for expert, (own, out) in enumerate(
        zip(rows.split(counts), results.split(counts), strict=True)
    ):
        if len(own):
            inward = layer.inward.expert(expert)
            outward = layer.outward.expert(expert)
            assert inward.activation
            inner = functional.linear(*inward.weight.plain(own), inward.bias)
            inner = activate(inward.activation, *gates_and_ups(inward.activation, inner))
            out.copy_(functional.linear(*outward.weight.plain(inner), outward.bias))
    return results


def route(layer: ExpertsLayer, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Carries out a `Routing` on the router's `logits`, [tokens, experts].

    Returns each token's weights, in float32, and its experts: both [tokens, per token].
    """
    logits = logits.float()
    log_scores = _log_scores(layer.score_function, logits)
    if layer.chosen is not None:
        chosen = layer.chosen.long()
    elif layer.ranks_by_logits:  # They still differ where scores have rounded to 0 or 1.
        chosen = _first_highest(logits, layer.per_token)
    else:
        ranking = log_scores.exp()
        if layer.score_bias is not None:
            ranking += layer.score_bias
        if layer.groups is not None:
            ranking = _within_best_groups(ranking, layer.groups)
        chosen = _first_highest(ranking, layer.per_token)

    # The softmax is `score / sum(scores)`, but cannot divide by scores that have all rounded to 0.
    own = log_scores.gather(1, chosen)
    weights = own.softmax(1) if layer.renormalizes else own.exp()
    if layer.scales is not None:
        weights = weights * layer.scales[chosen]
    return weights, chosen


def is_clearly_routed(layer: ExpertsLayer, logits: Tensor) -> Tensor:
    """Says, for each token, whether its experts win by more than rounding could change.

    Kernels round scores in other ways, so where two nearly tie they may rightly choose the other.
    """
    _, chosen = route(layer, logits)
    is_clear = torch.ones(len(logits), dtype=torch.bool, device=logits.device)
    if layer.ranks_by_logits:
        return is_clear
    # A tilt one way and then the other reverses every pair that is nearly level.
    tilt = _NEAR_TIE * torch.arange(logits.shape[1], device=logits.device)
    bias = 0 if layer.score_bias is None else layer.score_bias
    for tilted in (bias + tilt, bias - tilt):
        _, other = route(replace(layer, score_bias=tilted), logits)
        is_clear &= (other.sort().values == chosen.sort().values).all(1)
    return is_clear


def _log_scores(function: ScoreFunction, logits: Tensor) -> Tensor:
    match function:
        case "softmax":
            return logits.log_softmax(1)
        case "sigmoid":
            return functional.logsigmoid(logits)
        case "sqrtsoftplus":
            return functional.softplus(logits).clamp(min=_SMALLEST).log() / 2


def _within_best_groups(ranking: Tensor, groups: ExpertGroups) -> Tensor:
    """Returns `ranking` with -inf for the experts outside each token's best groups."""
    by_group = ranking.unflatten(1, (groups.count, -1))  # [tokens, groups, experts of a group]
    group_scores = by_group.topk(groups.num_summed, 2).values.sum(2)
    best_groups = _first_highest(group_scores, groups.per_token)
    is_out = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, False)
    limited: Tensor = by_group.masked_fill(is_out[:, :, None], -torch.inf)
    return limited.flatten(1)


def _first_highest(values: Tensor, count: int) -> Tensor:
    """Returns the columns of each row's highest values. Unlike `topk`, it breaks ties in order."""
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]
