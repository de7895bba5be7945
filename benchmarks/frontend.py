"""What the generation path costs on a gateway's event loop, with no model and no worker.

Costs are CPU time of the loop's thread. The last rows are the longest that a 1 ms timer waited
while the gateway took one very large request from another process.
"""

import asyncio
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import uvloop

from warmfleet import Client, InvalidRequestError, SamplingParams
from warmfleet.api.grpc_results import write_chunk
from warmfleet.api.request import Chat, Request
from warmfleet.core.options import DEFAULT_MODEL, GatewayOptions
from warmfleet.core.spec import FleetSpec
from warmfleet.dialects.chat_body import CHAT, parse_call
from warmfleet.dialects.chat_reply import Reply
from warmfleet.dialects.json_body import encode
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.grpc_server import start_grpc
from warmfleet.models import open_checkpoint
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import EndReason, Start
from warmfleet.wire.lora import EmptyShelf

STREAMS, STEPS, CONTEXT = 5000, 40, 2**17
SENTENCE = "Cheap books changed who could learn to read, and how fast an idea could travel. "
TOOLS = [{"type": "function", "function": {"name": "clock"}}]
LARGE = {
    "4 MB of text": lambda: SENTENCE * 50_000,
    "10 MiB of text": lambda: "a" * 10 * 2**20,
    "131,000 token ids": lambda: [7] * 131_000,
    "a chat of 10,000 messages": lambda: [{"role": "user", "content": "Hello there"}] * 10_000,
}


class IdleBackend:
    """Keeps the sinks for the benchmark to feed, or with `ends` finishes each request at once."""

    spec = FleetSpec("none", "float32", "none", 16, 1, CONTEXT)
    enable_prefix_caching = True
    adapters = EmptyShelf()
    worker = None

    def __init__(self):
        self.sinks, self.ends = [], False

    def submit(self, submission, sink):
        soon = asyncio.get_running_loop().call_soon
        soon(sink.on_start, Start(submission.key, CacheReport(), 0.0, 0.0))
        if self.ends:
            soon(sink.on_end, 0, EndReason.LENGTH)
        else:
            self.sinks.append(sink)
        return self

    def cancel(self, choice=None):
        pass


def as_protobuf(request):
    return lambda chunk: write_chunk(chunk, request).SerializeToString()


def as_events(call):
    reply = Reply(call, "model", [[7]], bytes)
    return lambda chunk: [encode(event) for event in reply.events(0, chunk)]


def token_cases():
    """Each with its request, and what makes the reader of one stream, if it is streamed."""
    plain = Request([7], SamplingParams(max_tokens=STEPS))
    stops = SamplingParams(max_tokens=STEPS, stop=["\n\n", "Question:", "</s>", " read more"])
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    chat, agent = (parse_call(CHAT, body | more, "id") for more in ({}, {"tools": TOOLS}))
    return {
        "a token of a whole answer": (plain, None),
        "the same with 4 stop strings": (Request([7], stops), None),
        "a token as a chunk of its own": (plain, lambda: lambda chunk: None),
        "the same as a protobuf message": (plain, lambda: as_protobuf(plain)),
        "the same as a chat's event": (chat.requests[0], lambda: as_events(chat)),
        "the same in a chat with tools": (agent.requests[0], lambda: as_events(agent)),
    }


async def token_cost_us(frontend, backend, request, new_reader: Callable | None):
    """With a reader, each token is taken as a chunk of its own before the next comes."""

    unread = 0
    all_read = asyncio.Event()

    async def consume():
        nonlocal unread
        with await frontend.start(request) as generation:
            if new_reader is None:
                await generation.result()
            else:
                read = new_reader()
                async for chunk in generation:
                    read(chunk)
                    if not (unread := unread - 1):
                        all_read.set()

    backend.sinks.clear()
    readers = [asyncio.create_task(consume()) for _ in range(STREAMS)]
    while len(backend.sinks) < STREAMS:
        await asyncio.sleep(0.1)
    words = frontend.preparer.tokenizer.encode(SENTENCE, False)
    steps = np.random.default_rng(0).choice(words, (STEPS, STREAMS)).tolist()
    costs = []
    for step in steps:
        started, unread = time.thread_time(), STREAMS
        all_read.clear()
        for sink, token_id in zip(backend.sinks, step, strict=True):
            sink.on_token(0, token_id, None)
        await (all_read.wait() if new_reader else asyncio.sleep(0))
        costs.append((time.thread_time() - started) / STREAMS)
    for sink in backend.sinks:
        sink.on_end(0, EndReason.LENGTH)
    await asyncio.gather(*readers)
    return statistics.mean(costs) * 1e6


async def request_cost_us(frontend, prompt):
    started = time.thread_time()
    for _ in range(500):
        await frontend.generate(Request(prompt))
    return (time.thread_time() - started) / 500 * 1e6


def send(address, name):
    prompt = LARGE[name]() if name else "Hi"
    with Client(address) as client:
        try:
            list(client.stream(prompt))
        except InvalidRequestError:
            return "refused"
    return "served"


async def longest_stall(processes, address, name):
    sending = asyncio.get_running_loop().run_in_executor(processes, send, address, name)
    longest_s = 0.0
    while not sending.done():
        started = time.perf_counter()
        await asyncio.sleep(0.001)
        longest_s = max(longest_s, time.perf_counter() - started)
    return longest_s * 1e3, sending.result()


async def main():
    backend, options = IdleBackend(), GatewayOptions(grpc_port=0, max_queued_requests=STREAMS)
    frontend = Frontend(backend, open_checkpoint(DEFAULT_MODEL), options)
    for name, case in token_cases().items():
        print(f"{name:44}{await token_cost_us(frontend, backend, *case):8.1f} µs")

    backend.ends = True
    for name, prompt in [
        ("a request of 512 token ids", [7] * 512),
        ("a request of 80 characters", SENTENCE),
        ("a request of 2,000 characters", SENTENCE * 25),
        ("a chat of one short message", Chat([{"role": "user", "content": SENTENCE}])),
    ]:
        print(f"{name:44}{await request_cost_us(frontend, prompt):8.0f} µs")

    server = await start_grpc(frontend, None, options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        address = f"127.0.0.1:{server.port}"
        await longest_stall(processes, address, None)
        for name in LARGE:
            stall_ms, outcome = await longest_stall(processes, address, name)
            print(f"{f'stall: {name} ({outcome})':44}{stall_ms:8.0f} ms")
    await server.stop()


if __name__ == "__main__":
    uvloop.run(main())
