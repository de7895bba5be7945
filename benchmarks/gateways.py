"""What `serve --gateways N` carries for a second of its gateways' own CPU time.

The command, Ray and gRPC are real. The workers have no model: they take 50 ms for any step.
"""

import argparse
import asyncio
import contextlib
import os
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import psutil
import reporting
import uvloop
from fleets import Served, random_tokens, write_tiny_llama

from support.monitoring import values
from warmfleet import AsyncClient, SamplingParams

NUM_CONNECTIONS, NUM_STREAMS = 32, 512
WORKLOADS = {"warm-up": (1, 4), "requests": (12, 1), "tokens": (1, 200)}  # turns, tokens in each

# Python runs it as each of Ray's actors starts.
NO_MODEL = """
import dataclasses, sys, time
if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from null_runner import NullRunner
    from warmfleet.workers.start import build

    class PacedRunner(NullRunner):
        def launch(self, plan):
            time.sleep(0.05)
            return super().launch(plan)

    def start_runner(*arguments, real=build.start_runner):
        started = real(*arguments)
        info = dataclasses.replace(started.runner.info, description="no model")
        return dataclasses.replace(started, runner=PacedRunner(info))

    build.start_runner = start_runner
"""


def cpu_seconds(processes):
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


async def send(clients, num_turns, num_tokens):
    """Returns how many messages came."""
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)

    async def in_turn(number):
        client, count = clients[number % len(clients)], 0
        for turn in range(num_turns):
            prompt = {"prompt_token_ids": random_tokens(16, (number, turn))}
            count += len([chunk async for chunk in client.stream(prompt, params)])
        return count

    return sum(await asyncio.gather(*map(in_turn, range(NUM_STREAMS))))


async def measure(served):
    command, others = psutil.Process(served.process.pid), served.descendants()
    gateways = [each for each in others if each.name().startswith("ray::_Gateway")] or [command]
    # The command and Ray's head carry an actor's log lines.
    heads = [each for each in others if each.cmdline()[-1].endswith("head.py")]
    carriers = [each for each in (command, *heads) if each not in gateways]
    async with contextlib.AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(AsyncClient(served.address))
            for _ in range(NUM_CONNECTIONS)
        ]
        for name, (num_turns, num_tokens) in WORKLOADS.items():
            began, before = time.perf_counter(), cpu_seconds(gateways + carriers)
            num_messages = await send(clients, num_turns, num_tokens)
            wall_s, spent = time.perf_counter() - began, cpu_seconds(gateways + carriers) - before
            own, count = spent[: len(gateways)], NUM_STREAMS * num_turns * num_tokens
            if name != "warm-up":
                reporting.figure(
                    f"{name}: {count / own.sum():,.0f} a second of the gateways' CPU time, "
                    f"{count / wall_s:,.0f} by the clock; {count / num_messages:.1f} tokens a "
                    f"message; shares {', '.join(f'{s:.0%}' for s in own / own.sum())}; "
                    f"logs and upkeep {spent.sum() / own.sum() - 1:.0%} more"
                )
    counted = values(httpx.get(f"{served.url}/metrics").text, "generated_tokens_total")
    assert counted == NUM_STREAMS * sum(turns * tokens for turns, tokens in WORKLOADS.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[1, 2], help="of processes")
    counts = parser.parse_args().counts
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_llama(Path(folder))
        Path(folder, "sitecustomize.py").write_text(NO_MODEL)
        paths = [folder, str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        flags = ["--max-num-seqs", NUM_STREAMS, "--num-blocks", 16384, "--speculation", "off"]
        flags += ["--max-num-batched-tokens", 8192]
        for count in counts:
            reporting.heading(f"--gateways {count}")
            with Served("serve", model, "--gateways", count, *flags, env=environment) as served:
                assert "(no model)" in served.log
                uvloop.run(measure(served))


if __name__ == "__main__":
    main()
