"""Each field of a `Routing`, against transformers' GLM-4.5, whose router uses them all."""

from typing import ClassVar

import numpy as np
import pytest
import torch
import transformers

from support.families import SHAPE, randomize
from support.stepping import assert_scores_like_transformers, random_prompts
from support.torch_runners import ThreadRanks, plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models.builder import ExpertGroups, Mixture, Product, Routing
from warmfleet.models.config import LayerShape
from warmfleet.models.families.llama import Llama
from warmfleet.models.family import experts_shape
from warmfleet.models.matrix import Matrix
from warmfleet.models.registry import known_families, parse_config
from warmfleet.workers.torch.ops import ExpertsLayer
from warmfleet.workers.torch.reference import route

KEYS = {
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
PROMPTS = random_prompts(30)


class Glm(Llama):
    """As much of GLM-4.5 as `KEYS` needs."""

    ARCHITECTURES: ClassVar = {"glm4_moe": "Glm4MoeForCausalLM"}

    moe_intermediate_size: int
    n_routed_experts: int
    num_experts_per_tok: int
    n_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float

    def layer_shape(self, index):
        size = self.moe_intermediate_size
        groups = ExpertGroups(self.n_group, self.topk_group)
        experts = experts_shape(self.n_routed_experts, self.num_experts_per_tok, size, groups)
        return LayerShape(self.attention_shape(index), size, experts)

    def score_bias(self, layer):
        return layer.floats("mlp.gate.e_score_correction_bias", self.n_routed_experts)

    def feed_forward(self, ops, layer, x):
        routing = Routing(
            ops.linear(x, layer.router("mlp.gate")),
            per_token=self.num_experts_per_tok,
            renormalizes=self.norm_topk_prob,
            score_function="sigmoid",
            groups=ExpertGroups(self.n_group, self.topk_group),
            bias=self.score_bias(layer),
            scale=self.routed_scaling_factor,
        )
        mixture = Mixture(x, routing, layer.experts("mlp.experts", self.activation))
        return [mixture, ops.gated_mlp(x, layer.mlp("mlp.shared_experts", self.activation))]


@pytest.fixture
def write_glm(tmp_path, monkeypatch):
    monkeypatch.setitem(known_families(), "glm4_moe", Glm)

    def write(**changes):
        config = transformers.AutoConfig.for_model("glm4_moe", **SHAPE | KEYS | changes)
        randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
        return str(tmp_path)

    return write


def routing_of(num_experts, per_token=2, **fields):
    logits = Product(None, Matrix(np.zeros((num_experts, 4), np.float32)))
    return Routing(logits, per_token, **fields)


@pytest.mark.parametrize(("renormalizes", "num_ranks"), [(True, 1), (False, 2)])
def test_sigmoid_scores_with_groups_a_bias_and_a_scale_match_transformers(
    write_glm, renormalizes, num_ranks
):
    folder = write_glm(norm_topk_prob=renormalizes)
    assert_scores_like_transformers(ThreadRanks(folder, num_ranks), folder, PROMPTS, sizes=[28])


def test_a_bias_on_the_scores_that_the_family_leaves_unread_is_refused(write_glm, monkeypatch):
    monkeypatch.setattr(Glm, "score_bias", lambda self, layer: None)
    with pytest.raises(ModelError, match="e_score_correction_bias"):
        plain_runner(write_glm())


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


def test_groups_that_do_not_divide_the_experts_are_refused_with_the_config(write_glm):
    keys = {"model_type": "glm4_moe", "norm_topk_prob": True, **SHAPE, **KEYS, "n_group": 5}
    with pytest.raises(ModelError, match="no valid n_group"):
        parse_config("m", keys)


def test_the_scale_joins_each_experts_own():
    scales = np.array([1, 2], np.float32)
    assert routing_of(2).expert_scales() is None
    assert routing_of(2, scales=scales, scale=3.0).expert_scales().tolist() == [3, 6]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"score_function": "sigmoid"}, "sigmoid scores"),
        ({"groups": ExpertGroups(2, 1)}, "groups of experts"),
        ({"bias": np.zeros(4, np.float32)}, "a bias on the scores"),
    ],
)
def test_a_device_refuses_by_name_what_it_has_no_kernel_for(fields, name):
    routing_of(4, scale=2.0).require_plain_softmax("an abacus")
    with pytest.raises(ModelError, match=f"with {name}, .* on an abacus"):
        routing_of(4, **fields).require_plain_softmax("an abacus")


@pytest.mark.parametrize("groups", [(5, 2, 1), (6, 1, 1), (2, 3, 1), (4, 2, 4), (0, 0, 1)])
def test_groups_that_cannot_give_a_token_its_experts_are_refused(groups):
    with pytest.raises(ModelError, match="cannot choose 3 of its 12 experts"):
        routing_of(12, 3, groups=ExpertGroups(*groups))
