"""In bfloat16, a request gets the same bits under any schedule as it does alone and cold."""

import collections
import functools
from dataclasses import dataclass

import numpy as np
import pytest

from support.adapters import write_adapter
from support.engines import Driver, Oracle
from support.families import VOCAB_SIZE, family_folder
from support.stepping import small_options
from support.sweeps import sweep
from warmfleet.models import open_checkpoint
from warmfleet.models.lora import read_adapter
from warmfleet.wire.generation import Choice
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.cpu.sizing import pool_layout
from warmfleet.workers.start.build import build_runner

NUM_TOKENS = 14
MAX_LEN = 704
SETTINGS = [
    {},
    {"temperature": 1.0, "top_p": 0.9, "states_seed": True},
    {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.3, "states_seed": True},
    {"temperature": 1.2, "min_p": 0.01, "n": 2},
]
USES = ["hit_local", "hit_host", "hit_peer", "hit_disk", "preemptions", "accepted", "rejected"]


@dataclass(frozen=True)
class Asked:
    prompt: list
    settings: dict


@functools.cache
def adapters_of(family):
    """One adapter of low rank only, and one that also replaces a norm."""
    base = family_folder(family)
    low_rank = {"target_modules": ["q_proj", "o_proj"]}
    folders = (
        write_adapter(base, 1, **low_rank),
        write_adapter(base, 2, modules_to_save=["input_layernorm"], **low_rank),
    )
    return [read_adapter(folder, 8) for folder in folders]


def start(family, block_size=16, pool_tokens=2 * MAX_LEN, budget=1024, threads=1, **options):
    """Returns an engine whose pool holds about so many tokens."""
    model = {"dtype": "bfloat16", "device": "cpu", "max_model_len": MAX_LEN}
    model |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    model |= {"block_size": block_size, "max_num_batched_tokens": budget}
    groups = groups_of(family, block_size)
    num_blocks = groups.blocks_to_run(pool_tokens, block_size) + 8 * groups.tail_width
    runner = build_runner(small_options(family_folder(family), num_blocks=num_blocks, **model))
    assert runner.info.spec.is_exact
    runner.set_num_threads(threads)
    driver = Driver(runner, **options)
    for adapter in adapters_of(family):
        driver.engine.add_adapter(adapter)
    return driver


def groups_of(family, block_size):
    return pool_layout(open_checkpoint(family_folder(family)).config, block_size, "bfloat16").groups


def draw_workload(rng, family):
    """Prompts on nested prefixes, which are long enough for attention to cut them into parts."""
    trunk, branch = rng.integers(0, VOCAB_SIZE, (2, 600)).tolist()
    prefixes = [[], trunk[:70], trunk[:300], trunk[:300], trunk[:300] + branch[:290], branch[:500]]
    adapters = ["", "", *(each.digest for each in adapters_of(family))]
    workload = []
    for _ in range(10):
        own = rng.integers(0, VOCAB_SIZE, rng.integers(1, 60)).tolist()
        settings = SETTINGS[rng.integers(len(SETTINGS))] | {
            "adapter": adapters[rng.integers(len(adapters))],
            "logprobs": int(rng.integers(0, 6)),
            "seed": int(rng.integers(2**63)),
        }
        workload.append(Asked(prefixes[rng.integers(len(prefixes))] + own, settings))
    return workload


def bits_of(answer, choice):
    """Each token of a choice, with its log-probability and its best rivals."""
    return [
        (token, each.chosen.tobytes(), each.top_ids.tobytes(), each.top.tobytes())
        for token, each in zip(answer.tokens[choice], answer.logprobs[choice], strict=True)
    ]


def answer_alone(family, workload):
    driver = start(family, speculation="off", enable_prefix_caching=False)
    return [driver.generate(each.prompt, NUM_TOKENS, **each.settings) for each in workload]


