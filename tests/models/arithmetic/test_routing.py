"""Each field of a `Routing`, in the plain torch that kernels are checked against."""

import numpy as np
import pytest
import torch

from support.families import FAMILIES, SHAPE, family_folder, write_family
from support.stepping import assert_scores_like_transformers, random_prompts
from support.torch_runners import plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models.builder import ExpertGroups, Product, Routing
from warmfleet.models.matrix import Matrix
from warmfleet.models.registry import parse_config
from warmfleet.models.weights import LayerWeights
from warmfleet.workers.torch.experts import is_clearly_routed, route
from warmfleet.workers.torch.ops import ExpertsLayer


def routing_of(num_experts, per_token=2, **fields):
    logits = Product(None, Matrix(np.zeros((num_experts, 4), np.float32)))
    return Routing(logits, per_token, **fields)


def test_weights_that_are_not_renormalized_match_transformers(tmp_path):
    folder = write_family(tmp_path, "glm-4.5", norm_topk_prob=False)
    assert_scores_like_transformers(plain_runner(folder), folder, random_prompts(30), sizes=[28])


def test_a_bias_on_the_scores_that_the_family_leaves_unread_is_refused(monkeypatch):
    floats = LayerWeights.floats

    def all_but_the_bias(self, name, *shape):
        return None if "correction" in name else floats(self, name, *shape)

    monkeypatch.setattr(LayerWeights, "floats", all_but_the_bias)
    with pytest.raises(ModelError, match="e_score_correction_bias"):
        plain_runner(family_folder("glm-4.5"))


def test_only_a_near_tie_for_the_last_place_makes_a_choice_unclear():
    layer = ExpertsLayer(None, None, 2, True, None, "sigmoid", score_bias=torch.zeros(3))
    logits = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 0, 1e-6], [1, 0, 1e-3]])
    assert is_clearly_routed(layer, logits).tolist() == [True, False, False, True]


def test_a_table_names_the_experts_and_the_scores_weigh_them():
    chosen = torch.tensor([[2, 0]], dtype=torch.int32)
    layer = ExpertsLayer(None, None, 2, True, None, "sqrtsoftplus", chosen=chosen)
    logits = torch.tensor([[1.0, 9.0, 4.0]]).expm1().log()  # whose softplus is 1, 9 and 4
    weights, experts = route(layer, logits)
    assert experts.tolist() == [[2, 0]]
    torch.testing.assert_close(weights, torch.tensor([[2 / 3, 1 / 3]]))


@pytest.mark.parametrize("expert", [-1, 4])
def test_a_table_that_names_no_expert_is_refused(expert):
    with pytest.raises(ModelError, match="beyond its 4"):
        routing_of(4, table=np.array([[0, expert]], np.int32))


@pytest.mark.parametrize(("num_summed", "experts"), [(1, [0, 1]), (2, [2, 3])])
def test_a_group_ranks_by_the_sum_of_its_best_softmax_scores(num_summed, experts):
    shares = torch.tensor([[0.4, 0.05, 0.3, 0.25]])
    layer = ExpertsLayer(None, None, 2, False, None, groups=ExpertGroups(2, 1, num_summed))
    weights, chosen = route(layer, shares.log())
    assert chosen.tolist() == [experts]
    torch.testing.assert_close(weights, shares[:, experts])


def test_sigmoid_scores_that_round_to_zero_still_give_weights():
    layer = ExpertsLayer(None, None, 2, True, None, score_function="sigmoid")
    weights, chosen = route(layer, torch.tensor([[-300.0, -200.0, -200.0]]))
    assert (chosen.tolist(), weights.tolist()) == ([[1, 2]], [[0.5, 0.5]])


def test_groups_that_do_not_divide_the_experts_are_refused_with_the_config():
    keys = {"model_type": "glm4_moe", **SHAPE, **FAMILIES["glm-4.5"][2], "n_group": 5}
    with pytest.raises(ModelError, match="no valid n_group"):
        parse_config("m", keys)


def test_the_scale_joins_each_experts_own():
    scales = np.array([1, 2], np.float32)
    assert routing_of(2).expert_scales() is None
    assert routing_of(2, scales=scales, scale=3.0).expert_scales().tolist() == [3, 6]


@pytest.mark.parametrize("groups", [(5, 2, 1), (6, 1, 1), (2, 3, 1), (4, 2, 4), (0, 0, 1)])
def test_groups_that_cannot_give_a_token_its_experts_are_refused(groups):
    with pytest.raises(ModelError, match="cannot choose 3 of its 12 experts"):
        routing_of(12, 3, groups=ExpertGroups(*groups))
