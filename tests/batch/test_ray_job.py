"""`ray job submit`, on a real cluster whose head has no resources and whose network is loopback."""

import json
import re
import sys
import time
from pathlib import Path

import pytest

from support.batches import choices, parse_records
from support.cluster import Cluster
from support.served import START_TIMEOUT_S, eventually

pytestmark = [pytest.mark.ray, pytest.mark.slow]

SUBMIT = Path(__file__).parents[2] / "examples" / "ray_job" / "submit.sh"
FETCH = """
import sys, urllib.request
body = sys.argv[2].encode() if sys.argv[2:] else None
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(opener.open("http://127.0.0.1:8000" + sys.argv[1], body).read().decode())
"""


@pytest.fixture(scope="module")
def head():
    with Cluster(dashboard=True) as cluster:
        cluster.add_node(num_cpus=2)
        cluster.head.prefix.append(f"RAY_API_SERVER_ADDRESS={cluster.dashboard_url}")
        yield cluster.head


def test_a_batch_job_and_then_a_serving_job_run_on_the_cluster(head, real_model, tmp_path):
    output, engine = tmp_path / "answers.jsonl", ["--num-blocks", 64, "--dtype", "float32"]
    log = head.run(SUBMIT, output, "--model", real_model, *engine).stdout
    assert "4 lines: 4 answered, 0 with errors" in log
    assert re.search(r"[1-9]\d* of \d+ prompt tokens", log)
    answers = choices(parse_records(output.read_bytes()))
    capitals = {"france": "Paris", "japan": "Tokyo", "italy": "Rome", "egypt": "Cairo"}
    for country, capital in capitals.items():
        assert capital in answers[country][0]["message"]["content"]

    # It needs the cores that the batch job had, so that job must have given them back.
    serve = ["warmfleet", "serve", real_model, *engine, "--cpus-per-worker", 2]
    head.run("ray", "job", "submit", "--no-wait", "--submission-id", "serve", "--", *serve)

    def fetch(*arguments):
        return head.run(sys.executable, "-S", "-c", FETCH, *arguments, check=False).stdout

    eventually(lambda: time.sleep(0.5) or fetch("/health"), START_TIMEOUT_S)
    first = json.loads(SUBMIT.with_name("requests.jsonl").read_text().splitlines()[0])
    assert (
        json.loads(fetch(first["url"], json.dumps(first["body"])))["choices"] == answers["france"]
    )
    head.run("ray", "job", "stop", "serve")
    eventually(lambda: not fetch("/live"))


def test_an_output_in_the_job_s_working_directory_is_refused(head):
    done = head.run(SUBMIT, "answers.jsonl", check=False)
    assert done.returncode != 0
    assert "answers.jsonl is in the job's working directory" in done.stdout
