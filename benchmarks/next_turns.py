"""What preparing next turns gains between an agent's turns, and what it costs under full load.

The frontend and the engine are real, and share this process. The chat template opens each answer
with an empty thought and leaves that out of the history, as Qwen 3's does when thinking is off. So
every answer is written back differently. Rounds with and without preparing take turns.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import time
from typing import NamedTuple
from unittest import mock

import reporting
import uvloop

from warmfleet import SamplingParams
from warmfleet.api.request import Chat, Request
from warmfleet.core.options import DEFAULT_MODEL, EngineOptions, GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.models import open_checkpoint
from warmfleet.workers.engine.local import LocalBackend

TEMPLATE = """
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}
"""
TOPICS = ["rivers", "bread", "chess", "trains", "bees", "glass", "maps", "clocks"]


class Round(NamedTuple):
    """Holds the figures of one round."""

    seconds: float
    hit_rate: float
    requested_tokens: int  # computed or generated for requests
    prepared_tokens: int  # computed ahead of them


async def converse(frontend, session, arguments, pause_s):
    """Returns the usage of each of a session's turns."""
    rng = random.Random(session)
    params = SamplingParams(temperature=0, max_tokens=arguments.answer_tokens, ignore_eos=True)
    messages = []
    usages = []
    for _ in range(arguments.turns):
        question = f"Tell me {rng.randrange(2, 1000)} things about {rng.choice(TOPICS)}."
        messages.append({"role": "user", "content": question})
        result = await frontend.generate(Request(Chat(list(messages), template=TEMPLATE), params))
        messages.append({"role": "assistant", "content": result.outputs[0].text})
        usages.append(result.usage)
        await asyncio.sleep(pause_s)
    return usages


async def run_round(frontend, backend, arguments, num_sessions, pause_s, prepares):
    await backend.reset_cache()
    before = backend.stats()
    turned_off = mock.patch.object(frontend.next_turns, "on_answered", lambda *_, **__: None)
    with contextlib.nullcontext() if prepares else turned_off:
        began_s = time.perf_counter()
        sessions = (converse(frontend, each, arguments, pause_s) for each in range(num_sessions))
        usages = [usage for turns in await asyncio.gather(*sessions) for usage in turns]
        seconds = time.perf_counter() - began_s
    prepared_tokens = backend.stats().prepared_tokens - before.prepared_tokens
    while frontend.gate.num_inside:  # The last answers are prepared for turns that never come.
        await asyncio.sleep(0.01)
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    cached_tokens = sum(usage.cached_tokens for usage in usages)
    generated_tokens = sum(usage.completion_tokens for usage in usages)
    return Round(
        seconds=seconds,
        hit_rate=cached_tokens / prompt_tokens,
        requested_tokens=prompt_tokens - cached_tokens + generated_tokens,
        prepared_tokens=prepared_tokens,
    )


async def compare(table, frontend, backend, arguments, num_sessions, pause_s):
    """Reports one load. With pauses it runs one round, since only the hit rate is of interest."""
    rounds = {False: [], True: []}
    for number in range(1 if pause_s else arguments.rounds):
        for prepares in (False, True) if number % 2 else (True, False):
            measured = await run_round(
                frontend, backend, arguments, num_sessions, pause_s, prepares
            )
            rounds[prepares].append(measured)
    ratios = [off.seconds / on.seconds for off, on in zip(*rounds.values(), strict=True)]
    speed = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
    hit_rates = [statistics.mean(each.hit_rate for each in side) for side in rounds.values()]
    requested = [sum(each.requested_tokens for each in side) for side in rounds.values()]
    prepared = sum(each.prepared_tokens for each in rounds[True])
    table.row(
        f"{num_sessions}, " + (f"pauses of {pause_s} s" if pause_s else "no pauses"),
        "" if pause_s else speed,
        " / ".join(f"{rate:.3f}" for rate in hit_rates),
        prepared,
        (requested[1] + prepared) / requested[0],
    )


async def measure(backend, arguments):
    frontend = Frontend(backend, open_checkpoint(arguments.model), GatewayOptions())
    await run_round(frontend, backend, arguments, num_sessions=1, pause_s=0, prepares=True)
    table = reporting.Table(
        "sessions", "turns a second, on over off", "hit rate: off / on", "tokens prepared",
        "all tokens computed, on over off",
    )  # fmt: skip
    await compare(table, frontend, backend, arguments, 1, arguments.pause)
    for num_sessions in arguments.sessions:
        await compare(table, frontend, backend, arguments, num_sessions, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one with ChatML's tokens")
    parser.add_argument("--sessions", type=int, nargs="+", default=[1, 8], help="at full load")
    parser.add_argument("--turns", type=int, default=4, help="of each session")
    parser.add_argument("--answer-tokens", type=int, default=32)
    parser.add_argument("--pause", type=float, default=1.0, help="seconds, for the idle row")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    # Speculation adapts to the times that it measures, which would only add noise.
    options = EngineOptions(model=arguments.model, num_blocks=1024, speculation="off")
    with contextlib.closing(LocalBackend.start(options)) as backend:
        uvloop.run(measure(backend, arguments))


if __name__ == "__main__":
    main()
