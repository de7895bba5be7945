"""Several models and tenants behind real gateways, through reloads and the loss of Ray's head."""

import json
import sys

import httpx
import psutil
import pytest

from support.cluster import Cluster
from support.served import Served, eventually, is_alive, warmfleet
from warmfleet import Client

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def write_config(path, models, **tenants):
    shared = {"admin-key": "boss", "num-blocks": 64, "hang-timeout": 60, "drain-timeout": 0}
    path.write_text(json.dumps({**shared, "models": models, "tenants": tenants}, indent=1))


def test_models_and_tenants_change_in_every_gateway_process_with_no_stream_lost(
    tiny_model, tmp_path
):
    config = tmp_path / "fleet.yaml"
    first = {"model": str(tiny_model), "max-model-len": 512}
    broken = {"model": str(tmp_path / "empty")}
    (tmp_path / "empty").mkdir()
    limited = {"api-keys": "few", "requests-per-minute": 1}
    write_config(config, {"first": first, "broken": broken}, a={"api-keys": "old"}, b=limited)
    with Served("serve", "--config", config, "--gateways", 2) as served:
        # Each request is a new connection, so both processes are all but sure to be asked.
        limits = httpx.Limits(max_keepalive_connections=0)
        http = httpx.Client(base_url=served.url, limits=limits, timeout=120)

        def complete(model, key, send=http.post, **more):
            body = {"model": model, "prompt": "Hi", "max_tokens": 1, **more}
            return send(
                url="/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}
            )

        def statuses(model, key):
            return sorted(complete(model, key).status_code for _ in range(12))

        def reload():
            flags = ["--address", served.address, "--admin-key", "boss"]
            return warmfleet("reload", *flags, check=False)

        assert statuses("first", "old") == [200] * 12
        assert statuses("first", "few") == [200] + [429] * 11
        refused = complete("broken", "old")
        assert refused.status_code == 503 and "'broken' could not be loaded" in refused.text

        config.write_text(config.read_text().replace('"few"', '"old"'))
        failed = reload()
        assert failed.returncode == 1 and "fleet.yaml, line 20: A key of" in failed.stderr

        second = {"model": str(tiny_model), "max-model-len": 64}
        write_config(config, {"first": first, "second": second}, a={"api-keys": "new"})
        assert "The model 'second' is served." in reload().stdout
        assert statuses("second", "new") == [200] * 12
        assert statuses("first", "old") == [401] * 12
        headers = {"authorization": "Bearer new"}
        cards = http.get("/v1/models", headers=headers).json()["data"]
        assert [(each["id"], each["max_model_len"]) for each in cards] == [
            ("first", 512),
            ("second", 64),
        ]
        body = {"model": "second", "input": "Hi", "max_output_tokens": 16}
        stored = http.post("/v1/responses", json=body, headers=headers).json()
        assert http.get(f"/v1/responses/{stored['id']}", headers=headers).json() == stored

        # With more choices than fit the pool at once, this runs for long enough.
        long = {"n": 6, "max_tokens": 400, "ignore_eos": True, "stream": True}
        request = complete(
            "first", "new", lambda **each: http.build_request("POST", **each), **long
        )
        lines = http.send(request, stream=True).iter_lines()
        next(lines)
        with Client(served.address, api_key="boss") as client:
            first_workers = [psutil.Process(each.pid) for each in client.status().workers]
        changed = {**second, "workers": 2, "max-model-len": 32}
        write_config(config, {"second": changed}, a={"api-keys": "new"})
        with Client(served.address, api_key="boss") as client:
            report = client.reload()
            assert report.needs_restart == ("models.second.max-model-len",)
            assert client.status().wanted_workers == 2
        assert statuses("first", "new") == [404] * 12
        rest = "\n".join(lines)
        assert rest.count('"finish_reason":"length"') == 6 and "[DONE]" in rest
        eventually(lambda: not any(map(is_alive, first_workers)))

        messages = [record["message"] for record in served.records()]
        assert messages.count("Serving.") == 2  # No process had to be replaced.
        ended = [each for each in served.records() if each["message"] == "Request ended."]
        assert {each["tenant"] for each in ended} == {"a", "b"}
        assert served.stop() == 0


HEAD = ["bash", "-c", 'eval "exec $KUBERAY_GEN_RAY_START_CMD"']

ASK = """
import httpx, sys
url, model, key = sys.argv[1:]
body = {"model": model, "prompt": "Hi", "max_tokens": 1}
http = httpx.Client(headers={"authorization": f"Bearer {key}"}, timeout=200, trust_env=False)
try:
    print(http.post(url + "/v1/completions", json=body).status_code)
except httpx.TransportError:
    print(0)
"""

RESTART_GATEWAY = """
import ray
ray.init("auto")
ray.kill(ray.get_actor("gateway", "warmfleet.default"), no_restart=False)
"""

COUNT_STORED = """
import ray
from ray.experimental.internal_kv import internal_kv_get_gcs_client
ray.init("auto")
print(len(internal_kv_get_gcs_client().internal_kv_keys(b"", b"warmfleet")))
"""


def test_a_detached_gateway_keeps_what_it_reloaded_through_a_new_head_and_a_restart(
    tiny_model, tmp_path
):
    config = tmp_path / "fleet.yaml"
    model = {"model": str(tiny_model), "dtype": "float32"}
    write_config(config, {"first": model}, a={"api-keys": "old"})
    with Cluster(redis=True) as cluster:
        cluster.start_head(HEAD, None, RAY_raylet_start_wait_time_s=180)
        node = cluster.add_node(num_cpus=2)
        on_node = {"prefix": node.prefix}
        ray_address = ["--ray-address", cluster.address]

        def status_of(name, key):
            return int(
                node.run(sys.executable, "-c", ASK, "http://127.0.0.1:8000", name, key).stdout
            )

        warmfleet("serve", "--config", config, "--detach", *ray_address, **on_node)
        write_config(config, {"first": model, "second": model}, a={"api-keys": "new"})
        warmfleet("reload", "--admin-key", "boss", **on_node)
        config.unlink()

        cluster.head.stop()
        cluster.start_head(HEAD, None, RAY_raylet_start_wait_time_s=180)
        eventually(lambda: status_of("second", "new") == 200, 300)
        node.run(sys.executable, "-c", RESTART_GATEWAY)
        eventually(lambda: status_of("first", "new") == status_of("second", "new") == 200, 300)
        assert status_of("first", "old") == 401

        warmfleet("stop", "default", *ray_address, **on_node)
        assert json.loads(warmfleet("list", "--json", *ray_address, **on_node).stdout) == []
        assert node.run(sys.executable, "-c", COUNT_STORED).stdout.split()[-1] == "0"
        node.stop()
