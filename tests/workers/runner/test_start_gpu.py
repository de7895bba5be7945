"""The GPU path's own code, on CPU tensors, with doubles for CUDA and flash-attn."""

import threading
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from support import flash_doubles
from support.families import write_family, write_fp8
from support.gpu_doubles import GIB, RecordedGraph, pretend_gpu
from support.stepping import (
    assert_like_transformers,
    generate,
    plan_of,
    random_prompts,
    small_options,
)
from warmfleet import LLM, SamplingParams
from warmfleet.core.errors import ModelError
from warmfleet.workers.runner import start_gpu, torch_runner
from warmfleet.workers.runner.base import RunnerBrokenError
from warmfleet.workers.runner.build import MachineShare, start_runner
from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.staging import Stager

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`-m gpu` runs the real thing")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("llama"), "llama-3")


def start(model, **changes):
    values = {"dtype": "float16", "max_num_seqs": 8, "max_model_len": 320} | changes
    return start_runner(small_options(model, **values), MachineShare(), None)


def verdicts(started):
    return {check.name: check.passed for check in started.checks}


@pytest.mark.parametrize(("version", "block_size"), [(4, 16), (2, 256)])
def test_flash_with_graphs_matches_transformers(model, monkeypatch, tmp_path, version, block_size):
    graphs = pretend_gpu(monkeypatch)
    flash_doubles.install(monkeypatch, tmp_path, version)
    runner = start(model).runner
    assert runner.info.spec.block_size == block_size
    assert runner.info.description.endswith("CUDA graphs")
    replays = sum(graph.num_replays for graph in graphs)
    for prompts in (random_prompts(254, 1, 30), random_prompts(9, 9, 2, 5, 15), random_prompts(3)):
        assert_like_transformers(runner, model, prompts, tolerance=0.03)
    assert sum(graph.num_replays for graph in graphs) == replays + 9


@pytest.mark.parametrize("version", [4, 2])
def test_a_prefix_is_attended_once_only_where_it_pays(model, monkeypatch, tmp_path, version):
    pretend_gpu(monkeypatch)
    calls = flash_doubles.install(monkeypatch, tmp_path, version)
    runner, prompts = start(model).runner, random_prompts(1, 9, 20, shared=256)
    calls.clear()
    generate(runner, prompts, 2, shared=256)
    assert all(call["causal"] for call in calls)

    monkeypatch.setattr(torch_runner, "SHARING_PAYS_BYTES", 1)
    monkeypatch.setattr(torch_runner, "SHARING_BEATS_GRAPH_BYTES", 1)
    assert_like_transformers(runner, model, prompts, shared=256, tolerance=0.03)
    assert sum(not call["causal"] for call in calls) == 4 * 2  # steps, layers


def test_flash_attn_4_is_preferred_and_a_wrong_one_is_replaced_loudly(
    model, monkeypatch, tmp_path, caplog
):
    pretend_gpu(monkeypatch)
    flash_doubles.install(monkeypatch, tmp_path, 2)
    flash_doubles.install(monkeypatch, tmp_path, 4)
    assert verdicts(start(model, enforce_eager=True)) == {"flash-attn-4": True}
    assert not caplog.records

    def in_base_two(*args, **kwargs):
        out, lse = flash_doubles.flash_attn_4(*args, **kwargs)
        return out, None if lse is None else lse / np.log(2)

    flash_doubles.install(monkeypatch, tmp_path / "wrong", 4, in_base_two)
    started = start(model, enforce_eager=True)
    assert verdicts(started) == {"flash-attn-4": False, "flash-attn 2": True}
    assert started.runner.info.spec.block_size == 256
    assert "flash-attn-4 FAILED" in caplog.text


@pytest.mark.parametrize("fault", [lambda q, *_, **__: (q * torch.nan, q[..., 0].T), None])
def test_a_kernel_that_gives_nan_or_raises_is_not_used(model, monkeypatch, tmp_path, fault):
    pretend_gpu(monkeypatch)
    flash_doubles.install(monkeypatch, tmp_path, 4, fault or (lambda *_, **__: 1 / 0))
    found = verdicts(start(model))
    assert found == {"flash-attn-4": False, "flash-attn 2": None, "plain torch": True}


