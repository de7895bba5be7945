"""Blocks that a CPU stored in version 1 of the disk format are still a hit, and still right.

Never write these files again. A release that has to raise the version tests that it is a miss, and
adds a sample of its own.
"""

import shutil
from pathlib import Path

import pytest

from support.engines import Driver
from warmfleet import LLM, SamplingParams
from warmfleet.core.ownership import ForgetOrder

HERE = Path(__file__).parent
PROMPT = {"prompt_token_ids": list(range(3, 150, 3))}


@pytest.fixture
def directory(tmp_path):
    directory = shutil.copytree(HERE / "451b536" / "disk", tmp_path / "disk")
    for each in (directory, *directory.iterdir()):
        each.chmod(0o700)
    return directory


def test_the_first_forget_deletes_them_and_counts_them_apart(directory):
    counts = Driver(disk_cache_dir=directory).forget(ForgetOrder.of("anyone"))
    assert (counts["disk_files"], counts["disk_files_without_owner"]) == (0, 1)
    assert not list(directory.glob("*/*"))


def test_stored_blocks_give_the_scores_of_computed_ones(directory):
    options = {"device": "cpu", "dtype": "float32", "num_blocks": 64, "disk_cache_dir": directory}
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with LLM(HERE / "0.1.0" / "model", **options) as llm:
        read, computed = llm.generate([PROMPT, PROMPT | {"cache_salt": "another"}], params)
    assert (read.cache_report.hit_disk, computed.num_cached_tokens) == (48, 0)
    ours, theirs = read.outputs[0], computed.outputs[0]
    assert ours.token_ids == theirs.token_ids
    assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-4)
