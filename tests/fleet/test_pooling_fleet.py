"""A chat model, an embedding model and a reranker behind one endpoint, as in examples/rag.py."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import pytest

from support.pooling import texts
from support.served import Served, eventually
from warmfleet import Client

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = [pytest.mark.slow, pytest.mark.ray]


@pytest.fixture(scope="module")
def served():
    with Served("serve", "--config", EXAMPLES / "rag.yaml", "--num-blocks", 256) as served:
        listed = f"{served.url}/v1/models"
        eventually(lambda: len(httpx.get(listed, trust_env=False).json()["data"]) == 3, 300)
        yield served


def test_the_example_answers_from_the_right_document(served):
    command = [sys.executable, EXAMPLES / "rag.py", served.url]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    answer, _, source = printed.partition("[from: ")
    assert "1874" in answer and "1874" in source

    with Client(served.address) as client:
        [timeline, *_] = eventually(lambda: client.requests(model="rerank"))
    assert (timeline.outcome, timeline.generated_tokens) == ("completed", 0)
    assert timeline.prompt_tokens > 10


def test_a_call_outlives_its_worker_and_gets_the_same_vectors(served):
    inputs = texts(150, most_words=60)
    with Client(served.address) as client, ThreadPoolExecutor(1) as thread:
        [worker] = client.status(model="embed").workers
        os.kill(worker.pid, signal.SIGSTOP)  # It takes the call, and never answers.
        call = thread.submit(client.embed, inputs, model="embed")
        assert not wait([call], timeout=2).done
        os.kill(worker.pid, signal.SIGKILL)
        moved = [result.outputs for result in call.result()]
        assert moved[:20] == [result.outputs for result in client.embed(inputs[:20], model="embed")]
        assert any(each.num_failovers for each in client.requests(model="embed", limit=200))
