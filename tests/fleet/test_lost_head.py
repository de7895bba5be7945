"""Ray's head dies and another takes over, each running the KubeRay manifest's own script."""

import json
import subprocess
import sys

import pytest

from support.adapters import adapter_folder
from support.checkpoints import write_tiny_llama
from support.cluster import Cluster
from support.manifests import containers
from support.served import START_TIMEOUT_S, Served, eventually

pytestmark = pytest.mark.ray

# Changes the fleet and looks at it. From a line that says that the head is gone, until one that
# says that there is another, it sends one request after another. Then it looks again.
CLIENT = """
import json, select, sys, httpx
from warmfleet import Client, SamplingParams
address, url, weights, other_adapter = sys.argv[1:]
client = Client(address, api_key="secret")
http = httpx.Client(base_url=url, trust_env=False, timeout=60)
def generate():
    params = SamplingParams(temperature=0.8, seed=5, max_tokens=32, ignore_eos=True)
    (result,) = client.generate("Hello", params)
    return result.outputs[0].token_ids
def adapters():
    return sorted(each["id"] for each in http.get("/v1/models", timeout=99).json()["data"][1:])
def look():
    status = client.status()
    seen = {"version": status.weights_version, "size": status.wanted_workers}
    print(json.dumps(seen | {"tokens": generate(), "adapters": adapters()}), flush=True)
client.update_weights(weights)
client.scale(2)
client.load_lora_adapter("live", other_adapter)
client.load_lora_adapter("replaced", other_adapter, load_inplace=True)
expected = generate()
look()
input()
print(generate() == expected, flush=True)
while not select.select([sys.stdin], [], [], 0.3)[0] or "live" in adapters() or not adapters():
    assert generate() == expected
look()
"""


def test_a_new_head_resumes_the_fleet_with_its_weights_under_the_same_gateway(tiny_model, tmp_path):
    (head,) = (each for each in containers() if each["name"] == "head" and "args" in each)
    script = [*head["command"], "ulimit() { :; }\n" + head["args"][0]]
    log_path, weights = tmp_path / "head.log", tmp_path / "next"
    weights.mkdir()
    write_tiny_llama(weights, seed=1)
    first, second = (str(adapter_folder(tiny_model, seed)) for seed in (0, 1))
    (tmp_path / "config.yaml").write_text(
        json.dumps({"enable_lora": True, "lora_modules": [f"replaced={first}", f"kept={first}"]})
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
        flags += ["--allowed-model-dirs", tmp_path, "--allowed-model-dirs", second]
        with Served("gateway", *flags, prefix=node.prefix) as gateway:
            command = [sys.executable, "-c", CLIENT, gateway.address, gateway.url, weights, second]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            client = subprocess.Popen([*node.prefix, *map(str, command)], **pipes)
            before = json.loads(client.stdout.readline())
            assert before["version"].startswith("1-") and before["size"] == 2
            assert before["adapters"] == ["kept", "live", "replaced"]

            cluster.head.stop()
            print(file=client.stdin, flush=True)
            assert client.stdout.readline() == "True\n"
            cluster.start_head(script, log, **variables)
            await_gateways(2)
            after = json.loads(client.communicate("\n", START_TIMEOUT_S)[0])
            assert after == before | {"adapters": ["kept"]}
            node.stop()
