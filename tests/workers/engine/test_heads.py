"""Prediction heads as drafters, from the engine down to each device's kernels."""

import contextlib
import functools
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import load_file

from support.adapters import adapter_folder
from support.engines import Driver
from support.families import VOCAB_SIZE, edit_config, edit_tensors, trained
from support.fp4 import FORMATS
from support.heads import (
    SEQS,
    Eagle,
    Mtp,
    StreamsMtp,
    WatchedDriver,
    assert_drafts_well,
    assert_same_answers,
    converse,
    drop_head,
    options_of,
    use_plain_torch,
    with_head,
    without_head,
)
from support.shapes import write_tokenizer
from support.stepping import random_prompts, small_options
from support.towers import ask_about_images, load_tower, logprobs_of, tower_folder
from support.wired import Wired, submission_of, submit_to, until
from warmfleet.cache.hashing import hash_blocks
from warmfleet.core.ownership import ForgetOrder
from warmfleet.models import open_checkpoint
from warmfleet.models.lora import read_adapter
from warmfleet.wire.generation import Sampling
from warmfleet.wire.placement import PullSource
from warmfleet.workers.engine.grammar import Grammars
from warmfleet.workers.parallel.experts import ExpertExchange
from warmfleet.workers.parallel.links import ExpertsMeeting, RankGroup
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.start.build import build_runner, start_runner

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
MTP_FAMILIES = [
    "qwen3.5-moe",
    "qwen3-next",
    "glm-4.5",
    "deepseek-v3",
    "glm-4.7-flash",
    "nemotron-3",
    "deepseek-v3.2",
    "glm-5",
]
OTHER_HEADS = {
    "deepseek-v4": (StreamsMtp,),
    "original": (Eagle, "llama-3", "original"),
    "specforge": (Eagle, "gpt-oss", "specforge"),
    "speculators": (Eagle, "qwen2", "speculators"),
    "minimax-m2": (Eagle, "minimax-m2", "specforge"),  # Its MTP weights are not published.
}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    @functools.cache
    def written(name):
        kind, *arguments = OTHER_HEADS.get(name, (Mtp, name))
        return kind(tmp_path_factory.mktemp("head"), *arguments)

    return written


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3.5", "speculators", "deepseek-v4"),
        *map(slow, [*MTP_FAMILIES, "original", "specforge", "minimax-m2"]),
    ],
)
def test_a_head_guesses_as_its_paper_does_and_changes_no_answer_and_no_hit(heads, name):
    head = heads(name)
    driver = with_head(head)
    found, expected = converse(driver), converse(without_head(head))
    assert_same_answers(found, expected)
    assert [each.report for each in found] == [each.report for each in expected]
    assert found[-1].report.num_cached_tokens == 48
    assert "prediction head" in driver.runner.info.description
    assert_drafts_well(driver)
    assert driver.worst_error(head, most=25) < 1e-3


def test_a_head_changes_no_answer_that_a_grammar_or_a_rule_shapes(heads, tmp_path):
    head = heads("glm-4.5")
    write_tokenizer(VOCAB_SIZE, tmp_path)
    grammars = Grammars(tmp_path, VOCAB_SIZE, [1])
    cases = [
        {"grammar": LLMatcher.grammar_from_regex("[ -~]{30}"), "n": 2},
        {"frequency_penalty": 2.0, "repetition_penalty": 1.5, "logit_bias": ((7, 3.0),)},
        {"allowed_token_ids": tuple(range(50, 250)), "stop_token_ids": tuple(range(60, 70))},
        {"prompt_logprobs": 2},
    ]
    answers = []
    for speculation in ("off", "auto"):
        runner = build_runner(options_of(head, speculation=speculation))
        driver = WatchedDriver(runner, grammars=grammars, speculation=speculation, **SEQS)
        compiled = threading.Event()
        driver.engine.wake = compiled.set
        settings = {"temperature": 1.0, "logprobs": 2, "stop_token_ids": (1,)}
        answers.append([driver.submit([3, 4, 5], 40, **settings | case) for case in cases])
        assert compiled.wait(30)
        driver.run()
    assert_same_answers(*answers)
    assert [each.ends for each in answers[0]] == [each.ends for each in answers[1]]
    assert_drafts_well(driver)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "deepseek-v3", "deepseek-v4"])
def test_a_head_drafts_from_an_fp8_cache(heads, name):
    driver = with_head(heads(name), kv_cache_dtype="fp8")
    expected = converse(without_head(heads(name), kv_cache_dtype="fp8"))
    assert_same_answers(converse(driver), expected)
    assert_drafts_well(driver)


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


