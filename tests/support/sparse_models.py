"""Models whose indexers choose from many keys, of which many tie, and their reference."""

import functools
import importlib
from dataclasses import replace

import numpy as np

from support.families import VOCAB_SIZE, family_folder, write_family
from support.stepping import plan_of, random_prompts, reference_logprobs, score
from warmfleet.models.families.deepseek_v32 import DeepseekV32
from warmfleet.workers.runner.base import run_step

NAMES = ["deepseek-v3.2", "glm-5", "deepseek-v4"]
# With two heads, a quarter of all keys score exactly 0. Each layer takes more than a round of keys.
_TIED = {"index_n_heads": 2, "index_topk": 67}
_CHANGES = {
    "deepseek-v3.2": _TIED | {"kv_lora_rank": 40},
    "glm-5": _TIED | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    # It has the published rates and window.
    "deepseek-v4": _TIED
    | {"compress_rate_csa": 4, "compress_rate_hca": 128, "sliding_window": 128},
}
# Scores either tie or differ by more than rounding, and no head's is within rounding of 0. With
# most seeds one is, and then two right programs choose different keys.
TIED_PROMPTS = [np.random.default_rng(10).integers(0, VOCAB_SIZE, 400).tolist()]


def write_with_ties(folder, name, monkeypatch, **changes):
    """Also makes transformers break ties as we do. Left to itself, it takes any."""
    for model_type in ("deepseek_v32", "glm_moe_dsa", "deepseek_v4"):
        module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        in_order = functools.partial(module.select_topk_indices, deterministic=True)
        monkeypatch.setattr(module, "select_topk_indices", in_order)
    return write_family(folder, name, **_CHANGES[name] | changes)


def assert_hides_the_first_token(start, monkeypatch):
    """As a prediction head's layer must: the rest then scores as a text of its own does."""
    layer_shape = DeepseekV32.layer_shape

    def hiding(family, index):
        layer = layer_shape(family, index)
        return replace(layer, mixer=replace(layer.mixer, first_key=1))

    monkeypatch.setattr(DeepseekV32, "layer_shape", hiding)
    folder, (prompt,) = family_folder("glm-5"), random_prompts(18)
    expected = reference_logprobs(folder, prompt[1:])[range(16), prompt[2:]]
    np.testing.assert_allclose(score(start(folder), prompt).chosen[1:], expected, atol=1e-3)


def assert_a_cached_last_token_stores_nothing(runner):
    """Its block is shared. Another token stands for a run that rounds otherwise than the first."""
    info = runner.info
    prompt = list(range(1, 1 + info.spec.block_size))
    tables = np.array([[1]], np.int32)
    run_step(runner, plan_of(info, [prompt], [0], tables))
    again = plan_of(info, [[*prompt[:-1], 99]], [len(prompt) - 1], tables)

    def shared_block():
        data = np.zeros((1, info.block_bytes), np.uint8)
        runner.blocks.read(tables[0], data, np.zeros(1, np.int32))
        return data.tobytes()

    before = shared_block()
    run_step(runner, replace(again, kv_slots=again.kv_slots + info.spec.block_size))
    assert shared_block() == before
    run_step(runner, again)
    assert shared_block() != before
