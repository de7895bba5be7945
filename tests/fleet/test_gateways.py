"""`serve --gateways 2`, with a tiny model."""

import contextlib
import json
import ssl
import sys
from collections import Counter

import httpx
import psutil
import pytest
import trustme

from support.cluster import Cluster
from support.monitoring import samples, values
from support.served import FREE_PORTS, Served, assert_one_sentence, eventually, is_alive, warmfleet
from warmfleet import Client, SamplingParams

TWO = ["--gateways", 2, "--num-blocks", 600, "--dtype", "float32", "--drain-timeout", 120]
RULES = " ".join(f"Rule {number} holds at all times." for number in range(40))
GENERATE = "import sys, warmfleet; warmfleet.Client(sys.argv[1]).generate('Hello')"


def gateways_among(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith("ray::_GatewayP") and is_alive(process):
                found.append(process)
    return found


def one_for_each(served, address, connect, stack):
    """A client with an open connection to each process, by its id."""
    port, clients = int(address.rpartition(":")[2]), {}

    def connections():
        return {
            (process.pid, each.raddr)
            for process in gateways_among(served.descendants())
            for each in process.net_connections()
            if each.laddr.port == port and each.status == psutil.CONN_ESTABLISHED
        }

    def add_client():
        before = connections()
        client = stack.enter_context(connect())
        for pid, _ in connections() - before:
            clients[pid] = client
        return len(clients) == 2

    eventually(add_client, 120)
    return clients


def test_a_trace_that_exists_is_refused_before_the_model_loads(tmp_path):
    (tmp_path / "trace").write_text("mine")
    done = warmfleet("serve", *TWO, "--record-trace", tmp_path / "trace", *FREE_PORTS, check=False)
    assert_one_sentence(done, "trace exists")
    assert (tmp_path / "trace").read_text() == "mine"


@pytest.mark.ray
@pytest.mark.slow
def test_two_processes_act_as_one_gateway_through_a_death_and_a_drain(tiny_model, tmp_path):
    authority, ca = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    flags = [*TWO, "--tls-cert", "pem", "--tls-key", "pem", "--hang-timeout", 60]
    flags += ["--record-trace", "trace"]
    trust = ssl.create_default_context(cafile=ca)

    @contextlib.contextmanager
    def over_http():
        url, limits = f"https://{served.http_address}", httpx.Limits(keepalive_expiry=None)
        with httpx.Client(base_url=url, verify=trust, timeout=60, limits=limits) as client:
            client.get("/live")
            yield client

    @contextlib.contextmanager
    def over_grpc():
        with Client(served.address, tls=str(ca)) as client:
            client.model_info()
            yield client

    def respond(client, stamp, **body):
        body |= {"instructions": f"{stamp}. {RULES}", "input": "Hello", "max_output_tokens": 1}
        return client.post("/v1/responses", json=body).raise_for_status().json()

    def completed(client):
        text = client.get("/metrics").text
        assert max(Counter((s.name, str(s.labels)) for s in samples(text)).values()) == 1
        assert values(text, "status_up") == values(text, "fleet_info") == 1
        return values(text, "requests_total", outcome="completed")

    with (
        Served("serve", tiny_model, *flags, cwd=tmp_path) as served,
        contextlib.ExitStack() as stack,
    ):
        (pid, first), (_, second) = one_for_each(
            served, served.http_address, over_http, stack
        ).items()
        earlier = respond(first, "Monday")
        assert second.get(f"/v1/responses/{earlier['id']}").json() == earlier
        salts = []

        def is_advised():  # On a busy machine the store may be too late for an answer.
            salts.append(salt := f"salt {len(salts)}")
            respond(first, "Monday", cache_salt=salt)
            return respond(second, "Friday", cache_salt=salt)["cache_advice"]

        eventually(is_advised)
        count = 1 + 2 * len(salts)
        assert completed(first) == completed(second) == count

        for flag, address in ("--grpc-port", served.address), ("--http-port", served.http_address):
            taken = [*FREE_PORTS, flag, address.rpartition(":")[2]]
            assert_one_sentence(warmfleet("serve", *TWO, *taken, check=False), "already in use")

        psutil.Process(pid).kill()
        respond(second, "Tuesday", previous_response_id=earlier["id"])
        eventually(lambda: sum(r["message"] == "Serving." for r in served.records()) == 3, 120)
        clients = one_for_each(served, served.http_address, over_http, stack)
        assert [completed(client) for client in clients.values()] == [count + 1] * 2
        for client in clients.values():
            respond(client, "Monday")

        callers = list(one_for_each(served, served.address, over_grpc, stack).values())
        worker, processes = psutil.Process(callers[0].status().workers[0].pid), served.descendants()
        params = SamplingParams(temperature=0, max_tokens=600, ignore_eos=True)
        streams = [caller.stream("Hello", params) for caller in callers]
        begun = [len(next(stream).token_ids) for stream in streams]
        worker.suspend()  # so that the streams are sure to outlast the signal
        served.process.terminate()
        eventually(lambda: all(c.get("/health").status_code == 503 for c in clients.values()))
        worker.resume()
        for length, stream in zip(begun, streams, strict=True):
            assert length + sum(len(chunk.token_ids) for chunk in stream) == 600
        assert served.process.wait(60) == 0
        assert not list(filter(is_alive, processes))
        assert "Traceback" not in served.log

    # The killed process, the survivor and the replacement each recorded the first prompt.
    lines = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    assert len(lines) == count + 5
    repeats = [line for line in lines if line["hash_ids"][0] == lines[0]["hash_ids"][0]]
    assert repeats == [lines[0], *lines[-4:-2]]
    times = [line["timestamp"] for line in lines[:-2]]
    assert times == sorted(times)


@pytest.mark.ray
@pytest.mark.slow
def test_on_a_cluster_they_end_with_a_killed_serve_and_outlive_a_detached_one(tiny_model):
    with Cluster() as cluster:
        head, ray = cluster.add_node(), ["--ray-address", cluster.address]

        def gateways():
            ours = psutil.Process(head.pid).children(recursive=True)
            return gateways_among(ours)

        with Served("serve", tiny_model, *TWO, *ray, prefix=head.prefix) as served:
            assert len(gateways()) == 2
            served.descendants()[0].kill()
            eventually(lambda: not gateways())

        ports = [address.rpartition(":")[2] for address in (served.address, served.http_address)]
        flags = ["--name", "chat", "--grpc-port", ports[0], "--http-port", ports[1], *ray]
        warmfleet("serve", tiny_model, "--detach", *TWO, *flags, prefix=head.prefix)
        head.run(sys.executable, "-c", GENERATE, served.address)
        (listed,) = json.loads(warmfleet("list", "--json", *ray, prefix=head.prefix).stdout)
        assert sorted(each["process"] for each in listed["gateways"]) == [0, 1]
        warmfleet("stop", "chat", *ray, prefix=head.prefix)
        eventually(lambda: not gateways())
