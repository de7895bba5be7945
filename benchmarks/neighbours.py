"""Sends the costliest request of each kind beside a steady tenant, and reports what it cost others.

The model has two small layers and a context of 131,072 tokens, so that the time goes to parsing,
compiling and replies. A delay is the steady tenant's slowest answer, less its usual one: for calls
that stay in the gateway, and for 8 tokens after a cached prompt, with and without a constraint.
Memory is the peak of the gateway and its children, above what they had before. Each kind gets a new
fleet, since freed memory would hide it. The first two are controls: no load, and only the model's.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import re
import socket
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import psutil
import reporting
from fleets import Served, random_tokens, write_tiny_llama

from warmfleet import Client, SamplingParams, StructuredOutputsParams
from warmfleet.api import limits
from warmfleet.proto import warmfleet_pb2 as pb

CONTEXT, FULL = 2**17, limits.MAX_MESSAGE_BYTES - 1024
KEY = {"authorization": "Bearer rude"}
GENERATE = "/warmfleet.v1.Inference/Generate"
SENTENCE = "Cheap books changed who could learn to read, and how fast an idea could travel. "
ENDLESS = {"ignore_eos": True, "temperature": 5}
SCORED = {"echo": True, "logprobs": 20, "prompt_logprobs": 20, "max_tokens": 0}
FULL_LISTS = {
    "logit_bias": dict.fromkeys(range(limits.MAX_LOGIT_BIASES), 1),
    "stop_token_ids": list(range(limits.MAX_STOP_TOKEN_IDS)),
    "stop": ["a" * 1023 + chr(65 + i) for i in range(limits.MAX_STOP_STRINGS)],
}


def post(where, body, copies=1, timeout_s=600):
    data = body if isinstance(body, bytes) else json.dumps({"max_tokens": 1, **body}).encode()
    url = f"http://{where['http']}/v1/{'chat/' * (b'messages' in data[:99])}completions"

    def send(_):
        try:
            response = httpx.post(url, content=data, headers=KEY, timeout=timeout_s)
        except httpx.TimeoutException:
            return "left"
        return f"{response.status_code}, {len(response.content) / 1e6:.1f} MB"

    with ThreadPoolExecutor(copies) as threads:
        return "; ".join(sorted(set(threads.map(send, range(copies)))))


def call(where, message, copies=1, compression=None, key=KEY):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(where["grpc"], options, compression) as channel:
        send = channel.unary_unary(GENERATE).future
        calls = [send(data, metadata=tuple(key.items())) for _ in range(copies)]
        return "; ".join(sorted({each.code().name for each in calls}))


def hold(where, port, data, count):
    host, _, number = where[port].rpartition(":")
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(socket.create_connection((host, int(number))))
            with contextlib.suppress(ConnectionError):
                connection.sendall(data)
        time.sleep(2)
    return "held"


def ignored(unit, count):
    return b'{"prompt": "Hi", "max_tokens": 1, "metadata": [%b0]}' % (unit * count)


def patterns(count, length):
    parts = {f"p{i}": {"pattern": f"(?i){time.time()}" + r"\p{Any}" * length} for i in range(count)}
    return {"prompt": "Hi", "guided_json": {"type": "object", "properties": parts}}


def head(size):
    lines = "POST /v1/completions HTTP/1.1", "Authorization: Bearer rude", f"Content-Length: {size}"
    return "\r\n".join([*lines, "", ""]).encode()


def chat(*messages):
    return pb.GenerateRequest(chat={"messages": messages}, sampling_params={"max_tokens": 1})


KINDS = {
    "nothing": lambda w: hold(w, "http", b"", 0),
    "n 128": lambda w: post(w, {"prompt": "Hi", "n": 128, "max_tokens": 64, **ENDLESS}),
    "4 slow schemas, client leaves": lambda w: post(w, patterns(4, 288), 4, timeout_s=1),
    "a schema of 25 slow patterns": lambda w: post(w, patterns(25, 288)),
    "a slow schema that passes, 256 prompts": lambda w: post(
        w, patterns(1, 40) | {"prompt": ["Hi"] * 256}
    ),
    "slow masks, n 128": lambda w: post(
        w, {"prompt": "Hi", "guided_regex": ".*[aeiou ].{200}", "n": 128, "max_tokens": 64}
    ),
    "a const of 240,000 characters, n 128": lambda w: post(
        w, {"prompt": "Hi", "guided_json": {"const": "ab " * 80_000}, "n": 128, "max_tokens": 64}
    ),
    "16 MiB of empty lists": lambda w: post(w, ignored(b"[],", FULL // 3)),
    "the most objects": lambda w: post(w, ignored(b'{"":0},', 2**21 // 15 - 9)),
    "the most integers": lambda w: post(w, ignored(b"1234567,", FULL // 8)),
    "the longest integers": lambda w: post(w, ignored(b"9" * 4300 + b",", FULL // 4301)),
    "16 MiB of text with an emoji": lambda w: post(w, ignored(f'"🦩{"a" * FULL}",'.encode(), 1)),
    "2 MiB of digits": lambda w: post(w, {"prompt": "1" * 2**21}),
    "2 MiB of long tokens": lambda w: post(w, {"prompt": "-" * 2**21, "max_tokens": CONTEXT}),
    "16,384 messages": lambda w: post(
        w, {"messages": [{"role": "user", "content": SENTENCE}] * limits.MAX_CHAT_ITEMS}
    ),
    "2,048 prompts with every list full": lambda w: post(
        w, {"prompt": list(map(str, range(2048))), **FULL_LISTS}
    ),
    "n 128 with every list full": lambda w: post(
        w, {"prompt": "Hi", "n": 128, "min_tokens": 1, **FULL_LISTS}
    ),
    "2,048 prompts of 2,000 characters": lambda w: post(w, {"prompt": ["1" * 2000] * 2048}),
    "1,000 tokens scored, n 128": lambda w: post(
        w, {"prompt": random_tokens(1000, 0), "n": 128, **SCORED}
    ),
    "the most scores": lambda w: post(w, {"prompt": random_tokens(128, 0), "n": 128, **SCORED}),
    "the most echoes": lambda w: post(
        w, {"prompt": "🦩" + "-" * 60_000, "n": 128, "echo": True, "max_tokens": 0}
    ),
    "the most alternatives in a chat": lambda w: post(
        w,
        {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
        | {"n": 128, "max_tokens": 125, **ENDLESS},
    ),
    "the most scored tokens in a chat": lambda w: post(
        w,
        {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
        | {"n": 128, "max_tokens": 1100, **ENDLESS},
    ),
    "9,000 silent connections": lambda w: hold(w, "http", b"", 9000),
    "4,000 half headers": lambda w: hold(w, "http", b"GET / HTTP/1.1\r\nA: " + b"a" * 2**14, 4000),
    "64 half bodies of 8 MiB": lambda w: hold(w, "http", head(FULL) + b" " * 2**23, 64),
    "gRPC: 4,000 silent connections": lambda w: hold(w, "grpc", b"", 4000),
    "gRPC: a million empty messages": lambda w: call(w, chat({}).SerializeToString() * 2**20),
    "gRPC: 16 MiB of token ids": lambda w: call(
        w, pb.GenerateRequest(prompt_token_ids={"ids": [1] * FULL})
    ),
    "gRPC: 15 MiB of empty lists": lambda w: call(
        w, chat(*[{"extra_json": f'{{"a":[{"[]," * 340_000}0]}}'}] * 15)
    ),
    "gRPC: 1 GiB, compressed": lambda w: call(w, bytes(2**30), 1, grpc.Compression.Gzip),
    "gRPC: 32 of 16 MiB with no key": lambda w: call(w, bytes(FULL), 32, key={}),
    "gRPC: the most alternatives": lambda w: call(
        w,
        pb.GenerateRequest(
            prompt="Hi", sampling_params={"n": 128, "max_tokens": 125, "logprobs": 20, **ENDLESS}
        ),
    ),
}


def send(name, where):
    return KINDS[name](where)


class Steady:
    def __init__(self, served, client):
        prompt, greedy = SENTENCE * 40, {"temperature": 0, "max_tokens": 8}
        numbers = itertools.count()

        def constrained():
            fresh = StructuredOutputsParams(regex=f"[a-z ]{{99}}{next(numbers)}")
            client.generate(prompt, SamplingParams(structured_outputs=fresh, **greedy))

        def health():
            with socket.create_connection(served.http_address.rsplit(":", 1)) as connection:
                connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
                assert connection.recv(4096).startswith(b"HTTP/1.1 200")

        plain = functools.partial(client.generate, prompt, SamplingParams(**greedy))
        self._probes = [health, functools.partial(client.tokenize, prompt), plain, constrained]
        self._usual_s = [statistics.median(timed(p) for _ in range(9)) for p in self._probes]

    def worst_delays_s(self, is_over):
        """In the gateway, and of generation. Each probe has a thread, so none misses a stall."""

        def watch(probe, usual_s):
            worst_s = timed(probe)
            while not is_over():
                time.sleep(0.05)
                worst_s = max(worst_s, timed(probe))
            return max(worst_s - usual_s, 0)

        with ThreadPoolExecutor(len(self._probes)) as threads:
            delays = list(threads.map(watch, self._probes, self._usual_s))
        return max(delays[:2]), max(delays[2:])


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def take_peak_mb(gateway):
    """Since the last call. It needs Linux."""
    total_kib = 0
    for process in (gateway, *gateway.children()):
        with contextlib.suppress(psutil.Error, OSError):
            if process is gateway or "grammar_trial" in " ".join(process.cmdline()):
                status = Path(f"/proc/{process.pid}/status").read_text()
                total_kib += int(re.search(r"VmHWM:\s*(\d+)", status)[1])
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return total_kib * 1024 / 1e6


def measure(served, client, rude, name):
    gateway, steady = psutil.Process(served.process.pid), Steady(served, client)
    take_peak_mb(gateway)
    before_mb = take_peak_mb(gateway)
    sending = rude.submit(send, name, {"http": served.http_address, "grpc": served.address})
    delays = [f"{delay:.2f} s" for delay in steady.worst_delays_s(sending.done)]
    growth_mb = take_peak_mb(gateway) - before_mb
    return [*delays, f"{growth_mb:.0f} MB", sending.result()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="?", default="", help="a pattern that picks kinds by name")
    names = list(filter(re.compile(parser.parse_args().kinds).search, KINDS))
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as rude:
        rude.submit(int).result()
        path = Path(write_tiny_llama(Path(folder))) / "config.json"
        config = json.loads(path.read_text()) | {"max_position_embeddings": CONTEXT}
        path.write_text(json.dumps(config))
        flags = ["--api-key", "rude", "--api-key", "steady", "--log-level", "warning"]
        flags += ["--num-blocks", 16384, "--cpus-per-worker", 1]
        table = reporting.Table("what is sent", "gateway", "generation", "memory", "outcome")
        for name in names:
            with (
                Served("serve", folder, *flags) as served,
                Client(served.address, api_key="steady") as client,
            ):
                table.row(name, *measure(served, client, rude, name))


if __name__ == "__main__":
    main()
