import json
import shutil

import pytest

from support.adapters import adapter_folder, assert_greedy_with, write_adapter
from support.families import family_folder
from support.reference import assert_greedy
from warmfleet import LLM, ConfigError, InvalidRequestError, LoRARequest, ModelError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
TEXT = "One small step for a man, and then a few more of them, until a whole block is full."
SMALL = {"dtype": "float32", "num_blocks": 64, "enable_lora": True}


@pytest.fixture(scope="module")
def folders(tiny_model):
    return [adapter_folder(tiny_model, seed) for seed in range(4)]


@pytest.fixture(scope="module")
def llm(tiny_model, folders):
    """With two slots, and memory for three adapters, one of which is `own`."""
    modules = [json.dumps({"name": "own", "path": folders[0]})]
    sizes = {"max_loras": 2, "max_cpu_loras": 2, "lora_memory_gb": 290_000 / 2**30}
    with LLM(tiny_model, lora_modules=modules, **sizes, **SMALL) as llm:
        yield llm


def check(result, folder):
    assert_greedy_with(folder, result.prompt_token_ids, result.outputs[0].token_ids)
    return result.cache_report.num_cached_tokens


def test_each_prompt_of_a_call_may_have_its_own_adapter(llm, folders, tiny_model):
    wanted = [LoRARequest("own"), *(LoRARequest("same", 1, each) for each in folders[1:3]), None]
    *tuned, plain = llm.generate([TEXT] * 4, GREEDY, lora_request=wanted, use_tqdm=False)
    assert list(map(check, tuned, folders)) == [0] * 3
    assert_greedy(tiny_model, plain.prompt_token_ids, plain.outputs[0].token_ids)
    messages = [{"role": "user", "content": "Hi"}]
    check(*llm.chat(messages, GREEDY, use_tqdm=False, lora_request=wanted[1]), folders[1])


def test_a_folder_that_is_written_again_is_a_new_adapter_and_old_ones_make_way(
    llm, folders, tmp_path
):
    request, cached = LoRARequest("trained", 7, tmp_path), []
    for folder in (folders[1], folders[2], folders[3], folders[1]):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        (result,) = llm.generate(f"2. {TEXT}", GREEDY, lora_request=request, use_tqdm=False)
        cached.append(check(result, folder))
    assert cached == [0, 0, 0, 16]


def test_a_wrong_lora_request_is_refused_by_name(llm, folders):
    foreign = write_adapter(family_folder("llama-3"), target_modules=["q_proj"])
    for wanted, cause in [
        ([None], "has 1 items for 3 prompts"),
        (folders[1], "must be a LoRARequest"),
        (LoRARequest("unknown"), "has no lora_path"),
        (LoRARequest("a", 1, foreign), r"for another model.*q_proj the shape \[64, 64\]"),
        ([LoRARequest("a", 1, each) for each in folders[1:]], "--lora-memory-gb"),
    ]:
        with pytest.raises(InvalidRequestError, match=f"^lora_request: .*{cause}"):
            llm.generate([TEXT] * 3, GREEDY, lora_request=wanted, use_tqdm=False)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"lora_modules": ["a=/x"], "enable_lora": False}, ConfigError, "needs enable_lora"),
        ({"lora_modules": ["/x"]}, ConfigError, "a name, an equals sign and a path"),
        ({"lora_modules": ["{"]}, ConfigError, "lora_modules"),
        ({"lora_modules": ["a=/x", "a=/y"]}, ConfigError, "two have one name"),
        ({"lora_modules": ["a=/no/such/folder"]}, ModelError, "does not exist"),
    ],
)
def test_wrong_modules_are_refused_at_start(tiny_model, options, error, cause):
    with pytest.raises(error, match=cause):
        LLM(tiny_model, **SMALL | options)
