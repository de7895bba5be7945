"""The scripts in examples/, with the real model. tests/batch/test_ray_job.py runs the Ray job."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, *arguments):
    """What it printed, and the last reuse that it reported."""
    command = [sys.executable, EXAMPLES / script, *arguments]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return printed, int(re.findall(r"\[reused (\d+) of", printed)[-1])


def test_the_grpc_call_streams_and_reuses_the_story(fleet):
    printed, reused = run("grpc_call.py", fleet.address)
    assert re.search(r"In short, \w+ \w+", printed)
    assert reused >= 32


def test_the_openai_client_calls_a_tool_and_reuses_the_last_answer(fleet):
    printed, reused = run("openai_client.py", fleet.url)
    assert "Oslo" in printed.splitlines()[0]
    assert re.search(r'get_weather\({"city": "(Lima|Oslo|Rome)"}\)', printed)
    assert reused >= 32


def test_the_offline_script_labels_its_reviews(real_model):
    printed, _ = run("offline.py")
    assert re.findall(r"-> (\w+)", printed) == ["positive", "negative", "positive"]
    first, *later = sorted(map(int, re.findall(r"\[reused (\d+) of", printed)))
    assert first == 0 and min(later) >= 32