@pytest.mark.parametrize("name", ["glm-4.5", slow("glm-5")])
def test_a_wholly_cached_prompt_leaves_its_shared_blocks_as_they_are(heads, name):
    driver = with_head(heads(name))
    prompt, other = random_prompts(32, 50)
    driver.generate(prompt, 1)
    before = cached_blocks(driver, prompt)
    driver.generate(other[::-1], 1)  # Its states fill the ring.
    assert driver.generate(prompt, 1).report.num_cached_tokens == 31
    np.testing.assert_array_equal(cached_blocks(driver, prompt), before)


@pytest.mark.parametrize(("name", "num_blocks"), [("glm-4.5", 9), slow("deepseek-v4", 36)])
def test_a_head_goes_on_rightly_after_preemption_and_from_host_memory(heads, name, num_blocks):
    head = heads(name)
    runner = build_runner(options_of(head, num_blocks=num_blocks))
    driver = WatchedDriver(runner, host_blocks=10 * num_blocks, **SEQS)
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


@pytest.mark.slow
@pytest.mark.parametrize("ratios", [[4, 0, 128], [0, 0, 0]], ids=["compressed", "windows alone"])
def test_a_head_in_the_windows_blocks_goes_on_rightly_from_the_disk(tmp_path, ratios):
    head = StreamsMtp(tmp_path / "model", compress_ratios=ratios)
    runner = build_runner(options_of(head))
    disk = {"disk_cache_dir": tmp_path / "disk"} | SEQS
    (prompt,) = random_prompts(65)
    expected = Driver(runner, **disk).generate(prompt, 8, logprobs=2)
    runner.blocks.in_host.fill(0x3C)
    driver = WatchedDriver(runner, **disk)
    found = driver.generate(prompt, 8, logprobs=2)
    assert found.report.hit_disk == 64
    assert_same_answers([found], [expected])
    assert driver.worst_error(head) < 1e-3


@pytest.mark.slow
async def test_a_peer_drafts_from_pulled_blocks_and_takes_over_a_lost_stream(heads, monkeypatch):
    head = heads("glm-4.5")
    monkeypatch.setattr("support.wired.FakeRunner", lambda **_: build_runner(options_of(head)))
    (prompt,) = random_prompts(70)
    sampling = Sampling(max_tokens=200, temperature=1.0, seed=3)
    expected = without_head(head).generate(prompt, 200, temperature=1.0, seed=3).tokens[0]

    async with Wired(max_num_seqs=8) as fleet:
        await submit_to(fleet.router, 0, submission_of(fleet.spec, prompt, sampling))
        (lender,) = (each for each in fleet.state.members() if each.worker_id == 0)
        submission = submission_of(fleet.spec, prompt, sampling)
        pulled = await submit_to(fleet.router, 1, submission, source=PullSource(lender.address, 4))
        assert (pulled.tokens, pulled.report.hit_peer) == ([expected], 64)
        blocks = []
        for worker_id, runner in fleet.runners.items():
            ids = await fleet.ask_engine(worker_id, lambda e: e.pool.lookup(submission.hashes))
            blocks.append(runner.blocks.in_host[ids])
        np.testing.assert_array_equal(*blocks)
        assert blocks[0][:, -fleet.spec.head_bytes :].any(1).all()

        lost = submit_to(fleet.router, 0, submission_of(fleet.spec, prompt, sampling))
        await until(lambda: lost.tokens[0])
        await fleet.stop_worker(0)
        assert (await lost).tokens == [expected]
        (of_survivor,) = await fleet.stats()
        assert of_survivor.accepted_tokens


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["glm-4.5", slow("deepseek-v4")])
def test_a_worker_whose_weights_lack_the_fleets_head_has_its_blocks_with_that_part_blank(
    heads, tmp_path, name, device, monkeypatch
):
    if device == "cuda":
        use_plain_torch(monkeypatch)
    head = heads(name)
    folder = shutil.copytree(head.folder, tmp_path / "model")
    edit_tensors(folder, drop_head)
    asked = {"method": "mtp", "allow_missing_head": True}
    runner = build_runner(
        options_of(head, model=str(folder), speculative_config=asked, device=device)
    )
    fleets = with_head(head, device=device).spec
    assert all(
        "fingerprint" in each or "arithmetic" in each
        for each in fleets.differences(runner.info.spec)
    )

    every_block = np.arange(runner.info.num_blocks, dtype=np.int32)
    data = np.full((len(every_block), runner.info.block_bytes), 0x3C, np.uint8)
    runner.blocks.write(every_block, data, every_block)
    driver = Driver(runner, **SEQS)
    (prompt,) = random_prompts(40)
    answer = driver.generate(prompt, 10)
    assert answer.tokens == without_head(head).generate(prompt, 10).tokens
    runner.blocks.read(every_block, data, every_block)
    is_used = (data != 0x3C).any(1)
    assert is_used.sum() == 4 * sum(group.width for group in fleets.groups)  # for 49 tokens
    assert not data[is_used, -fleets.head_bytes :].any()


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


