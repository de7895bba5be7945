"""`warmfleet serve` with the real model, real actors and real sockets."""

import ipaddress
import json
import re
import socket

import httpx
import psutil
import pytest

from support.reference import PROMPTS, assert_greedy
from support.served import eventually, warmfleet
from support.wired import prompt_of
from warmfleet import Client, InvalidRequestError, SamplingParams

ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


@pytest.fixture
def client(fleet):
    with Client(fleet.address) as client:
        yield client


def computed_tokens(client):
    """By each worker, once the controller has heard that all are idle."""

    def idle_workers():
        workers = client.status().workers
        return not any(w.stats.num_running + w.stats.num_waiting for w in workers) and workers

    return [worker.stats.computed_prompt_tokens for worker in eventually(idle_workers)]


def test_greedy_tokens_through_the_cluster_are_those_of_transformers(client, real_model):
    params = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
    for result in client.generate(PROMPTS, params):
        assert len(result.outputs[0].token_ids) == 32
        assert_greedy(real_model, result.prompt_token_ids, result.outputs[0].token_ids)


def test_the_second_request_with_a_prefix_lands_on_the_worker_that_holds_it(client):
    prefixes = [prompt_of(96, seed) for seed in (101, 102)]
    cold = client.generate([{"prompt_token_ids": [*p, 1]} for p in prefixes], ONE_TOKEN)
    assert [result.num_cached_tokens for result in cold] == [0, 0]
    for prefix in reversed(prefixes):
        (warm,) = client.generate({"prompt_token_ids": [*prefix, 2, 3]}, ONE_TOKEN)
        assert (warm.cache_report.hit_local, warm.num_cached_tokens) == (96, 96)


def test_a_cold_burst_computes_its_prefix_once_in_the_whole_fleet(client):
    client.reset_cache()
    before = sum(computed_tokens(client))
    prompts = [prompt_of(1024, 103) + prompt_of(4, seed) for seed in range(32)]
    results = client.generate(prompt_token_ids=prompts, sampling_params=ONE_TOKEN)
    assert sum(result.num_cached_tokens for result in results) == 31 * 1024
    eventually(lambda: sum(computed_tokens(client)) - before >= 1024 + 32 * 4)
    assert sum(computed_tokens(client)) - before == 1024 + 32 * 4


def test_an_invalid_request_names_its_field_and_the_workers_live(client):
    with pytest.raises(InvalidRequestError, match="prompt"):
        client.generate({"prompt_token_ids": [1, 49152]})
    assert client.generate("Hello", ONE_TOKEN)[0].outputs[0].token_ids
    assert [worker.restarts for worker in client.status().workers] == [0, 0]


def test_status_names_the_real_processes(fleet):
    status = json.loads(warmfleet("status", "--json", "--address", fleet.address).stdout)
    assert [(w["id"], w["state"]) for w in status["workers"]] == [(0, "ready"), (1, "ready")]
    pids = {part["pid"] for part in (status["controller"], *status["workers"])}
    assert len(pids) == 3
    assert pids <= {process.pid for process in fleet.descendants()}


def test_generate_streams_an_answer(fleet):
    question = "What is the capital of France?"
    arguments = ["--address", fleet.address, "--temperature", 0, "--max-tokens", 12]
    assert "Paris" in warmfleet("generate", question, *arguments).stdout


def test_health_and_metrics_are_served(fleet):
    assert httpx.get(f"{fleet.url}/health").status_code == 200
    assert "warmfleet_prompt_tokens_total{" in httpx.get(f"{fleet.url}/metrics").text


def test_a_request_id_follows_its_request_across_processes_and_no_text_is_logged(fleet, client):
    (result,) = client.generate("The password is swordfish", ONE_TOKEN)

    def parts():
        return {r["part"] for r in fleet.records() if r.get("request_id") == result.request_id}

    eventually(lambda: parts() == {"gateway", "worker"})
    assert "swordfish" not in fleet.log
    [end] = [
        r for r in fleet.records() if r.get("request_id") == result.request_id and "outcome" in r
    ]
    assert end["worker"] in (0, 1) and "API keys are off" in fleet.log


def test_list_finds_an_embedded_fleet_at_its_loopback_address(fleet):
    (raylet,) = (process for process in fleet.descendants() if process.name() == "raylet")
    address = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
    (listed,) = json.loads(warmfleet("list", "--json", "--ray-address", address).stdout)
    assert [gateway["grpc"] for gateway in listed["gateways"]] == [fleet.address]


def test_the_embedded_cluster_keeps_to_loopback_and_has_no_dashboard(fleet):
    hosts = set()
    for process in fleet.descendants():
        assert not process.cmdline()[1:2] or "dashboard.py" not in process.cmdline()[1]
        assert process.name() != "ray::DashboardAgent"
        listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        hosts |= {connection.laddr.ip.removeprefix("::ffff:") for connection in listening}
    assert hosts
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_a_port_in_use_is_an_error_even_if_its_owner_would_share_it(flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        done = warmfleet("serve", "--grpc-port", 0, "--http-port", 0, flag, port, check=False)
    assert done.returncode == 1
    assert f"127.0.0.1:{port} (Address already in use)" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_store_is_replaced_when_it_dies_and_keeps_its_responses(fleet):
    def respond(**body):
        body |= {"input": "Hello", "max_output_tokens": 1}
        return httpx.post(f"{fleet.url}/v1/responses", json=body, timeout=60).json()

    first = respond()
    second = respond(previous_response_id=first["id"])
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    [store] = [each for each in fleet.descendants() if "StoreActor" in each.name()]
    store.kill()
    assert respond()["store"]
    again = respond(previous_response_id=first["id"])
    assert again["usage"]["input_tokens"] == second["usage"]["input_tokens"]