def test_without_flash_attn_the_warning_says_what_to_install(model, monkeypatch, caplog):
    graphs = pretend_gpu(monkeypatch)
    assert start(model).runner.info.description == "Pretend GPU, float16, plain torch"
    assert "Install warmfleet[flash-attn-4] or warmfleet[flash-attn]" in caplog.text
    assert graphs == []


@pytest.mark.parametrize("fault", ["no replay", "stale lengths"])
def test_wrong_graphs_are_dropped_loudly(model, monkeypatch, tmp_path, caplog, fault):
    pretend_gpu(monkeypatch)
    flash_doubles.install(monkeypatch, tmp_path, 4)
    replay = RecordedGraph.replay

    def with_stale_lengths(graph):
        for _, (_, keywords), _ in graph.operations:
            if "seqused_k" in keywords:
                keywords["seqused_k"] = torch.ones_like(keywords["seqused_k"])
        replay(graph)

    broken = with_stale_lengths if fault == "stale lengths" else lambda graph: None
    monkeypatch.setattr(RecordedGraph, "replay", broken)
    started = start(model)
    assert verdicts(started)["CUDA graphs"] is False
    assert "CUDA graphs FAILED (error" in caplog.text
    assert_like_transformers(started.runner, model, random_prompts(5, 20), tolerance=0.03)


@pytest.mark.parametrize("limits", [{"num_blocks": 1}, {"max_model_len": 2}, {"max_num_seqs": 1}])
def test_the_checks_pass_at_the_smallest_limits(model, monkeypatch, tmp_path, limits):
    pretend_gpu(monkeypatch)
    flash_doubles.install(monkeypatch, tmp_path, 4)
    assert all(verdicts(start(model, **limits)).values())


def test_the_pool_takes_what_the_largest_step_leaves_of_the_budget(model, monkeypatch):
    pretend_gpu(monkeypatch, free=GIB, total=GIB, peak=360 << 20)
    started = start(model, num_blocks=None, gpu_memory_utilization=0.5)
    info, needs = started.runner.info, started.memory
    assert needs.working_bytes > 360 << 20
    assert 0 <= GIB // 2 - needs.fixed_bytes - info.num_blocks * info.block_bytes < info.block_bytes


@pytest.mark.parametrize("memory", [{"free": 1 << 20}, {"peak": 8 * GIB}])
def test_too_little_gpu_memory_is_one_sentence(model, monkeypatch, memory):
    pretend_gpu(monkeypatch, **memory)
    with pytest.raises(ModelError, match=r"Too little memory.*--gpu-memory-utilization"):
        start(model)


def test_running_out_of_memory_while_profiling_says_what_to_lower(model, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    pretend_gpu(monkeypatch)
    monkeypatch.setattr(start_gpu, "largest_step", exhaust)
    with pytest.raises(ModelError, match="lower --max-num-batched-tokens"):
        start(model)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_the_default_dtype_follows_the_gpu(model, monkeypatch, capability, dtype):
    pretend_gpu(monkeypatch, capability)
    assert start(model, dtype="auto").runner.info.spec.kv_dtype == dtype


def test_fp8_stays_in_8_bits_only_where_the_gpu_multiplies_it(monkeypatch, tmp_path, caplog):
    narrow, wide = write_fp8(tmp_path, "channel")
    prompts = random_prompts(5, 20)
    pretend_gpu(monkeypatch, (8, 0))
    widened = start(narrow)
    assert_like_transformers(widened.runner, wide, prompts, tolerance=0.03)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 9))
    kept = start(narrow)
    assert verdicts(kept)["FP8 multiplication"]
    assert kept.memory.weight_bytes < 0.75 * widened.memory.weight_bytes
    assert_like_transformers(kept.runner, wide, prompts, tolerance=0.6)

    multiply = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: 1.1 * multiply(*a, **k))
    assert_like_transformers(start(narrow).runner, wide, prompts, tolerance=0.03)
    assert "FP8 multiplication FAILED" in caplog.text