def draw_engine(rng, family, block_size, oracle, folder):
    return start(
        family,
        block_size,
        pool_tokens=int(rng.choice([MAX_LEN, MAX_LEN, 3 * MAX_LEN])),
        budget=int(rng.choice([37, 150, 1024])),
        threads=int(rng.choice([1, 2])),
        host_blocks=int(rng.choice([0, 3000 // block_size])),
        drafter=oracle,
        max_num_seqs=int(rng.choice([4, 16])),
        **({"disk_cache_dir": folder} if folder else {}),
    )


def check_round(rng, driver, workload, references, peer=None):
    """Sends the workload in a drawn order and at drawn times, and counts how it was served.

    Some requests come as they do after a failover, with the tokens that another worker gave.
    """
    sent, before = [], driver.stats
    for index in rng.permutation(len(workload)):
        asked, reference = workload[index], references[index]
        num_known = int(rng.choice([0, 0, rng.integers(1, NUM_TOKENS)]))
        choices = [Choice(i, tuple(each[:num_known])) for i, each in reference.tokens.items()]
        source = peer and PullSource(peer, len(asked.prompt) // driver.spec.block_size)
        more = {"choices": choices, "hint": CacheHint(source=source)}
        answer = driver.submit(asked.prompt, NUM_TOKENS, **asked.settings, **more)
        sent.append((answer, reference, num_known))
        for _ in range(rng.choice([0, 0, 1, 5])):
            driver.step()
            driver.mover.finish_all()
    driver.run()

    uses, after = collections.Counter(), driver.stats
    for answer, reference, num_known in sent:
        for choice in reference.tokens:
            assert bits_of(answer, choice) == bits_of(reference, choice)[num_known:]
        uses.update({name: getattr(answer.report, name) for name in USES if "hit" in name})
    uses["preemptions"] = after.preemptions - before.preemptions
    uses["accepted"] = after.accepted_tokens - before.accepted_tokens
    uses["rejected"] = after.drafted_tokens - before.drafted_tokens - uses["accepted"]
    return uses


def check_scores(driver, workload, references):
    """An answer that is scored as a prompt gets the log-probabilities that it was sampled with."""
    scored = [
        driver.submit(
            asked.prompt + reference.tokens[0],
            1,
            prompt_logprobs=asked.settings["logprobs"],
            adapter=asked.settings["adapter"],
        )
        for asked, reference in zip(workload, references, strict=True)
    ]
    driver.run()
    for answer, reference in zip(scored, references, strict=True):
        scores = answer.start.prompt_logprobs
        for name in ("chosen", "top_ids", "top"):
            sampled = np.concatenate([getattr(each, name) for each in reference.logprobs[0]])
            assert getattr(scores, name)[-NUM_TOKENS:].tobytes() == sampled.tobytes()


@sweep("family", ["qwen3", "gemma-3", "gpt-oss", "qwen3.5-moe", "granite-4-h"])
def test_no_schedule_changes_a_bit(family, tmp_path):
    uses = collections.Counter()
    for seed, block_size in enumerate([16, 8, 32]):
        rng = np.random.default_rng(seed)
        workload = draw_workload(rng, family)
        references = answer_alone(family, workload)
        oracle = Oracle(seed=seed)
        for asked, reference in zip(workload, references, strict=True):
            oracle.texts += [asked.prompt + each for each in reference.tokens.values()]

        folder = tmp_path / str(seed) if seed % 2 else None
        first, second = (draw_engine(rng, family, block_size, oracle, folder) for _ in range(2))
        second.mover.peers["first"] = first
        uses += check_round(rng, first, workload, references)
        uses += check_round(rng, first, workload, references)
        uses += check_round(rng, second, workload, references, peer=None if folder else "first")
        check_scores(second, workload, references)
    assert [name for name in USES if not uses[name]] == []


def test_the_comparison_sees_one_bit_that_depends_on_the_batch():
    rng = np.random.default_rng(0)
    workload = draw_workload(rng, "qwen3")[:4]
    references, driver = answer_alone("qwen3", workload), start("qwen3")
    launch = driver.runner.launch

    def launch_with_a_fault(plan):
        launched = launch(plan)
        if len(plan.context_lens) > 1:  # The last bit of a key in the last sequence's first block.
            driver.runner.blocks.in_host[plan.block_tables[-1, 0], 0] ^= 1
        return launched

    driver.runner.launch = launch_with_a_fault
    with pytest.raises(AssertionError):
        check_round(rng, driver, workload, references)
