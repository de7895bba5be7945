import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.checkpoints import write_tiny_llama
from support.reference import assert_greedy
from support.wired import prompt_of
from warmfleet import LLM, ModelError, SamplingParams

PROMPT = {"prompt_token_ids": prompt_of(70)}


def test_answers_are_of_one_version_and_reuse_no_block_of_another(tiny_model, tmp_path):
    for name in ("new", "torn"):
        (tmp_path / name).mkdir()
    new, torn = (write_tiny_llama(tmp_path / name, seed=1) for name in ("new", "torn"))
    with Path(torn, "model.safetensors").open("r+b") as file:
        file.truncate(10_000)
    tiers = {"host_cache_gb": 0.01, "disk_cache_dir": tmp_path / "disk"}

    def generate(llm, model, max_tokens=6):
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        (result,) = llm.generate(PROMPT, params, use_tqdm=False)
        assert_greedy(model, result.prompt_token_ids, result.outputs[0].token_ids)
        return result.weights_version, result.num_cached_tokens

    with LLM(tiny_model, dtype="float32", num_blocks=64, **tiers) as llm:
        first, _ = generate(llm, tiny_model)
        with pytest.raises(ModelError, match="truncated"):
            llm.update_weights(torn)
        assert generate(llm, tiny_model) == (first, 64)

        backend, has_begun = llm._thread.backend, threading.Event()
        submit = backend.submit
        backend.submit = lambda *arguments: (has_begun.set(), submit(*arguments))[1]
        with ThreadPoolExecutor() as threads:
            running = threads.submit(generate, llm, tiny_model, 500)
            assert has_begun.wait(60)
            second = llm.update_weights(new)
            assert running.result()[0] == first
        assert first.startswith("0-") and second.startswith("1-") and first[2:] != second[2:]
        assert [generate(llm, new) for _ in range(2)] == [(second, 0), (second, 64)]

    with LLM(new, dtype="float32", num_blocks=64, **tiers) as llm:
        assert generate(llm, new) == ("0" + second[1:], 64)
