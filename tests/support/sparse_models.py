"""Models whose indexers choose from many keys, of which many tie, and their reference."""

import functools
import importlib

from support.families import write_family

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


def write_with_ties(folder, name, monkeypatch, **changes):
    """Also makes transformers break ties as we do. Left to itself, it takes any."""
    for model_type in ("deepseek_v32", "glm_moe_dsa", "deepseek_v4"):
        module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        in_order = functools.partial(module.select_topk_indices, deterministic=True)
        monkeypatch.setattr(module, "select_topk_indices", in_order)
    return write_family(folder, name, **_CHANGES[name] | changes)
