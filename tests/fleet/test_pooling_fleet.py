"""A chat model, an embedding model and a reranker behind one endpoint, as in examples/rag.py."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.pooling import texts
from support.served import Served, eventually
from warmfleet import Client

EXAMPLES = Path(__file__).parents[2] / "examples"
ACCESS = """
admin-key: admin-key
tenants:
  free: {api-keys: [free-key]}
  limited: {api-keys: [limited-key], requests-per-minute: 2}
"""

pytestmark = [pytest.mark.slow, pytest.mark.ray]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    config = tmp_path_factory.mktemp("rag") / "config.yaml"
    config.write_text((EXAMPLES / "rag.yaml").read_text() + ACCESS)
    with Served("serve", "--config", config, "--num-blocks", 256) as served:
        eventually(lambda: len(call(served, "/v1/models").json()["data"]) == 3, 300)
        yield served


def call(served, path, key="free-key", **body):
    return httpx.request(
        "POST" if body else "GET",
        served.url + path,
        json=body or None,
        headers={"authorization": f"Bearer {key}"},
        timeout=60,
        trust_env=False,
    )


def test_the_example_answers_from_the_right_document(served):
    command = [sys.executable, EXAMPLES / "rag.py", served.url]
    environment = os.environ | {"WARMFLEET_API_KEY": "free-key"}
    printed = subprocess.check_output(command, env=environment, text=True)
    answer, _, source = printed.partition("[from: ")
    assert "1874" in answer and "1874" in source

    with Client(served.address, api_key="admin-key") as client:
        [timeline, *_] = eventually(lambda: client.requests(model="rerank"))
    assert (timeline.outcome, timeline.generated_tokens) == ("completed", 0)
    assert timeline.prompt_tokens > 10


def test_a_rate_counts_calls_while_metrics_and_forgetting_count_texts(served):
    embedded = call(served, "/v1/embeddings", "limited-key", model="embed", input=texts(5))
    ranking = {"model": "rerank", "query": "salt", "documents": texts(3)}
    ranked = call(served, "/v2/rerank", "limited-key", **ranking)
    refused = call(served, "/v2/rerank", "limited-key", **ranking)
    assert [each.status_code for each in (embedded, ranked, refused)] == [200, 200, 429]

    def total(name, model):
        families = text_string_to_metric_families(call(served, "/metrics", "admin-key").text)
        wanted = {"tenant": "limited", "model_name": model}.items()
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and wanted <= s.labels.items())

    for model, reply, count in (("embed", embedded, 5), ("rerank", ranked, 3)):
        assert total("warmfleet_tenant_requests_total", model) == count
        num_tokens = reply.json()["usage"]["prompt_tokens"]
        assert total("warmfleet_tenant_prompt_tokens_total", model) == num_tokens

    with Client(served.address, api_key="admin-key") as admin:
        eventually(lambda: len(admin.requests(tenant="limited")) == 8)
        admin.forget(tenant="limited")
        assert not admin.requests(tenant="limited")


def test_a_call_outlives_its_worker_and_gets_the_same_vectors(served):
    inputs = texts(150, most_words=60)
    with (
        Client(served.address, api_key="admin-key") as admin,
        Client(served.address, api_key="free-key") as client,
        ThreadPoolExecutor(1) as thread,
    ):
        [worker] = admin.status(model="embed").workers
        os.kill(worker.pid, signal.SIGSTOP)  # It takes the call, and never answers.
        running = thread.submit(client.embed, inputs, model="embed")
        assert not wait([running], timeout=2).done
        os.kill(worker.pid, signal.SIGKILL)
        moved = [result.outputs for result in running.result()]
        assert moved[:20] == [result.outputs for result in client.embed(inputs[:20], model="embed")]
        eventually(lambda: any(r.num_failovers for r in admin.requests(model="embed", limit=200)))
