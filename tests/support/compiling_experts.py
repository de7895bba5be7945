"""The kernel that routes, as the published models launch it, for the scan of machine code."""

from dataclasses import replace

import torch

from support.compiling import DTYPE, WORDS, absent
from warmfleet.models.builder import ExpertGroups
from warmfleet.workers.gpu import experts
from warmfleet.workers.torch.ops import ExpertsLayer


def routings(gpu, launch):
    """Of DeepSeek V3, GLM-4.7, Nemotron 3 Super, and DeepSeek V4 with and without its table."""

    def biased(num_experts, per_token, function="sigmoid"):
        vector = absent(torch.float32, num_experts)
        return ExpertsLayer(None, None, per_token, True, vector, function, score_bias=vector)

    deepseek_4 = biased(256, 6, "sqrtsoftplus")
    for layer in (
        replace(biased(256, 8), groups=ExpertGroups(8, 4)),
        biased(160, 8),
        biased(512, 22),
        deepseek_4,
        replace(deepseek_4, score_bias=None, chosen=absent(torch.int32, 9, 6)),
    ):
        experts.route(launch, WORDS, layer, absent(DTYPE, 9, len(layer.scales)))


PARTS = {"routings": routings}
