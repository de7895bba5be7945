"""What a streamed token costs a gateway in each HTTP dialect, with no model and no socket.

It is the CPU time of the event loop from a worker's token to the bytes of its event: the best of
several rounds, since other work on the machine only adds to it.
"""

import asyncio
import json
import time

import uvloop
from frontend import SENTENCE, IdleBackend

from warmfleet.core.options import DEFAULT_MODEL, GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.http_app import FleetAccess, create_app
from warmfleet.models import open_checkpoint
from warmfleet.wire.generation import EndReason

TOKENS, ROUNDS = 1000, 20
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": TOKENS + 1}
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": TOKENS + 1},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "Hi", "store": False},
    "/v1/messages": CHAT,
}


async def token_cost_us(app, backend, path, words):
    inbox, outbox = asyncio.Queue(), asyncio.Queue()
    body = json.dumps(BODIES[path] | {"stream": True}).encode()
    inbox.put_nowait({"type": "http.request", "body": body})
    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    serving = asyncio.create_task(app(scope, inbox.get, outbox.put))
    await asyncio.sleep(0.02)
    sink = backend.sinks.pop()
    while not outbox.empty():
        outbox.get_nowait()
    started = time.thread_time()
    for number in range(TOKENS):
        sink.on_token(0, words[number % len(words)], None)
        await outbox.get()
    cost_s = time.thread_time() - started
    sink.on_end(0, EndReason.STOP)
    await serving
    return cost_s / TOKENS * 1e6


async def main():
    backend, options = IdleBackend(), GatewayOptions()
    frontend = Frontend(backend, open_checkpoint(DEFAULT_MODEL), options)
    app = create_app(frontend, options, FleetAccess(None, None, None, None))
    words = frontend.preparer.tokenizer.encode(SENTENCE, False).tolist()
    for path in BODIES:
        costs = [await token_cost_us(app, backend, path, words) for _ in range(ROUNDS)]
        print(f"{path:24}{min(costs):6.1f} µs")


if __name__ == "__main__":
    uvloop.run(main())
