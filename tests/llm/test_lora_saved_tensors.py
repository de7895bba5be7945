"""Adapters with `modules_to_save`, from a call to its tokens, and the memory that they may take."""

import shutil

import pytest
import transformers

from support.adapters import adapter_folder, assert_greedy_with, write_adapter
from support.reference import assert_greedy
from warmfleet import LLM, InvalidRequestError, LoRARequest, SamplingParams
from warmfleet.workers.cpu import start
from warmfleet.workers.cpu.replacements import CpuReplacements

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
TEXT = "One small step for a man, and then a few more of them, until a whole block is full."


@pytest.fixture(scope="module")
def heads(tiny_model):
    return [write_adapter(tiny_model, seed, modules_to_save=["lm_head"]) for seed in range(3)]


@pytest.fixture(scope="module")
def llm(tiny_model):
    """With three slots, and memory for two saved tables."""
    config = transformers.AutoConfig.from_pretrained(tiny_model)
    spare_bytes = int(2.5 * config.vocab_size * config.hidden_size * 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "cpu_adapter_bytes", lambda *_: spare_bytes)
        llm = LLM(tiny_model, dtype="float32", num_blocks=64, enable_lora=True, max_loras=3)
    with llm:
        yield llm


def generate(llm, *folders):
    wanted = [folder and LoRARequest("any", 1, folder) for folder in folders]
    return llm.generate([TEXT] * len(wanted), GREEDY, lora_request=wanted, use_tqdm=False)


def assert_like_peft(llm, *folders):
    for folder, result in zip(folders, generate(llm, *folders), strict=True):
        assert_greedy_with(folder, result.prompt_token_ids, result.outputs[0].token_ids)


def test_it_is_served_beside_another_adapter_and_the_model_cold_and_warm(llm, tiny_model):
    modules = ["embed_tokens", "lm_head", "norm", "input_layernorm"]
    folders = write_adapter(tiny_model, modules_to_save=modules), adapter_folder(tiny_model)
    for num_cached in (0, 16):
        *tuned, plain = generate(llm, *folders, None)
        assert_greedy(tiny_model, plain.prompt_token_ids, plain.outputs[0].token_ids)
        for folder, result in zip(folders, tuned, strict=True):
            assert_greedy_with(folder, result.prompt_token_ids, result.outputs[0].token_ids)
            assert result.num_cached_tokens == num_cached


def test_slots_never_hold_more_saved_tensors_than_there_is_memory_for(llm, heads, monkeypatch):
    load, counts = CpuReplacements.load, []

    def count_heads(slots, *arguments):
        load(slots, *arguments)
        counts.append(len(slots.heads))

    monkeypatch.setattr(CpuReplacements, "load", count_heads)
    with pytest.raises(InvalidRequestError, match=r"^lora_request: .*modules_to_save.*unload one"):
        generate(llm, *heads)
    assert_like_peft(llm, heads[0], heads[1])
    assert_like_peft(llm, heads[1], heads[2])  # The unused one makes way.
    assert max(counts) == 2


def test_a_tokenizer_beside_the_adapter_may_add_only_padding(llm, heads, tiny_model, tmp_path):
    shutil.copytree(heads[0], tmp_path, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_special_tokens({"pad_token": "[PADDING]"})
    tokenizer.save_pretrained(tmp_path)
    (result,) = generate(llm, tmp_path)
    assert_greedy_with(heads[0], result.prompt_token_ids, result.outputs[0].token_ids)

    other = shutil.copytree(adapter_folder(tiny_model, 1), tmp_path / "other")
    tokenizer.add_tokens(["<sql>"])
    tokenizer.save_pretrained(other)
    with pytest.raises(InvalidRequestError, match=r"^lora_request: .*adds the token '<sql>'"):
        generate(llm, other)
