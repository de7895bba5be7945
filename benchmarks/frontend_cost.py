"""The CPU time that the frontend and a dialect spend on a request and on a streamed token.

There is no server and no engine: a stand-in answers each request at once. For all that a gateway or
an `LLM` spends, see gateways.py and engine_workloads.py. To measure an earlier commit, put
its checkout in PYTHONPATH.
"""

import asyncio
import gc
import json
import random
import time

import reporting
import uvloop

from warmfleet import SamplingParams
from warmfleet.api.request import Request
from warmfleet.core.options import DEFAULT_MODEL, GatewayOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.dialects import ChatTranslation
from warmfleet.dialects.json_body import decode_object
from warmfleet.dialects.translation import Origin
from warmfleet.frontend.frontend import Frontend
from warmfleet.models import open_checkpoint
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import EndReason, Start
from warmfleet.wire.lora import NoAdapters

NUM_AT_ONCE, NUM_ROUNDS, STREAM_TOKENS = 128, 15, 50
PREFIX_TOKENS, TAIL_TOKENS = 512, 48
_rng = random.Random(0)


class StandIn:
    """Gives all its requests a token in each step. It is their ticket too."""

    spec = FleetSpec("none", "none", "none", 16, 1, 8192)
    enable_prefix_caching, adapters = True, NoAdapters()
    worker, attempts, num_preemptions = None, (), 0

    def __init__(self):
        self._running = []

    def submit(self, submission, sink):
        self._running.append((submission, sink))
        return self

    def start_all(self):
        for submission, sink in self._running:
            num_new = min(len(submission.prompt), TAIL_TOKENS)
            report = CacheReport(hit_local=len(submission.prompt) - num_new, miss_new=num_new)
            sink.on_start(Start(submission.key, report, 0.0, 0.0))

    def step(self):
        for _, sink in self._running:
            sink.on_token(0, 1000, None)

    def end_all(self):
        while self._running:
            self._running.pop()[1].on_end(0, EndReason.LENGTH)


def few_shot_requests():
    """As `LLM.generate` makes them for the no-model workload of engine_workloads.py."""
    prefix = _rng.choices(range(100, 40_000), k=PREFIX_TOKENS)
    params = SamplingParams(temperature=0, max_tokens=1, ignore_eos=True)
    tails = (_rng.choices(range(100, 40_000), k=TAIL_TOKENS) for _ in range(NUM_AT_ONCE))
    return [Request(prefix + tail, params) for tail in tails]


async def through_llm(frontend, backend, requests):
    preparer = frontend.preparer
    # Before there were memos, `LLM` prepared each request by itself.
    is_shared = hasattr(preparer, "memos")
    prepared = list(
        preparer.prepare_each(requests) if is_shared else map(preparer.prepare, requests)
    )
    generations = [await frontend.start(each) for each in prepared]
    backend.start_all()
    backend.step()
    backend.end_all()
    for generation in generations:
        await generation.result()


def chat_bodies():
    questions = (f"What is {_rng.random()} and {_rng.random()}?" for _ in range(NUM_AT_ONCE))
    chats = ([{"role": "user", "content": question}] for question in questions)
    return [json.dumps({"messages": chat, "stream": True}).encode() for chat in chats]


async def through_gateway(frontend, backend, bodies, num_tokens=1):
    """Takes the steps of gateway/http_inference.py, with every token in an event of its own."""

    async def serve(data):
        translation = ChatTranslation(decode_object(data, max_values=2**21), Origin("id"))
        with frontend.budget.open("") as account:
            [generation] = await frontend.start_all(translation.call.requests, account)
            translation.begin("model", [generation.prepared.tokens], None)
            async for chunk in generation:
                assert translation.is_quick(0, chunk)
                translation.events(0, chunk, False)
                sent.append(chunk)

    sent = []
    serving = asyncio.gather(*map(serve, bodies))
    await asyncio.sleep(0)
    backend.start_all()
    for _ in range(num_tokens - 1):
        backend.step()
        while len(sent) < len(bodies):
            await asyncio.sleep(0)
        sent.clear()
    backend.step()
    backend.end_all()
    await serving


async def least_us(run, frontend_options, make, *arguments):
    """Returns the CPU time of a request in the quickest round, which others disturbed the least."""
    backend = StandIn()
    frontend = Frontend(backend, open_checkpoint(DEFAULT_MODEL), frontend_options)
    gc.collect()
    gc.freeze()
    times_s = []
    for _ in range(NUM_ROUNDS):
        work = make()
        began_s = time.thread_time()
        await run(frontend, backend, work, *arguments)
        times_s.append(time.thread_time() - began_s)
    return min(times_s) / NUM_AT_ONCE * 1e6


async def main():
    table = reporting.Table("frontend and dialect", "CPU time, µs")
    table.row("a request of `LLM`", round(await least_us(through_llm, None, few_shot_requests)))
    request_us = await least_us(through_gateway, GatewayOptions(), chat_bodies)
    table.row("a short chat", round(request_us))
    stream_us = await least_us(through_gateway, GatewayOptions(), chat_bodies, 1 + STREAM_TOKENS)
    table.row("a streamed token", f"{(stream_us - request_us) / STREAM_TOKENS:.1f}")


if __name__ == "__main__":
    uvloop.run(main())
