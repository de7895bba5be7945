"""Prediction heads as drafters, from the engine down to each device's kernels."""

import functools
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from support.adapters import adapter_folder
from support.engines import Driver
from support.families import edit_tensors, trained
from support.heads import (
    SEQS,
    Eagle,
    Mtp,
    WatchedDriver,
    assert_drafts_well,
    assert_same_answers,
    converse,
    options_of,
    with_head,
    without_head,
)
from support.stepping import random_prompts, small_options
from support.towers import ask_about_images, load_tower, logprobs_of, tower_folder
from warmfleet.cache.hashing import hash_blocks
from warmfleet.core.ownership import ForgetOrder
from warmfleet.models.lora import read_adapter
from warmfleet.workers.parallel.links import RankGroup
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.start.build import build_runner

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
MTP_FAMILIES = [
    "qwen3.5-moe",
    "qwen3-next",
    "glm-4.5",
    "deepseek-v3",
    "glm-4.7-flash",
    "nemotron-3",
]
EAGLES = {
    "original": (Eagle, "llama-3", "original"),
    "specforge": (Eagle, "gpt-oss", "specforge"),
    "speculators": (Eagle, "qwen2", "speculators"),
}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    @functools.cache
    def written(name):
        kind, *arguments = EAGLES.get(name, (Mtp, name))
        return kind(tmp_path_factory.mktemp("head"), *arguments)

    return written


@pytest.mark.parametrize(
    "name", ["qwen3.5", "speculators", *map(slow, [*MTP_FAMILIES, "original", "specforge"])]
)
def test_a_head_guesses_as_its_paper_does_and_changes_no_answer_and_no_hit(heads, name):
    head = heads(name)
    driver = with_head(head)
    found, expected = converse(driver), converse(without_head(head))
    assert_same_answers(found, expected)
    assert [each.report for each in found] == [each.report for each in expected]
    assert found[-1].report.num_cached_tokens == 48
    assert_drafts_well(driver)
    assert driver.worst_error(head, most=25) < 1e-3


def cached_blocks(driver, text):
    """The bytes of the blocks that hold a text's keys and values."""
    root = next(iter(driver.answers.values())).submission.root
    block_ids = driver.engine.pool.lookup(hash_blocks(root, text, driver.spec.block_size))
    return driver.runner.blocks.in_host[block_ids]


@pytest.mark.parametrize("name", ["glm-4.5", slow("original")])
def test_a_blocks_bytes_do_not_depend_on_how_it_was_computed(heads, name):
    driver = with_head(heads(name), dtype="bfloat16")
    answers = converse(driver, num_tokens=40)
    assert_drafts_well(driver)
    at_once = with_head(heads(name), dtype="bfloat16", max_num_batched_tokens=128)
    for answer in answers:
        for generated in answer.tokens.values():
            text = [*answer.submission.prompt, *generated[:-1]]
            at_once.engine.reset_cache()
            at_once.generate(text, 1)
            found = cached_blocks(driver, text)
            assert len(found) == len(text) // 16
            np.testing.assert_array_equal(found, cached_blocks(at_once, text))


def test_a_head_goes_on_rightly_after_preemption_and_from_host_memory(heads):
    head = heads("glm-4.5")
    driver = WatchedDriver(build_runner(options_of(head, num_blocks=9)), host_blocks=40, **SEQS)
    found = converse(driver)
    driver.generate(random_prompts(120)[0][::-1], 1)  # It takes the whole pool.
    found.append(driver.generate(found[0].submission.prompt, 8, temperature=1.0))
    assert driver.stats.preemptions and driver.stats.prompt_tokens.hit_host
    assert_same_answers(found[:-1], converse(without_head(head)))
    assert driver.worst_error(head, most=25) < 1e-3


def test_files_on_disk_are_hits_with_the_head_that_wrote_them_with_another_and_with_none(
    heads, tmp_path
):
    head = heads("speculators")
    other = {"method": "eagle3", "model": trained(head.head, tmp_path / "other", but=("2t", "2d"))}
    fleets = {
        "none": options_of(head, speculation="off"),
        "ours": options_of(head),
        "other": options_of(head, speculative_config=other),
    }
    disk = {"disk_cache_dir": tmp_path / "disk"} | SEQS
    runners = {name: build_runner(options) for name, options in fleets.items()}
    for seed, writer in enumerate(fleets):
        prompt = [seed, *random_prompts(32)[0]]
        expected = Driver(runners[writer], **disk).generate(prompt, 8, logprobs=2)
        for reader, runner in runners.items():
            runner.blocks.in_host.fill(0x3C)
            driver = WatchedDriver(runner, **disk)
            found = driver.generate(prompt, 8, logprobs=2)
            assert found.report.hit_disk == 32
            assert_same_answers([found], [expected])
            if reader != "none":
                of_head = cached_blocks(driver, prompt)[:, -driver.spec.head_bytes :]
                assert of_head.any() == (reader == writer)
            if reader == writer == "ours":
                assert driver.worst_error(head) < 1e-3
    Driver(runners["none"], **disk).forget(ForgetOrder())
    assert not list(tmp_path.glob("disk/*/*.kv"))


