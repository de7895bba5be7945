import itertools
import shutil
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from support.families import edit_config, family_folder
from support.placement import prompt
from warmfleet.cache.reuse_hints import END_TURN, TOOL_USE, UNFINISHED
from warmfleet.core.errors import ConfigError
from warmfleet.models import open_checkpoint
from warmfleet.models.quantization import Quantization
from warmfleet.models.registry import parse_config
from warmfleet.models.sizes import WORKING_BYTES, count_weight_bytes, estimate_rank
from warmfleet.simulator.options import SimulationOptions, Workload
from warmfleet.simulator.replay import replay
from warmfleet.simulator.sizing import (
    GIB,
    blocks_that_fit,
    tier_blocks,
)
from warmfleet.simulator.sweep import clairvoyant_hit_rates
from warmfleet.simulator.trace import Trace, TraceRequest
from warmfleet.simulator.workloads import generate

LLAMA_8B = parse_config(
    "8b",
    {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
)


def ask(arrival_s, hashes, num_output=1):
    return TraceRequest(arrival_s, 16 * len(hashes) + 4, num_output, hashes)


def run(requests, **options):
    defaults = {"workers": 1, "num_blocks": 1000, "prefill_tokens_per_s": 100}
    return replay(Trace.of(16, requests), SimulationOptions.parse(defaults | options))


def test_times_and_hits_are_those_worked_out_by_hand():
    outcome = run([ask(0, prompt(a=6)), ask(0.5, prompt(a=6, b=1)), ask(10, prompt(c=1))])
    assert outcome.hit_rate == 96 / (100 + 116 + 20)
    assert outcome.mean_ttft_s == pytest.approx((1.0 + (0.5 + 0.2) + 0.2) / 3)
    assert outcome.utilization == pytest.approx(1.4 / 10.2)


def test_a_running_sequence_holds_its_blocks():
    requests = [ask(0, prompt(a=6), num_output=21), ask(1, prompt(b=6))]
    pace = {"decode_tokens_per_s": 2, "interference": False}
    roomy, tight = (run(requests, num_blocks=n, **pace) for n in (15, 14))
    assert (roomy.mean_ttft_s, tight.mean_ttft_s) == pytest.approx((1, (1 + 11) / 2))


def test_a_prompt_larger_than_the_pool_is_refused_and_the_others_run():
    requests = [ask(0, prompt(a=8)), ask(1, prompt(b=6), num_output=999), ask(2, prompt(b=6))]
    outcome = run(requests, num_blocks=8)
    assert (outcome.num_refused, outcome.hit_rate) == (1, 96 / (132 + 200))
    with pytest.raises(ConfigError, match="No prompt"):
        run(requests, num_blocks=2)


@pytest.mark.parametrize("gap_s", [0, 0.1])
def test_a_cold_burst_computes_its_prefix_once_in_the_fleet(gap_s):
    requests = [ask(gap_s * n, prompt(document=64, **{f"user{n}": 2}), 16) for n in range(32)]
    outcome = run(requests, workers=4, prefill_tokens_per_s=250)
    assert outcome.hit_rate == 31 * 1024 / (32 * 1060)
    assert outcome.peer_hit_rate == 3 * 1024 / (32 * 1060)
    assert run(requests, workers=4, pull_tokens_per_s=0).peer_hit_rate == 0


def test_chats_that_fit_two_pools_but_not_one_stay_cached():
    random, requests = np.random.default_rng(0), []
    for turn in range(6):
        for user in random.permutation(12):
            hashes = prompt(system=16, **{f"user{user}": 30 + 4 * turn})
            requests.append(ask(len(requests) * 1.5, hashes, 16))
    fleet = {"workers": 2, "num_blocks": 400, "prefill_tokens_per_s": 250}
    outcome = run(requests, **fleet)
    assert outcome.hit_rate == run(requests, num_blocks=10_000).hit_rate
    assert outcome.mean_ttft_s < run(requests, **fleet, routing="round-robin").mean_ttft_s / 2


@pytest.mark.parametrize("workload", get_args(Workload))
def test_a_fleet_is_close_to_one_pool_and_below_the_bound(workload):
    trace = generate(workload, 600)
    fleet = SimulationOptions(workers=4, num_blocks=500, eviction="lru", prefill_tokens_per_s=2e4)
    fleet = fleet.model_copy(update={"interference": False})  # It would slow one pool the most.
    outcome = replay(trace, fleet)
    blind = replay(trace, fleet.model_copy(update={"routing": "round-robin"}))
    # As fast as the fleet, because a long queue is served cached prompts first, and hits more.
    as_one = {"workers": 1, "num_blocks": 2000, "prefill_tokens_per_s": 8e4}
    one_pool = replay(trace, fleet.model_copy(update=as_one))
    assert blind.hit_rate < 0.95 * one_pool.hit_rate < outcome.hit_rate
    assert outcome.hit_rate <= clairvoyant_hit_rates(trace, [2000])[0]
    assert outcome.mean_ttft_s < blind.mean_ttft_s


def test_busy_workers_share_the_load_evenly():
    fleet = SimulationOptions(workers=4, num_blocks=500, prefill_tokens_per_s=3000)
    outcome = replay(generate("chat", 1000), fleet)
    assert outcome.utilization > 0.4
    assert outcome.load_imbalance < 1.1


def test_a_seed_fixes_the_traffic():
    a, b, c = (generate("shifting", 100, seed=seed).num_prompt_tokens for seed in (1, 1, 2))
    assert a == b != c


@given(st.text("abcde", min_size=1, max_size=10), st.integers(1, 3))
def test_the_clairvoyant_bound_is_the_best_of_all_choices(names, capacity):
    hits = {frozenset(): 0}  # the most that can end with each content of the cache
    for name in names:
        before, hits = hits, {}
        for held, count in before.items():
            for kept in itertools.combinations(held | {name}, min(capacity, len(held | {name}))):
                hits[frozenset(kept)] = max(hits.get(frozenset(kept), 0), count + (name in held))
    trace = Trace.of(16, [ask(n, prompt(**{name: 1})) for n, name in enumerate(names)])
    assert clairvoyant_hit_rates(trace, [capacity]) == [16 * max(hits.values()) / (20 * len(names))]


def test_blocks_follow_from_the_models_shape():
    weight_bytes, token_bytes = 2 * 8_030_261_248, 128 * 1024  # Llama 3 8B's known figures
    wanted = (72 * GIB - weight_bytes - WORKING_BYTES) // (512 * token_bytes)
    whole = estimate_rank(LLAMA_8B, 1, 512)
    assert blocks_that_fit(whole, 72 * GIB) == wanted
    half = estimate_rank(LLAMA_8B, 2, 512)
    assert blocks_that_fit(half, 72 * GIB) == pytest.approx(2 * wanted + 239, abs=2)
    in_fp8 = replace(LLAMA_8B, quantization=Quantization("fp8", (128, 128)))
    assert blocks_that_fit(estimate_rank(in_fp8, 1, 512), 72 * GIB) > wanted
    with pytest.raises(ConfigError, match=r"15\.0 GiB for weights"):
        blocks_that_fit(whole, 16 * GIB)


def test_a_checkpoints_own_head_takes_its_room_in_each_block(tmp_path):
    folder = shutil.copytree(family_folder("glm-4.5"), tmp_path / "model")
    num_blocks = []
    for num_heads in (0, 1):
        edit_config(folder, num_nextn_predict_layers=num_heads)
        num_blocks.append(tier_blocks(SimulationOptions(model=str(folder), host_cache_gb=1), 16)[0])
    assert 1.5 < num_blocks[0] / num_blocks[1] < 1.6  # a third layer, and a state


@pytest.mark.parametrize("name", ["gemma-4", "gemma-4-moe", "gpt-oss", "qwen3.5-moe"])
def test_the_weights_are_counted_from_the_config_alone(name):
    with safe_open(f"{family_folder(name)}/model.safetensors", "pt") as file:
        shapes = [file.get_slice(key).get_shape() for key in list(file.keys())]
    stored = sum(2 * np.prod(shape) for shape in shapes if len(shape) > 1)
    config = open_checkpoint(family_folder(name)).config
    assert count_weight_bytes(config, 1) == pytest.approx(stored, rel=0.03)


def test_an_fp8_cache_doubles_the_pool():
    ranks = [estimate_rank(LLAMA_8B, 1, 512, kind) for kind in ("auto", "fp8")]
    blocks = [blocks_that_fit(rank, 72 * GIB) for rank in ranks]
    assert blocks[1] // 2 == blocks[0]


@pytest.mark.parametrize(
    ("name", "num_reused"), [("gemma-3", 50), ("mistral-window", 50), ("qwen3.5", 40)]
)
def test_a_hit_needs_a_window_or_a_state(name, num_reused):
    """The first request leaves windows all along, but no state after the system prompt."""
    prompts = [prompt(system=10, **{user: 20}) for user in "abc"] + [prompt(system=10, c=20, d=5)]
    requests = [ask(100 * i, hashes) for i, hashes in enumerate(prompts)]
    outcome = run(requests, model=family_folder(name), gpu_memory_gb=80)
    num_tokens = sum(each.num_prompt_tokens for each in requests)
    assert outcome.hit_rate == 16 * num_reused / num_tokens


def there_and_back(**options):
    """A prompt of 100 tokens is pushed out of its pool by another, and comes again."""
    requests = [ask(100 * i, prompt(**{name: 6})) for i, name in enumerate("aba")]
    return run(requests, num_blocks=7, **options)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_prefix_comes_back_from_a_tier_at_its_rate(tier):
    outcome = there_and_back(**{f"{tier}_blocks": 12, f"{tier}_tokens_per_s": 960})
    assert outcome.hit_rate == getattr(outcome, f"{tier}_hit_rate") == 96 / 300
    assert outcome.mean_ttft_s == pytest.approx((1 + 1 + (0.1 + 0.04)) / 3)
    assert there_and_back().hit_rate == 0


def test_the_host_is_asked_before_the_disk_and_a_disk_slower_than_computing_is_not():
    both = there_and_back(host_blocks=12, disk_blocks=12)
    assert (both.host_hit_rate, both.disk_hit_rate) == (96 / 300, 0)
    assert there_and_back(disk_blocks=12, disk_tokens_per_s=90).hit_rate == 0


def test_a_full_disk_drops_the_tail_of_what_was_used_longest_ago():
    assert there_and_back(disk_blocks=10).disk_hit_rate == 64 / 300


def test_workers_share_the_disk_but_not_their_host_memory():
    requests = [ask(0, prompt(a=6)), ask(100, prompt(a=6))]
    fleet = {"workers": 2, "routing": "round-robin"}
    assert run(requests, **fleet, disk_blocks=12).disk_hit_rate == 96 / 200
    assert run(requests, **fleet, host_blocks=12).hit_rate == 0


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("name", ["gemma-3", "qwen3.5"])
def test_a_window_or_a_state_comes_back_from_a_tier_too(name, tier):
    prompts = [prompt(**{f"user{n}": 20}) for n in [*range(30), 0]]
    requests = [ask(100 * i, hashes) for i, hashes in enumerate(prompts)]
    fleet = {"model": family_folder(name), "gpu_memory_gb": 80, "num_blocks": 200}
    assert run(requests, **fleet).hit_rate == 0
    assert run(requests, **fleet, **{f"{tier}_blocks": 10_000}).hit_rate == 320 / (31 * 324)


def test_tiers_are_sized_in_gib_from_the_model():
    folder = family_folder("mistral-window")
    sizes = {"model": folder, "host_cache_gb": 1, "disk_cache_gb": 4}
    host, disk = tier_blocks(SimulationOptions(**sizes), 16)
    config = open_checkpoint(folder).config
    budget = GIB + WORKING_BYTES + count_weight_bytes(config, 1)
    assert host == disk // 4 == blocks_that_fit(estimate_rank(config, 1, 16), budget)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_cache_gb": 1}, "needs --model"),
        ({"disk_cache_gb": 1, "disk_blocks": 5}, "not both"),
        ({"disk_blocks": 2**27}, "more than"),
    ],
)
def test_a_tier_that_cannot_be_sized_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        there_and_back(**options)


def test_a_fleet_gains_from_knowing_how_turns_end():
    random, requests = np.random.default_rng(0), []
    for user in range(24):
        now_s = 0.0
        while now_s < 1500:
            ending, pause_s = (END_TURN, 200) if random.random() < 0.3 else (TOOL_USE, 10)
            requests.append(replace(ask(now_s, prompt(**{f"user{user}": 10})), ending=ending))
            now_s += pause_s * random.lognormal(0, 0.5)
    fleet = {"workers": 2, "num_blocks": 35, "prefill_tokens_per_s": 1000}
    blind = run([replace(each, ending=UNFINISHED) for each in requests], **fleet)
    assert run(requests, **fleet).hit_rate > blind.hit_rate + 0.03
