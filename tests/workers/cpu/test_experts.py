"""The CPU's choice of experts, against plain torch's."""

import numpy as np
import pytest

from support.routings import ROUTINGS, routing_case
from warmfleet.models.builder import Product, Routing
from warmfleet.models.matrix import Matrix
from warmfleet.workers.cpu.experts import ExpertChooser
from warmfleet.workers.cpu.machine import activations
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.torch.experts import route


def mixed_weights(layer, logits):
    """Returns [tokens, experts], from experts that each give their own unit vector."""
    num_rows, num_experts = logits.shape
    routing = Routing(
        Product(None, Matrix(np.zeros((num_experts, 4), np.float32))),
        layer.per_token,
        layer.renormalizes,
        layer.scales.numpy(),
        layer.score_function,
        layer.groups,
        bias=None if layer.score_bias is None else layer.score_bias.numpy(),
        table=None if layer.chosen is None else layer.chosen.numpy()[::-1].copy(),
    )
    chooser = ExpertChooser(num_experts, layer.per_token, num_rows, block_rows=4)
    rows, token_ids = np.array([num_rows]), np.arange(num_rows, dtype=np.int32)[::-1].copy()
    calls, groups = chooser.route(rows, logits, routing, token_ids)
    Threads(1).program(calls)()

    results, out = activations(chooser.num_choices, num_experts), activations(num_rows, num_experts)
    for expert, first, count in groups.blocks[: groups.num_blocks[0]]:
        results[first : first + count, expert] = 1
    Threads(1).program([chooser.combine(rows, results, out, num_experts, adds=False)])()
    return out[:, :num_experts]


@pytest.mark.parametrize("case", ROUTINGS)
def test_the_kernel_routes_as_plain_torch_does(case):
    layer, logits = routing_case(case)
    weights, chosen = route(layer, logits)
    expected = (0 * logits).scatter_add(1, chosen, weights)
    np.testing.assert_allclose(mixed_weights(layer, logits.numpy()), expected, 1e-4, 1e-30)


@pytest.mark.parametrize("case", ROUTINGS)
def test_logits_that_are_not_finite_harm_no_other_token(case):
    layer, logits = routing_case(case)
    expected = mixed_weights(layer, logits.numpy())
    logits[3], logits[4, ::2], logits[5] = np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(mixed_weights(layer, logits.numpy())[6:], expected[6:])
