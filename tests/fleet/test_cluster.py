"""A fleet on a Ray cluster whose nodes are separate hosts, so that nothing assumes localhost."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from support.cluster import Cluster
from support.families import write_family
from support.reference import assert_greedy
from support.served import FREE_PORTS, START_TIMEOUT_S, WARMFLEET, Served, eventually, warmfleet

pytestmark = [pytest.mark.ray, pytest.mark.slow]

# Streams one long answer, and says on which node once it has begun.
STREAM = """
import sys
from warmfleet import Client, SamplingParams
client = Client(sys.argv[1])
params = SamplingParams(temperature=0.8, seed=5, max_tokens=2500, ignore_eos=True)
token_ids = []
for chunk in client.stream("Hello", params):
    if not token_ids:
        while not (busy := [w for w in client.status().workers if w.stats.num_running]):
            pass
        print(busy[0].node, flush=True)
    token_ids += chunk.token_ids
print(token_ids)
"""
# A hot prefix, and then more requests with it than one worker should carry.
BURST = """
import sys
from warmfleet import Client
client, prefix = Client(sys.argv[1]), list(range(1024))
client.generate(prompt_token_ids=[prefix])
results = client.generate(prompt_token_ids=[prefix + [i] * 400 for i in range(16)])
print(sum(result.cache_report.hit_peer for result in results))
"""
GREEDY = """
import json, sys
from warmfleet import Client, SamplingParams
params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
(result,) = Client(sys.argv[1]).generate("Once upon a time", params)
print(json.dumps([result.prompt_token_ids, result.outputs[0].token_ids]))
"""
# One answer, from a model in this process or from a fleet.
SAMPLED = """
import sys
from warmfleet import LLM, Client, SamplingParams
kind, name = sys.argv[1:]
source = LLM(name, dtype="float32", num_blocks=64) if kind == "--model" else Client(name)
params = SamplingParams(temperature=0.8, seed=5, max_tokens=24, ignore_eos=True)
(result,) = source.generate({"prompt_token_ids": list(range(99))}, params)
print([result.num_cached_tokens, list(result.outputs[0].token_ids)])
"""
# The command, with less patience once it has joined.
IMPATIENT = """
from warmfleet.cli.main import main
from warmfleet.fleet import cluster, registry
patient = registry.ask_supervisor
def ask_supervisor(*arguments):
    cluster.ANSWER_TIMEOUT_S = 1
    return patient(*arguments)
registry.ask_supervisor = ask_supervisor
main()
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(separate_hosts=True) as cluster:
        cluster.nodes = [cluster.add_node(), cluster.add_node()]
        yield cluster


def on_head(cluster, *arguments, **options):
    return warmfleet(*arguments, prefix=cluster.head.prefix, **options)


def fleets(cluster):
    return json.loads(on_head(cluster, "list", "--json", "--ray-address", cluster.address).stdout)


def workers(cluster, address):
    return json.loads(on_head(cluster, "status", "--json", "--address", address).stdout)["workers"]


def await_workers(cluster, address, condition, timeout_s=180):
    """The first true value of `condition`. One process watches: each new one would cost 0.5 s."""
    command = [*cluster.head.prefix, WARMFLEET, "status", "--json", "--watch", "--address", address]
    deadline = time.monotonic() + timeout_s
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:  # It ends with its pipe.
        for line in watcher.stdout:
            if value := condition(seen := json.loads(line)["workers"]):
                return value
            assert time.monotonic() < deadline, seen
    pytest.fail("The watcher ended.")


def begin_stream(cluster, address):
    command = [*cluster.head.prefix, sys.executable, "-c", STREAM, address]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    process.node = process.stdout.readline().strip()
    return process


def finish(stream):
    return json.loads(stream.communicate(timeout=200)[0])


