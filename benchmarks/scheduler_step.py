"""Times one step of 512 decoding sequences, with no model, beside vLLM's scheduler.

    python benchmarks/scheduler_step.py [VLLM_PYTHON]

Ours is a whole engine step: scheduling, hashing, building the model's inputs, taking in the tokens
and draining cache events. vLLM's is `schedule` and `update_from_output` alone, with events and
statistics off; its model runner builds the inputs later. Both pools are full of cached blocks.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time

import reporting

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_SEQUENCES = 512
NUM_BLOCKS = 100_000
BLOCK_SIZE = 16
BUDGET = 8192
STEPS_A_ROUND = 32  # so that each round has its share of steps that fill blocks
ROUNDS = 15
MAX_TOKENS = 1000
_ANSWER = "seconds: "


def prompts(count, length, seed):
    rng = random.Random(seed)
    return [rng.choices(range(100, 40_000), k=length + i % BLOCK_SIZE) for i in range(count)]


def load(add, step):
    """Fills the cache, then brings all the sequences to decoding."""
    for prompt in prompts(NUM_BLOCKS * BLOCK_SIZE // 8000 + 1, 8000, seed=0):
        add(prompt, 1)
        step()
    for prompt in prompts(NUM_SEQUENCES, 640, seed=1):
        add(prompt, MAX_TOKENS)
    while step()[1] < NUM_SEQUENCES:
        pass


def time_round(step):
    steps = [step() for _ in range(STEPS_A_ROUND)]
    assert all(num_sampled == NUM_SEQUENCES for _, num_sampled in steps)
    return statistics.mean(seconds for seconds, _ in steps)


def ours():
    import itertools

    import numpy as np
    from null_runner import NullRunner

    from warmfleet.cache.hashing import hash_blocks
    from warmfleet.core.options import EngineOptions
    from warmfleet.core.spec import FleetSpec
    from warmfleet.wire.generation import Sampling, Submission
    from warmfleet.workers.engine.engine import Engine
    from warmfleet.workers.kv.tiers import BlockStore
    from warmfleet.workers.kv.transfers import LocalMover
    from warmfleet.workers.runner.base import RunnerInfo

    spec = FleetSpec("", "", "", BLOCK_SIZE, 1, 8192)
    runner = NullRunner(RunnerInfo(spec, 49152, NUM_BLOCKS, 1, BUDGET, ""))
    options = EngineOptions(max_num_seqs=NUM_SEQUENCES)
    engine = Engine(runner, options, LocalMover(BlockStore(runner)))
    keys, root = itertools.count(), bytes(16)

    def add(prompt, max_tokens):
        hashes = hash_blocks(root, prompt, BLOCK_SIZE)
        sampling = Sampling(max_tokens, stop_token_ids=(2,))
        engine.submit(
            Submission(next(keys), "", np.array(prompt, np.int32), root, hashes, sampling)
        )

    def step():
        began = time.perf_counter()
        output = engine.step()
        engine.take_news()
        return time.perf_counter() - began, len(output.keys)

    load(add, step)
    return step


def vllm_scheduler():
    import torch
    from vllm import config
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
    from vllm.v1.structured_output import StructuredOutputManager

    whole = config.VllmConfig(
        model_config=config.ModelConfig(MODEL, skip_tokenizer_init=True, enforce_eager=True),
        cache_config=config.CacheConfig(block_size=BLOCK_SIZE, enable_prefix_caching=True),
        scheduler_config=config.SchedulerConfig(
            max_num_seqs=NUM_SEQUENCES,
            max_num_batched_tokens=BUDGET,
            max_model_len=8192,
            is_encoder_decoder=False,
            async_scheduling=False,
        ),
    )
    whole.cache_config.num_gpu_blocks = NUM_BLOCKS
    register_all_kvcache_specs(whole)
    layer = kv.FullAttentionSpec(
        block_size=BLOCK_SIZE, num_kv_heads=3, head_size=64, dtype=torch.float32
    )
    pools = kv.KVCacheConfig(NUM_BLOCKS, [], [kv.KVCacheGroupSpec(["layer"], layer)])
    return Scheduler(whole, pools, StructuredOutputManager(whole), BLOCK_SIZE)


def theirs():
    import gc
    import itertools

    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

    scheduler = vllm_scheduler()
    gc.freeze()  # as its engine does after start-up
    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK_SIZE, sha256)
    ids, rng = itertools.count(), random.Random(0)

    def add(prompt, max_tokens):
        params = SamplingParams(temperature=0, max_tokens=max_tokens, stop_token_ids=[2])
        scheduler.add_request(Request(str(next(ids)), prompt, params, None, block_hasher=hasher))

    def step():
        began = time.perf_counter()
        planned = scheduler.schedule()
        seconds = time.perf_counter() - began
        names = list(planned.num_scheduled_tokens)
        sampled = [
            [rng.randrange(100, 40_000)] * (request.num_computed_tokens >= request.num_tokens)
            for request in map(scheduler.requests.get, names)
        ]
        num_sampled = sum(map(len, sampled))
        result = ModelRunnerOutput(names, {name: i for i, name in enumerate(names)}, sampled)
        began = time.perf_counter()
        scheduler.update_from_output(planned, result)
        return seconds + time.perf_counter() - began, num_sampled

    load(add, step)
    return step


def start_peer(python):
    """Returns the process, and a function that has it time one round."""
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    peer = subprocess.Popen([python, __file__, "--as-peer"], env=environment, **pipes)

    def ask():
        print(file=peer.stdin, flush=True)
        for line in peer.stdout:
            if line.startswith(_ANSWER):
                return float(line.removeprefix(_ANSWER))
        sys.exit("vLLM's side ended early.")

    return peer, ask


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("vllm_python", nargs="?", help="the Python of an environment with vLLM")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        step = theirs()
        for _ in sys.stdin:
            print(f"{_ANSWER}{time_round(step)}", flush=True)
        return
    sides, peer = {}, None
    if arguments.vllm_python:
        peer, sides["vLLM"] = start_peer(arguments.vllm_python)
    step = ours()
    sides["warmfleet"] = lambda: time_round(step)
    rounds = [{name: side() for name, side in sides.items()} for _ in range(1 + ROUNDS)][1:]
    medians = {name: statistics.median(each[name] for each in rounds) for name in sides}
    for name, seconds in medians.items():
        reporting.figure(f"{name}: {seconds * 1e3:.3f} ms a step")
    if peer is not None:
        peer.communicate()
        reporting.figure(f"warmfleet is {medians['vLLM'] / medians['warmfleet']:.1f} times as fast")


if __name__ == "__main__":
    main()
