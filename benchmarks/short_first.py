"""How long a cached turn waits when it is sent just after another client's cold prompt.

It also times that prompt alone. The server is one worker that this script starts, or any `--url`
that has `/v1/completions`. Exits non-zero unless the turn takes under a tenth of the prompt's time.
"""

import argparse
import asyncio
import os
import secrets
import statistics
import sys
import time

import httpx
import reporting
from fleets import Served, random_tokens

from warmfleet.core.options import DEFAULT_MODEL

TARGET = 0.1


async def time_first_token(client, model, prompt, after_s=0.0):
    await asyncio.sleep(after_s)
    began_s = time.perf_counter()
    body = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
    (await client.post("/v1/completions", json=body)).raise_for_status()
    return time.perf_counter() - began_s


async def measure(url, arguments):
    def new_tokens(count):
        return random_tokens(count, secrets.token_hex())

    seconds = {"prompt alone": [], "turn alone": [], "prompt": [], "turn": []}
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        model = (await client.get("/v1/models")).json()["data"][0]["id"]
        history = new_tokens(arguments.history_tokens)
        await time_first_token(client, model, history)
        for _ in range(arguments.rounds):
            cold = new_tokens(arguments.prompt_tokens)
            seconds["prompt alone"].append(await time_first_token(client, model, cold))
            history += new_tokens(arguments.new_tokens)
            seconds["turn alone"].append(await time_first_token(client, model, history))
            history += new_tokens(arguments.new_tokens)
            prompt_s, turn_s = await asyncio.gather(
                time_first_token(client, model, new_tokens(arguments.prompt_tokens)),
                time_first_token(client, model, history, arguments.after),
            )
            seconds["prompt"].append(prompt_s)
            seconds["turn"].append(turn_s)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="of a server that is running, such as http://127.0.0.1:8000")
    parser.add_argument("--source", help="a checkout of another release, to serve from")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompt-tokens", type=int, default=7000)
    parser.add_argument("--history-tokens", type=int, default=2000, help="cached, of the turn")
    parser.add_argument("--new-tokens", type=int, default=40, help="of the turn")
    parser.add_argument("--after", type=float, default=0.1, help="seconds after the prompt")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.url:
        seconds = asyncio.run(measure(arguments.url, arguments))
    else:
        source = arguments.source
        where = {"cwd": source, "env": os.environ | {"PYTHONPATH": source}} if source else {}
        with Served("serve", arguments.model, "--num-blocks", 2048, **where) as served:
            seconds = asyncio.run(measure(served.url, arguments))
    table = reporting.Table("seconds to the first token", "median", "least", "most")
    for name, each in seconds.items():
        table.row(name, statistics.median(each), min(each), max(each))
    share = statistics.median(seconds["turn"]) / statistics.median(seconds["prompt"])
    reporting.figure(f"The cached turn takes {share:.1%} of the cold prompt's time.")
    sys.exit(share >= TARGET)


if __name__ == "__main__":
    main()