def processes_on(host, name):
    found = []
    for process in psutil.Process(host.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * process.name().startswith(name)
    return found


def worker_processes(cluster):
    return [process for host in cluster.nodes for process in processes_on(host, "ray::Worker")]


def test_gpus_that_never_come_are_named_while_waiting_and_then_fail(cluster, tiny_model):
    flags = ["--device", "cuda", "--placement-timeout", 2, "--ray-address", cluster.address]
    done = on_head(cluster, "serve", tiny_model, *flags, *FREE_PORTS, check=False)
    *progress, error = done.stderr.splitlines()
    assert done.returncode == 1
    assert any("1 GPU (the cluster has 0 free)" in line for line in progress)
    assert error.startswith("error: After 2 s, worker 0 is still waiting for")


def test_a_worker_spans_two_nodes_and_sigkill_of_its_serve_leaves_no_actor(cluster, tiny_model):
    ray = ["--ray-address", cluster.address]
    flags = ["--tensor-parallel-size", 2, "--num-blocks", 64, "--dtype", "float32", *ray]
    with Served("serve", tiny_model, *flags, prefix=cluster.head.prefix) as served:
        assert [len(processes_on(host, "ray::Worker")) for host in cluster.nodes] == [1, 1]
        answer = cluster.head.run(sys.executable, "-c", GREEDY, served.address).stdout
        assert_greedy(tiny_model, *json.loads(answer))

        (supervisor,) = processes_on(cluster.head, "ray::Supervisor")
        supervisor.suspend()
        listing = cluster.head.run(sys.executable, "-c", IMPATIENT, "list", *ray, check=False)
        supervisor.resume()
        silent = f"Fleet 'default' on the Ray cluster at {cluster.address} did not answer in 1 s"
        assert (listing.returncode, listing.stderr) == (1, f"error: {silent}.\n")

        served.send_signal(signal.SIGKILL)
        eventually(lambda: not worker_processes(cluster))
    eventually(lambda: fleets(cluster) == [])


def test_a_detached_fleet_outlives_a_gateway_and_a_node_until_it_is_stopped(cluster, tiny_model):
    ray = ["--ray-address", cluster.address]
    flags = ["--name", "chat", "--workers", 2, "--num-blocks", 600, "--hang-timeout", 5, *ray]
    flags += ["--dtype", "float32", "--drain-timeout", 200]
    on_head(cluster, "serve", tiny_model, "--detach", *flags, *FREE_PORTS)
    (listed,) = fleets(cluster)
    assert (listed["name"], listed["ready_workers"]) == ("chat", 2)
    address = listed["gateways"][0]["grpc"]
    before = workers(cluster, address)
    assert {worker["node"] for worker in before} == {host.ip for host in cluster.nodes}
    assert int(cluster.head.run(sys.executable, "-c", BURST, address).stdout) >= 1024

    again = on_head(cluster, "serve", tiny_model, *flags, *FREE_PORTS, check=False)
    assert "already has a fleet 'chat'" in again.stderr

    with Served("gateway", "--name", "chat", *ray, prefix=cluster.head.prefix) as second:
        undisturbed = finish(begin_stream(cluster, second.address))
        second.send_signal(signal.SIGKILL)
    assert [worker["pid"] for worker in workers(cluster, address)] == [w["pid"] for w in before]

    # The busy worker's link is cut: it closes no connection, it just says nothing more.
    stream = begin_stream(cluster, address)
    lost = next(host for host in cluster.nodes if host.ip == stream.node)
    lost.run("ip", "link", "set", "eth0", "down")
    assert finish(stream) == undisturbed
    lost.stop()

    pending = await_workers(
        cluster, address, lambda seen: [w for w in seen if w["state"] == "pending"]
    )
    assert "waiting for 1 CPU" in pending[0]["detail"]
    cluster.nodes = [host for host in cluster.nodes if host is not lost] + [cluster.add_node()]
    await_workers(cluster, address, lambda seen: [w["state"] for w in seen] == ["ready"] * 2)

    stream = begin_stream(cluster, address)
    on_head(cluster, "stop", "chat", *ray)
    assert finish(stream) == undisturbed
    assert fleets(cluster) == []
    eventually(lambda: not worker_processes(cluster))
    missing = on_head(cluster, "gateway", "--name", "chat", *ray, *FREE_PORTS, check=False)
    assert "has no fleet 'chat'" in missing.stderr


def test_experts_spread_over_two_nodes_give_one_workers_answer_though_a_node_is_cut_off(
    cluster, tiny_model, tmp_path
):
    model = write_family(tmp_path, "mixtral", vocab_size=49152)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(Path(tiny_model) / name, model)

    def answer(*source):
        return json.loads(cluster.head.run(sys.executable, "-c", SAMPLED, *source).stdout)

    _, expected = answer("--model", str(model))
    flags = ["-dp", 2, "-ep", "--num-blocks", 64, "--dtype", "float32", "--hang-timeout", 5]
    flags += ["--step-timeout", 4, "--ray-address", cluster.address]
    with Served("serve", model, *flags, prefix=cluster.head.prefix) as served:
        assert answer("--address", served.address) == [0, expected]
        refused = on_head(cluster, "scale", 3, "--address", served.address, check=False)
        assert "must stay 2" in refused.stderr

        # The worker that has the prompt stays, and its step waits for the other's replacement.
        before = await_workers(
            cluster, served.address, lambda seen: [w for w in seen if w["stats"]["cached_blocks"]]
        )
        lost = next(host for host in cluster.nodes if host.ip != before[0]["node"])
        lost.run("ip", "link", "set", "eth0", "down")
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(answer, "--address", served.address)
            try:
                await_workers(
                    cluster, served.address, lambda seen: seen[0]["state"] != seen[1]["state"]
                )
            finally:  # Or a failure would leave the request waiting, and the cluster a node short.
                lost.stop()
                cluster.nodes = [host for host in cluster.nodes if host is not lost]
                cluster.nodes.append(cluster.add_node())
            assert waiting.result() == [96, expected]
        assert served.stop() == 0
    eventually(lambda: not worker_processes(cluster))


def test_sigterm_ends_a_command_whose_head_has_frozen_since_it_joined(cluster, tiny_model):
    """Last in this file, since the cluster does not recover."""
    flags = ["--device", "cuda", "--ray-address", cluster.address]
    with Served("serve", tiny_model, *flags, prefix=cluster.head.prefix, wait=False) as served:
        eventually(lambda: "waiting for" in served.log, START_TIMEOUT_S)
        processes_on(cluster.head, "gcs_server")[0].suspend()
        served.send_signal(signal.SIGTERM)
        assert served.process.wait(50) == 1  # Ray itself gives up after 60 s.
        assert f"error: The Ray cluster at {cluster.address} did not answer" in served.log
        assert "Traceback" not in served.log
