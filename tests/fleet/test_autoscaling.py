"""A fleet that grows and shrinks on a Ray cluster that Ray's own autoscaler grows and shrinks."""

import json
import sys

import pytest

from support.cluster import Cluster
from support.served import START_TIMEOUT_S, Served, assert_one_sentence, eventually, warmfleet

pytestmark = [pytest.mark.ray, pytest.mark.slow]

# Keeps more requests in flight than the fleet can run, until a second worker has served some.
LOAD = """
import json, sys, time
from concurrent.futures import ThreadPoolExecutor
from warmfleet import Client, SamplingParams
client, prompt, seen = Client(sys.argv[1]), list(range(1025)), []
params = SamplingParams(temperature=0.8, seed=5, max_tokens=64, ignore_eos=True)
def ask():
    return client.generate(prompt_token_ids=[prompt], sampling_params=params)[0]
expected = ask().outputs[0].token_ids
def keep_asking(_):
    while not seen:
        assert ask().outputs[0].token_ids == expected
with ThreadPoolExecutor(4) as pool:
    asking = pool.map(keep_asking, range(4))
    while not seen:
        time.sleep(0.2)
        workers = client.status().workers
        if any(w.stats and w.stats.generated_tokens for w in workers[1:]):
            seen += workers
    list(asking)
while len(client.status().workers) > 1:
    time.sleep(0.2)
last = ask()
assert last.outputs[0].token_ids == expected
(new,) = (w.stats for w in seen[1:] if w.stats)
print(json.dumps([sorted(w.state for w in seen), new.pulled_blocks, last.cache_report.hit_local]))
"""


def test_load_brings_a_node_whose_worker_pulls_the_hot_prefix_and_calm_removes_it(tiny_model):
    flags = ["--min-workers", 1, "--max-workers", 2, "--scale-down-delay", 3, "--max-num-seqs", 1]
    flags += ["--num-blocks", 256, "--dtype", "float32"]
    with Cluster(max_nodes=2) as cluster:
        on_head = cluster.head.prefix
        flags += ["--ray-address", cluster.address]
        with Served("serve", tiny_model, *flags, prefix=on_head) as served:
            assert cluster.count_nodes() == 1
            done = cluster.head.run(sys.executable, "-c", LOAD, served.address)
            assert json.loads(done.stdout) == [["ready", "ready"], 64, 1024]
            eventually(lambda: cluster.count_nodes() == 1, START_TIMEOUT_S)

            steps = [each for each in served.records() if each["message"] == "Scaling."]
            assert "short of room" in steps[0]["reason"] and steps[-1]["workers"] == 1
            refused = warmfleet(
                "scale", 4, "--address", served.address, prefix=on_head, check=False
            )
            assert_one_sentence(refused, "from 1 to 2", "--max-workers")
