"""Models with no family of ours, through transformers' modules."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from support.engines import Driver
from support.families import SHAPE, edit_config, edit_tensors
from support.gpu_doubles import HAS_GPU, pretend_gpu
from support.reference import PROMPTS, assert_greedy
from support.stepping import (
    assert_carries_tokens,
    assert_hidden_states_like_transformers,
    random_prompts,
    small_options,
)
from support.sweeps import sweep
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.registry import parse_config
from warmfleet.workers.gpu import checks
from warmfleet.workers.runner.startup import Deviation
from warmfleet.workers.start.build import MachineShare, RankGroup, build_runner

_LATENT = {
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"), 16),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    "qk_rope_head_dim": 8,
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
MODELS = {
    "gpt2": {"num_key_value_heads": 4},  # learned positions
    "cohere2": {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": {"sliding_window": 12, "head_dim": 16, "attn_logit_softcapping": 2.0},
    "deepseek_v3": _LATENT,  # experts, and values narrower than keys
}
_LLAMA_4 = {"head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 2, "moe_layers": [1]}
# transformers does not find the decoder of this one.
MODELS["llama4_text"] = _LLAMA_4 | {"no_rope_layers": [0, 0], "attn_temperature_tuning": False}


def write(folder, name, **changes):
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.AutoConfig.for_model(
        name, **SHAPE | tokens | MODELS.get(name, {}) | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in key or "ln_" in key), 0.2, generator=generator)
    model.save_pretrained(folder)
    return folder


def options_for(folder, **changes):
    return small_options(folder, device="cpu", model_impl="transformers", **changes)


def assert_right_cold_and_warm(runner, folder, prompts):
    driver = Driver(runner)
    for _ in "cold", "warm":
        answers = [driver.submit(prompt, 6) for prompt in prompts]
        driver.run()
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_greedy(folder, prompt, answer.tokens[0])
    assert [a.report.hit_local for a in answers] == [(len(p) - 1) // 16 * 16 for p in prompts]


@sweep("name", MODELS)
def test_a_model_gives_transformers_own_tokens(name, tmp_path):
    runner = build_runner(options_for(write(tmp_path, name), max_num_batched_tokens=23))
    assert runner.info.spec.groups.window == MODELS[name].get("sliding_window", 0)
    assert_right_cold_and_warm(runner, tmp_path, random_prompts(1, 7, 31, shared=18))


def test_a_step_gives_the_decoders_own_hidden_states(tmp_path):
    runner = build_runner(options_for(write(tmp_path, "llama")))
    assert_hidden_states_like_transformers(runner, tmp_path)


@pytest.mark.parametrize("name", ["olmoe", "llama"])
def test_a_window_that_the_forward_pass_ignores_is_ignored(name, tmp_path):
    write(tmp_path, name, sliding_window=12, num_experts=4, num_experts_per_tok=2)
    runner = build_runner(options_for(tmp_path))
    assert runner.info.spec.groups.window == 0
    assert_right_cold_and_warm(runner, tmp_path, random_prompts(40))


def test_only_a_window_other_than_the_configs_renames_a_models_stored_blocks():
    for model_type, is_same in [("mistral", True), ("llama", False)]:
        raw = SHAPE | {"model_type": model_type, "sliding_window": 12}
        described = parse_config("m", raw, "transformers").family.describe()
        assert (described == json.dumps(raw, sort_keys=True)) == is_same


def test_a_failure_of_the_modules_on_real_data_names_the_model(tmp_path, monkeypatch):
    forward = transformers.GPT2Model.forward

    def failing(model, input_ids, **keywords):
        return forward(model, input_ids, **keywords) if input_ids.is_meta else model.absent

    write(tmp_path, "gpt2")
    monkeypatch.setattr(transformers.GPT2Model, "forward", failing)
    with pytest.raises(ModelError, match=r"model_type gpt2\) cannot run through transformers"):
        build_runner(options_for(tmp_path))


@pytest.mark.parametrize("name", ["gpt2", "cohere2"])
def test_two_ranks_give_the_same_tokens(name, tmp_path):
    options = options_for(write(tmp_path, name), tensor_parallel_size=2)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        groups = [RankGroup(rank, 2, *probe.getsockname()) for rank in range(2)]
    with ThreadPoolExecutor(2) as threads:
        starts = [threads.submit(build_runner, options, MachineShare(2, 1), g) for g in groups]
        leader, follower = (start.result() for start in starts)
        threads.submit(follower.follow)
        try:
            assert_right_cold_and_warm(leader, tmp_path, random_prompts(3, 30))
        finally:
            leader.close()


@pytest.mark.slow
def test_a_gpu_runs_its_attention_in_our_kernels(tmp_path, monkeypatch):
    if not HAS_GPU:
        pretend_gpu(monkeypatch, (8, 0))
        # These two have tests of their own. The model is still compared with transformers.
        monkeypatch.setattr(checks, "kernel_deviation", lambda *_: Deviation(0.0, 1.0))
        monkeypatch.setattr(checks, "sampler_deviation", lambda *_: Deviation(2.0, 1.0))
    write(tmp_path, "gpt2")
    edit_config(tmp_path, n_layer=1, num_hidden_layers=1)
    options = small_options(tmp_path, max_num_batched_tokens=32, max_num_seqs=4, max_model_len=32)
    runner = build_runner(options)
    assert "Triton" in runner.info.description and "graphs" not in runner.info.description
    assert_carries_tokens(runner)


@pytest.mark.slow
def test_the_real_gpt2_is_chosen_by_itself():
    name = "openai-community/gpt2"
    runner = build_runner(small_options(name, device="cpu"))
    folder = open_checkpoint(name).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert_right_cold_and_warm(runner, folder, tokenizer([PROMPTS[1], PROMPTS[16]]).input_ids)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mamba2"}, "layers of the type|recurrent"),
        ({"model_type": "bloom"}, "registered attention"),
        ({"model_type": "t5"}, "no decoder"),
        ({"model_type": "electra", "num_hidden_layers": 1}, "not causal"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForTokenClassification"]}, "no decoder"),
        ({"model_type": "gpt2", "quantization_config": {"quant_method": "awq"}}, "quantization"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "own code is never run"),
    ],
)
def test_what_cannot_be_served_is_refused_from_its_config_alone(config, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=rf"model_type {config['model_type']}\).*({cause})"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({}, "chunked_attention"), ({"no_rope_layers": [0] * 48}, "attn_temperature_tuning")],
)
def test_what_only_our_family_can_serve_is_refused_to_transformers(keys, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama4_text", **keys}))
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(str(tmp_path), impl="transformers")


def test_our_own_implementation_can_be_insisted_on(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ModelError, match=r"--model-impl warmfleet runs only .*llama"):
        open_checkpoint(str(tmp_path), impl="warmfleet")


def test_a_missing_or_misshapen_tensor_is_never_made_up(tmp_path):
    edit_config(write(tmp_path, "gpt2"), n_inner=24)
    with pytest.raises(ModelError, match=r"lack the tensor .*mlp\.c_fc"):
        build_runner(options_for(tmp_path))
    edit_tensors(write(tmp_path, "gpt2"), lambda tensors: tensors.pop("transformer.wpe.weight"))
    with pytest.raises(ModelError, match=r"lack the tensor transformer\.wpe"):
        build_runner(options_for(tmp_path))


def test_a_model_that_ignores_its_positions_fails_the_start_up_check(tmp_path, monkeypatch):
    forward = transformers.GPT2Model.forward
    monkeypatch.setattr(
        transformers.GPT2Model,
        "forward",
        lambda *arguments, **keywords: forward(*arguments, **keywords | {"position_ids": None}),
    )
    with pytest.raises(ModelError, match="other results than in one piece"):
        build_runner(options_for(write(tmp_path, "gpt2")))
