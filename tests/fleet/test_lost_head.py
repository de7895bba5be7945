"""Ray's head dies and another takes over, each running the KubeRay manifest's own script."""

import json
import shutil
import subprocess
import sys

import pytest

from support.adapters import adapter_folder
from support.checkpoints import write_tiny_llama
from support.cluster import Cluster
from support.manifests import containers
from support.served import START_TIMEOUT_S, Served, eventually, warmfleet

pytestmark = [pytest.mark.ray, pytest.mark.slow]

# Changes the fleet and looks at it. From a line that says that the head is gone, until one that
# says that there is another, it sends one request after another. Then it looks again.
CLIENT = """
import json, select, shutil, sys, time, httpx
from warmfleet import Client, SamplingParams
from warmfleet.api.request import Request
address, url, weights, other_adapter = sys.argv[1:]
client = Client(address, api_key="secret")
http = httpx.Client(base_url=url, trust_env=False, timeout=300)
PINNED = list(range(100, 165))
def generate(model=""):
    params = SamplingParams(temperature=0.8, seed=5, max_tokens=32, ignore_eos=True)
    (result,) = client.generate("Hello", params, model=model)
    return result.outputs[0].token_ids
def adapters():
    return sorted(each["id"] for each in http.get("/v1/models").json()["data"][1:])
def respond():
    return http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 16}).json()["id"]
def look():
    while any(each.num_warm_prompts < each.num_prompts for each in client.pins()):
        time.sleep(0.1)
    status = client.status()
    (pinned,) = client.generate(None, SamplingParams(max_tokens=1), [PINNED], model="live")
    stored = [http.get(f"/v1/responses/{key}") for key in (kept, deleted)]
    shown = http.get("/console/api/overview", headers={"authorization": "Bearer secret"}).json()
    seen = {
        "timelines": [each.prompt_tokens for each in client.requests(pinned.request_id)],
        "console": [shown["unavailable"], shown["num_pins"]],
        "version": status.weights_version,
        "size": status.wanted_workers,
        "tokens": generate(),
        "adapters": {name: generate(name) for name in adapters()},
        "pins": [each.id for each in client.pins()],
        "reused": pinned.num_cached_tokens,
        "stored": [(each.status_code, each.json()) for each in stored],
    }
    print(json.dumps(seen), flush=True)
client.update_weights(weights)
client.scale(2)
client.load_lora_adapter("live", other_adapter)
client.load_lora_adapter("replaced", other_adapter, load_inplace=True)
client.unload_lora_adapter("unloaded")
shutil.rmtree(other_adapter)
client.pin_requests([Request(PINNED, model="live")])
client.unpin(client.pin_requests([Request(list(range(40)))]).id)
kept, deleted = respond(), respond()
http.delete(f"/v1/responses/{deleted}")
expected = generate()
look()
input()
print(generate() == expected, flush=True)
while not select.select([sys.stdin], [], [], 0.3)[0]:
    assert generate() == expected
    assert adapters() == ["kept", "live", "replaced"]
look()
"""

COUNT_STORED = """
import ray
from ray.experimental.internal_kv import internal_kv_get_gcs_client
ray.init("auto")
print(len(internal_kv_get_gcs_client().internal_kv_keys(b"", b"warmfleet")))
"""


def test_a_new_head_resumes_the_fleet_with_all_that_it_held_under_the_same_gateway(
    tiny_model, tmp_path
):
    (head,) = (each for each in containers() if each["name"] == "head" and "args" in each)
    script = [*head["command"], "ulimit() { :; }\n" + head["args"][0]]
    log_path, weights = tmp_path / "head.log", tmp_path / "next"
    weights.mkdir()
    write_tiny_llama(weights, seed=1)
    first = adapter_folder(tiny_model, 0)
    second = shutil.copytree(adapter_folder(tiny_model, 1), tmp_path / "adapter")
    modules = [f"{name}={first}" for name in ("replaced", "kept", "unloaded")]
    (tmp_path / "config.yaml").write_text(
        json.dumps({"enable_lora": True, "lora_modules": modules})
    )
    options = {"MODEL": tiny_model, "DTYPE": "float32", "NUM_BLOCKS": 64}
    options["CONFIG"] = tmp_path / "config.yaml"
    variables = {f"WARMFLEET_{name}": value for name, value in options.items()}

    def await_gateways(count):
        eventually(lambda: log_path.read_text().count(" at gRPC ") == count, START_TIMEOUT_S)

    with Cluster(redis=True) as cluster, log_path.open("w") as log:
        cluster.callback(lambda: print(log_path.read_text()))
        cluster.start_head(script, log, **variables)
        node = cluster.add_node()
        await_gateways(1)
        flags = ["--ray-address", cluster.address, "--admin-key", "secret"]
        flags += ["--allowed-model-dirs", tmp_path]
        with Served("gateway", *flags, prefix=node.prefix) as gateway:
            command = [sys.executable, "-c", CLIENT, gateway.address, gateway.url, weights, second]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            client = subprocess.Popen([*node.prefix, *map(str, command)], **pipes)
            before = json.loads(client.stdout.readline())
            assert before["version"].startswith("1-") and before["size"] == 2
            answers = before["adapters"]
            assert list(answers) == ["kept", "live", "replaced"]
            assert answers["live"] == answers["replaced"] != answers["kept"]
            assert (len(before["pins"]), before["reused"]) == (1, 64)
            assert (before["timelines"], before["console"]) == ([65], [{}, 1])
            assert [status for status, _ in before["stored"]] == [200, 404]

            cluster.head.stop()
            print(file=client.stdin, flush=True)
            assert client.stdout.readline() == "True\n"
            cluster.start_head(script, log, **variables)
            await_gateways(2)
            after = json.loads(client.communicate("\n", START_TIMEOUT_S)[0])
            assert after == before

            warmfleet("stop", "default", "--ray-address", cluster.address, prefix=node.prefix)
            assert node.run(sys.executable, "-c", COUNT_STORED).stdout.split()[-1] == "0"
            node.stop()
