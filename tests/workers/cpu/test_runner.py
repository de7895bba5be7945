"""The CPU runner's attention, threads and 16-bit types, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from support.adapter_steps import load, on_cpu
from support.adapters import write_adapter
from support.families import family_folder, write_family
from support.reference import PROMPTS
from support.stepping import (
    assert_hidden_states_like_transformers,
    assert_like_transformers,
    generate,
    plan_of,
    random_prompts,
    reference_logprobs,
    score,
    small_options,
    tables_for,
)
from warmfleet.workers.cpu import attention_plan
from warmfleet.workers.cpu import model as cpu_model
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.plan import NO_ADAPTER
from warmfleet.workers.start.build import build_runner


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("llama"), "llama-3")


def start(model, block_size=16, **changes):
    sizes = {"num_blocks": 32768 // block_size, "max_num_batched_tokens": 2048}
    return build_runner(small_options(model, block_size=block_size, **sizes, **changes))


@pytest.mark.parametrize("block_size", [1, 16, 256])
def test_any_mix_of_sequences(model, block_size):
    runner, rng = start(model, block_size), np.random.default_rng(block_size)
    for num_threads, count, shared in [
        (1, 1, 768),
        (3, 1, 768),
        (2, 3, 0),
        (2, 5, 256),
        (3, 30, 512),
    ]:
        runner.set_num_threads(num_threads)
        prompts = random_prompts(*rng.integers(1, 200 if count < 6 else 40, count), shared=shared)
        assert_like_transformers(runner, model, prompts, shared)


def test_a_shared_prefix_is_read_once_and_changes_nothing(model, monkeypatch):
    runner, prompts = start(model), random_prompts(*range(1, 21), shared=320)
    runner.set_num_threads(1)
    tokens, logprobs = generate(runner, prompts, 5, shared=320)
    [(attention, _)] = runner._model._attentions.values()
    reads = attention._pieces[False][None][0].reads
    assert {(first, end) for *_, first, end in reads.tolist() if first < 320} == {(0, 320)}
    assert len(reads) < 1.5 * len(prompts)
    monkeypatch.setattr(attention_plan.Planner, "find_shared", lambda *_: None)
    plain_tokens, plain_logprobs = generate(runner, prompts, 5, shared=320)
    np.testing.assert_array_equal(tokens, plain_tokens)
    np.testing.assert_array_equal(logprobs, plain_logprobs)


def test_nested_prefixes_are_each_read_once(model):
    runner, (outer, left, right) = start(model), np.split(np.array(random_prompts(192)[0]), 3)
    prompts = [[*outer, *middle, tail] for middle in (left, right) for tail in (1, 2, 3)]
    tables = np.array(
        [[0, 1, 2, 3, *(range(4, 8) if i < 3 else range(8, 12)), 12 + i] for i in range(6)],
        np.int32,
    )
    run_step(runner, plan_of(runner.info, [prompts[0][:-1], prompts[3][:-1]], [0, 64], tables[::3]))
    plan = plan_of(runner.info, prompts, [128] * 6, tables)
    [(attention, _)] = runner._model._attentions.values()
    assert len(attention._planner.find_shared(plan).spans) == 3
    expected = [reference_logprobs(model, prompt)[-1].max() for prompt in prompts]
    np.testing.assert_allclose(run_step(runner, plan).logprobs.chosen, expected, atol=1e-3)


@pytest.mark.parametrize("num_threads", [1, 3])
def test_attention_in_bfloat16_stays_close_to_attention_in_float32(
    tmp_path, monkeypatch, num_threads
):
    model = write_family(tmp_path, "qwen3")  # whose heads are whole lines of bfloat16
    attention, logprobs = cpu_model.Attention, []
    prompts = random_prompts(*range(1, 61, 3), 250, shared=304)
    for in_bfloat16 in (False, True):
        monkeypatch.setattr(
            cpu_model,
            "Attention",
            lambda shape, on=in_bfloat16, **given: attention(shape, **given | {"in_bfloat16": on}),
        )
        runner = start(model, dtype="bfloat16")
        runner.set_num_threads(num_threads)
        logprobs.append([*generate(runner, prompts, 1, shared=304)[1].flat])
        logprobs[-1] += [*score(runner, prompts[-1]).chosen]
    assert 0 < np.abs(np.subtract(*logprobs)).max() < 0.1


def test_a_step_returns_the_hidden_states_that_it_names(model):
    assert_hidden_states_like_transformers(start(model), model)


def test_hidden_states_are_what_the_head_reads_also_under_an_adapters_own_final_norm():
    base = family_folder("llama-3")
    runner, prompts = on_cpu(base), random_prompts(9) * 2
    load(runner, 1, write_adapter(base, modules_to_save=["norm"]))
    plan = plan_of(runner.info, prompts, [0, 0], tables_for(runner.info, prompts, 0))
    adapters = np.array([NO_ADAPTER, 1], np.int32)
    result = run_step(runner, replace(plan, adapters=adapters, hidden_rows=plan.sampling.rows))
    head = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).lm_head
    with torch.inference_mode():
        best = head(torch.from_numpy(result.hidden_states)).log_softmax(1).amax(1).numpy()
    np.testing.assert_allclose(result.logprobs.chosen, best, atol=1e-4)


def test_a_float16_pool_stays_close(model):
    prompts = random_prompts(1, 17, 100)
    assert_like_transformers(start(model, dtype="float16"), model, prompts, tolerance=0.03)


@pytest.mark.parametrize("rounds_inputs", [False, True])
def test_bfloat16_is_as_close_to_float32_as_it_is_in_transformers(
    real_model, monkeypatch, rounds_inputs
):
    monkeypatch.setattr("warmfleet.workers.cpu.model.has_fast_products", lambda: rounds_inputs)
    prompt = Tokenizer.from_file(f"{real_model}/tokenizer.json").encode(PROMPTS[17]).ids
    places = range(len(prompt) - 1), prompt[1:]
    exact = reference_logprobs(real_model, prompt)[places]
    with torch.inference_mode():
        peer = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.bfloat16)
        theirs = peer(torch.tensor([prompt])).logits[0].float().log_softmax(1).numpy()[places]
    ours = score(build_runner(small_options(real_model, dtype="bfloat16")), prompt).chosen
    assert 0 < np.abs(ours - exact).mean() <= np.abs(theirs - exact).mean()