def test_a_head_whose_numbers_overflow_changes_no_answer(tmp_path):
    head = Mtp(tmp_path, "glm-4.5")
    edit_tensors(tmp_path, lambda each: each["model.layers.2.eh_proj.weight"].fill_(np.nan))
    driver = with_head(head)
    assert_same_answers(converse(driver), converse(without_head(head)))
    assert driver.num_passes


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
@pytest.mark.parametrize("name", ["qwen3.5", "speculators", "deepseek-v4"])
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device"), [("deepseek-v3", "cpu"), ("deepseek-v3", "cuda"), ("deepseek-v4", "cpu")]
)
def test_workers_that_share_experts_share_the_heads_too(heads, name, device, monkeypatch):
    if device == "cuda":
        use_plain_torch(monkeypatch)
    head = heads(name)
    options = options_of(head, device=device)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    with ThreadPoolExecutor(4) as threads, contextlib.ExitStack() as stack:
        drivers = []
        for rank in range(2):
            exchange = ExpertExchange(RankGroup(rank, 2, host, 0, secret="secret"))
            started = start_runner(options, MachineShare(2, 1), None, exchange)
            assert len(exchange._layers) == num_expert_layers(head.folder) + 1
            exchange.meet_at(ExpertsMeeting(host, port))
            threads.submit(exchange.serve_while_idle)
            stack.callback(exchange.close)
            drivers.append(WatchedDriver(started.runner, **SEQS))
        # One goes on alone, after the other has become idle.
        found = list(threads.map(converse, drivers, (8, 20), timeout=300))
    assert [each.tokens for each in found[1]] == [
        each.tokens for each in converse(without_head(head))
    ]
    assert_drafts_well(drivers[1])
    assert all(each.worst_error(head, most=10) < 1e-3 for each in drivers)


def num_expert_layers(folder):
    return sum(bool(layer.experts) for layer in open_checkpoint(folder).config.layers)


def fp8_in_blocks(weight):
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], 8)[0] / 448
    each = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)
    values = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * each


BLOCK_FP8 = ({"quant_method": "fp8", "weight_block_size": [8, 8]}, fp8_in_blocks, fp8_in_blocks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "is_head_wide"), [(BLOCK_FP8, False), (FORMATS["modelopt"], True)], ids=["fp8", "fp4"]
)
def test_a_head_of_a_quantized_checkpoint_guesses_as_that_of_its_wide_twin(
    tmp_path, form, is_head_wide
):
    head = Mtp(tmp_path / "wide", "glm-4.5", moe_intermediate_size=32, intermediate_size=64)
    narrow = shutil.copytree(head.folder, tmp_path / "narrow")
    keys, of_attention, of_others = form
    widened = {}

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            if "eh_proj" not in key and not (is_head_wide and key.startswith("model.layers.2.")):
                store = of_attention if "self_attn" in key else of_others
                stored, widened[key] = store(tensors.pop(key).float())
                tensors |= {key.removesuffix("weight") + end: t for end, t in stored.items()}

    edit_tensors(narrow, quantize)
    edit_config(narrow, quantization_config=keys)
    edit_tensors(tmp_path / "wide", lambda tensors: tensors.update(widened))
    assert_guesses_as_its_twin(head, narrow)


@pytest.mark.slow
def test_deepseek_v4s_head_is_read_in_the_formats_that_it_ships_in(tmp_path):
    sizes = dict.fromkeys(("moe_intermediate_size", "intermediate_size", "q_lora_rank"), 32)
    head = StreamsMtp(tmp_path / "wide", **sizes, o_lora_rank=16, head_dim=32)
    narrow = shutil.copytree(head.folder, tmp_path / "narrow")
    keys, in_fp8, in_fp4 = FORMATS["deepseek"]
    widened = {}

    def quantize(tensors):
        matrices = re.compile(r"mtp\.0\.(._proj|attn\.w\w+|ffn\..*\.w\d)\.weight")
        for key in list(filter(matrices.fullmatch, tensors)):
            store = in_fp4 if ".experts." in key else in_fp8
            stored, widened[key] = store(tensors.pop(key).float())
            tensors |= {key.removesuffix("weight") + end: t for end, t in stored.items()}

    edit_tensors(narrow, quantize)
    assert "mtp.0.h_proj.weight" in widened
    edit_config(narrow, quantization_config=keys, expert_dtype="fp4")
    edit_tensors(tmp_path / "wide", lambda tensors: tensors.update(widened))
    assert_guesses_as_its_twin(head, narrow)


def assert_guesses_as_its_twin(head, narrow):
    drivers = with_head(head, model=str(narrow)), with_head(head)
    for driver in drivers:
        driver.generate(random_prompts(20)[0], 24, temperature=1.0, seed=1)
    found, expected = (each.guesses() for each in drivers)
    assert len(found) > 10
    np.testing.assert_allclose(found, expected, atol=1e-3)
