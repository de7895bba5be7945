"""Kinds of routing with awkward logits, for checking each device's kernel against plain torch."""

import torch

from warmfleet.models.builder import ExpertGroups
from warmfleet.workers.torch.ops import ExpertsLayer

# The score function, whether it renormalizes, and what else it has.
ROUTINGS = {
    "deepseek": ("sigmoid", True, {"groups": ExpertGroups(5, 2), "bias": True}),
    "sigmoid": ("sigmoid", False, {}),
    "grouped-softmax": ("softmax", False, {"groups": ExpertGroups(3, 1, 1)}),
    "sqrtsoftplus": ("sqrtsoftplus", True, {"bias": True}),
    "table": ("sqrtsoftplus", True, {"table": True}),
}


def routing_case(name, where="cpu"):
    """Returns a layer with no weights that takes 3 of 15 experts, and logits for 21 tokens."""
    function, renormalizes, has = ROUTINGS[name]
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(21, 15, generator=generator)
    logits[0] = 0  # ties
    logits[1] -= 12
    logits[2] -= 300  # Sigmoids round to 0.
    bias = torch.randn(15, generator=generator) / 4 - 1  # Some sums are negative.
    chosen = torch.randint(15, (21, 3), generator=generator, dtype=torch.int32)
    layer = ExpertsLayer(
        *(None, None, 3, renormalizes, torch.linspace(1, 2, 15, device=where), function),
        groups=has.get("groups"),
        score_bias=bias.to(where) if "bias" in has else None,
        chosen=chosen.to(where) if "table" in has else None,
    )
    return layer, logits.to(where)