def test_blocks_survive_a_trip_through_the_host_and_a_copy_in_the_pool(model, monkeypatch):
    pretend_gpu(monkeypatch)
    runner = start(model, dtype="bfloat16").runner
    info, (prompt,) = runner.info, random_prompts(40)
    monkeypatch.setattr(torch_runner, "COPY_BYTES", 2 * info.block_bytes)
    first, second, third = np.arange(9, dtype=np.int32).reshape(3, 3)
    runner.run(plan_of(info, [prompt[:-1]], [0], first[None]))
    data = np.zeros((3, info.block_bytes), np.uint8)
    runner.read_blocks(first, data)
    data.flags.writeable = False
    writer = threading.Thread(target=runner.write_blocks, args=(second, data))
    writer.start()
    writer.join()
    plan = plan_of(info, [prompt] * 3, [39] * 3, np.stack([first, second, third]))
    top = runner.run(replace(plan, block_copies=np.stack([first, third], 1))).logprobs.top
    np.testing.assert_array_equal(top[1:], top[[0, 0]])


def test_an_engine_gives_the_same_answers_on_either_runner(tiny_model, monkeypatch):
    """With forks, chunks, cached prompts, penalties and scores, as the scheduler plans them."""
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(torch_runner, "SHARING_PAYS_BYTES", 1)
    prompts = random_prompts(0, 0, 5, 30, shared=32)
    sampled = SamplingParams(n=3, max_tokens=4, temperature=1, top_p=0.9, seed=7)
    scored = SamplingParams(max_tokens=3, temperature=0, repetition_penalty=2, prompt_logprobs=1)
    limits = {"num_blocks": 32, "max_num_seqs": 8, "max_num_batched_tokens": 48}
    tokens, scores = [], []
    for device in ("cpu", "cuda"):
        with LLM(tiny_model, device=device, dtype="float32", max_model_len=128, **limits) as llm:
            results = llm.generate(prompt_token_ids=prompts, sampling_params=sampled)
            results += llm.generate(prompt_token_ids=prompts[-1:], sampling_params=scored)
        tokens.append([output.token_ids for result in results for output in result.outputs])
        scores.append([x.logprob for row in results[-1].prompt_logprobs[1:] for x in row.values()])
    assert tokens[0] == tokens[1]
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_a_step_may_sample_nothing(model, monkeypatch):
    pretend_gpu(monkeypatch)
    runner = start(model).runner
    plan = plan_of(runner.info, random_prompts(9), [0], np.zeros((1, 1), np.int32))
    arrays = {k: v[:0] for k, v in asdict(plan.sampling).items() if isinstance(v, np.ndarray)}
    result = runner.run(replace(plan, sampling=replace(plan.sampling, **arrays)))
    assert len(result.token_ids) == 0 and runner.pool[-1, :, 0, 8].any()


def test_inputs_arrive_together_at_the_flush_even_when_the_buffer_grows():
    stager = Stager(Device(), num_bytes=1024)
    for count in (3, 5000):
        arrays = [np.arange(1, 8, dtype=np.int32), np.full((count, 2), 0.5, np.float32)[:, ::-1]]
        tensors = [stager.put(array) for array in arrays]
        assert not tensors[-1].any()
        stager.flush()
        for tensor, array in zip(tensors, arrays, strict=True):
            np.testing.assert_array_equal(tensor, array)


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(torch.AcceleratorError, RunnerBrokenError), (torch.OutOfMemoryError, torch.OutOfMemoryError)],
)
def test_a_cuda_fault_ends_the_worker_and_a_full_memory_only_the_step(
    model, monkeypatch, fault, raised
):
    pretend_gpu(monkeypatch)
    runner = start(model).runner

    def fail(*_):
        raise fault("from the device")

    monkeypatch.setattr(Stager, "flush", fail)
    with pytest.raises(raised, match="from the device"):
        generate(runner, random_prompts(3), 1)