def test_workers_with_different_heads_cannot_join_one_fleet(heads):
    ours = with_head(heads("speculators")).spec
    plain = without_head(heads("speculators")).spec
    assert ours.digest() == plain.digest()
    assert any("head_digest" in difference for difference in ours.differences(plain))


def test_a_head_that_is_always_wrong_is_soon_hardly_asked(tmp_path):
    head = Mtp(tmp_path, "glm-4.5")
    edit_tensors(tmp_path, lambda each: each["model.layers.2.eh_proj.weight"].neg_())
    driver = with_head(head)
    driver.generate([1], 100, temperature=0.7)
    num_early = driver.num_passes
    driver.generate([2], 100, temperature=0.7)
    assert 0 < driver.num_passes - num_early < 10 < num_early


@pytest.mark.parametrize("fails_draft", [True, False])
def test_a_failed_pass_or_step_costs_no_answer_and_spoils_no_guess(heads, fails_draft, monkeypatch):
    head = heads("glm-4.5")
    runner = build_runner(options_of(head))
    launch, faults = runner.launch, []

    def failing(plan):
        launched = launch(plan)
        # A long chunk from the middle of a block overwrites the state that it started from.
        is_due = (
            plan.is_draft if fails_draft else plan.positions[0] == 28 and len(plan.positions) > 17
        )
        if is_due and not faults:
            faults.append(plan)
            raise RuntimeError("planted")
        return launched

    monkeypatch.setattr(runner, "launch", failing)
    drivers = WatchedDriver(runner, **SEQS), without_head(head)
    answers = [[each.generate(random_prompts(60)[0], 8, logprobs=2)] for each in drivers]
    assert faults
    assert_same_answers(*answers)
    assert fails_draft or drivers[0].worst_error(head) < 1e-3


@pytest.mark.slow
def test_a_head_drafts_for_an_adapter(heads):
    head = heads("qwen3.5")
    adapter = read_adapter(adapter_folder(head.folder), 16)
    drivers = [make(head, enable_lora=True) for make in (with_head, without_head)]
    answers = []
    for driver in drivers:
        driver.engine.add_adapter(adapter)
        answers.append(converse(driver, adapter=adapter.digest))
    assert_same_answers(*answers)
    assert drivers[0].stats.drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "speculators"])
def test_two_ranks_guess_as_the_paper_does(heads, name):
    head = heads(name)
    options = options_of(head, tensor_parallel_size=2)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        groups = [RankGroup(rank, 2, *probe.getsockname()) for rank in range(2)]
    with ThreadPoolExecutor(2) as threads:
        build = functools.partial(build_runner, options, MachineShare(2, 1))
        leader, follower = threads.map(build, groups)
        threads.submit(follower.follow)
        try:
            converse(driver := WatchedDriver(leader, **SEQS))
        finally:
            leader.close()
    assert_drafts_well(driver)
    assert driver.worst_error(head, most=15) < 1e-3


@pytest.mark.slow
def test_a_head_drafts_after_images(heads, tmp_path):
    folder = shutil.copytree(tower_folder("qwen3.5"), tmp_path / "model")
    donor = load_file(Path(heads("qwen3.5").folder) / "model.safetensors")
    head = {name: each for name, each in donor.items() if name.startswith("mtp.")}
    edit_tensors(folder, lambda tensors: tensors.update(head))
    found = []
    for speculation in ("auto", "off"):
        runner = build_runner(small_options(folder, speculation=speculation, num_blocks=400))
        assert bool(runner.info.spec.head_bytes) == (speculation == "auto")
        _, asked = ask_about_images(runner, folder, load_tower(folder), chunk_tokens=23)
        found.append([(each.tokens, logprobs_of(each).tolist(), each.report) for *_, each in asked])
    assert found[0] == found[1]
