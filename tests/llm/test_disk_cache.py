"""The disk tier under real models, from one process or `LLM` to the next."""

import signal
import subprocess
import sys

import pytest

from support.engines import Driver
from support.families import family_folder
from support.stepping import random_prompts, small_options
from warmfleet import LLM, ConfigError, SamplingParams
from warmfleet.workers.start.build import build_runner

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PROMPT = list(range(100, 197))
SMALL = {"dtype": "float32", "num_blocks": 64}

_SCRIPT = f"""
import os, pathlib, sys, time
from warmfleet import LLM, SamplingParams
model, directory, ending = sys.argv[1:]
llm = LLM(model, disk_cache_dir=directory, **{SMALL})
llm.generate(prompt_token_ids=[{PROMPT}], sampling_params=SamplingParams(max_tokens=1))
while ending == "killed" and not list(pathlib.Path(directory).glob("*/*.kv")):
    time.sleep(0.01)
if ending == "killed":
    os.kill(os.getpid(), 9)
"""


def generate(llm, **prompt):
    (result,) = llm.generate({"prompt_token_ids": PROMPT, **prompt}, GREEDY, use_tqdm=False)
    return result.cache_report.hit_disk, result.outputs[0].token_ids


@pytest.mark.parametrize(("ending", "code"), [("returns", 0), ("killed", -signal.SIGKILL)])
def test_a_script_that_never_closes_leaves_the_next_a_hit(tiny_model, tmp_path, ending, code):
    command = [sys.executable, "-c", _SCRIPT, tiny_model, tmp_path, ending]
    assert subprocess.run(command, timeout=300).returncode == code
    with LLM(tiny_model, disk_cache_dir=tmp_path, disk_cache_gb=0.1, **SMALL) as llm:
        num_read, token_ids = generate(llm)
        assert num_read == 96 and generate(llm, cache_salt="another") == (0, token_ids)
        llm.reset_prefix_cache()
        assert not list(tmp_path.glob("*/*")) and generate(llm) == (0, token_ids)


@pytest.mark.slow
def test_another_type_shares_the_directory_and_no_block(tiny_model, tmp_path):
    def num_read(dtype):
        with LLM(tiny_model, disk_cache_dir=tmp_path, **SMALL | {"dtype": dtype}) as llm:
            return generate(llm)[0]

    assert list(map(num_read, ["float32", "float16"] * 2)) == [0, 0, 96, 96]
    assert len(list(tmp_path.glob("v2-*"))) == 2


def test_a_start_that_cannot_work_says_why(tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="disk_cache_gb needs disk_cache_dir"):
        LLM(tiny_model, disk_cache_gb=1)
    tmp_path.chmod(0o777)
    with pytest.raises(ConfigError, match="other users can write"):
        LLM(tiny_model, disk_cache_dir=tmp_path)


@pytest.mark.parametrize("name", ["gemma-3", "qwen3.5"])
def test_real_windows_and_states_give_the_same_scores_from_disk(name, tmp_path):
    options = small_options(family_folder(name), num_blocks=256, disk_cache_dir=tmp_path)
    (prompt,) = random_prompts(100)
    computed, read = (
        Driver(build_runner(options), disk_cache_dir=tmp_path).generate(prompt, 6, logprobs=0)
        for _ in range(2)
    )
    assert (computed.report.hit_disk, read.report.hit_disk) == (0, 96)
    assert read.tokens == computed.tokens
    scores = [[each.chosen[0] for each in answer.logprobs[0]] for answer in (computed, read)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)
