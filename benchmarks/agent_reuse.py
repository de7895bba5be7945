"""Runs a tool-using agent through each framework against a fleet, and checks each turn's reuse.

Install the frameworks in an environment of their own, and give the path of its Python:

    pip install openai-agents anthropic langchain langchain-openai langchain-anthropic litellm
    python benchmarks/agent_reuse.py ENV/bin/python

A turn passes when it keeps the whole prompt of the turn before, and reuses every whole block that
it has in common with that prompt and its answer. Where it spells that answer otherwise than the
model did, both spellings are printed. Telemetry, tracing and remote price lists are off.
"""

import argparse
import asyncio
import itertools
import json
import os
import sys
from pathlib import Path

import reporting
import uvloop
from agent_clients import CLIENTS

from warmfleet.core.options import FleetOptions, GatewayOptions
from warmfleet.fleet.launch import launch_fleet
from warmfleet.gateway.http_exchange import HttpExchange
from warmfleet.gateway.server import open_gateway
from warmfleet.models import open_checkpoint
from warmfleet.models.tokenizer import load_tokenizer

MODEL = "ibm-granite/granite-4.0-350m"
SERVED = "granite"  # The Agents SDK reads what stands before a slash as a provider.
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYTHONWARNINGS": "ignore::UserWarning",
}


class Turn:
    """Stands between the fleet and the gateway, and keeps one request's tokens."""

    def __init__(self, submission, sink):
        self.prompt, self.answer, self._sink = submission.prompt.tolist(), [], sink
        self.on_end, self.on_error = sink.on_end, sink.on_error

    def on_start(self, start):
        self.cached = start.report.num_cached_tokens
        self._sink.on_start(start)

    def on_token(self, choice, token_id, logprobs):
        self.answer.append(token_id)
        self._sink.on_token(choice, token_id, logprobs)


def record(router):
    turns, submit = [], router.submit

    def recording(submission, sink):
        turns.append(Turn(submission, sink))
        return submit(submission, turns[-1])

    router.submit = recording
    return turns


def record_routes():
    """A framework chooses its route by rules of its own."""
    routes, run = set(), HttpExchange.run

    def recording(exchange, answer):
        routes.add(exchange.request.url.path)
        return run(exchange, answer)

    HttpExchange.run = recording
    return routes


async def run_client(python, name, url):
    """With none of this shell's variables, so that no key or address of a real service is used."""
    script = Path(__file__).with_name("agent_clients.py")
    client = await asyncio.create_subprocess_exec(
        python, script, name, url, SERVED, env=QUIET, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await client.communicate()
    return None if client.returncode else json.loads(output.splitlines()[-1])


def judge(turns, block_size, decode):
    """How many turns pass, and what was spelled anew."""
    num_passed, notes = 0, []
    for number, (last, turn) in enumerate(itertools.pairwise(turns), start=2):
        computed = last.prompt + last.answer[:-1]  # The last token never enters the model.
        common = len(os.path.commonprefix([computed, turn.prompt]))  # noqa: RUF071
        possible = common - common % block_size
        num_passed += common >= len(last.prompt) and turn.cached >= possible
        if turn.cached < possible:
            notes.append(f"turn {number} reused {turn.cached} tokens of {possible}")
        if common < len(computed):
            was, now = (
                decode(tokens[common - 2 : common + 6]) for tokens in (computed, turn.prompt)
            )
            notes.append(f"turn {number} has {now!r} for {was!r}")
    return num_passed, notes


async def main(arguments):
    decode = load_tokenizer(open_checkpoint(arguments.model).folder).backend.decode
    engine = FleetOptions(
        model=arguments.model,
        workers=arguments.workers,
        num_blocks=512,
        dtype="float32",
        log_level="warning",
    )
    ports = GatewayOptions(grpc_port=0, http_port=0, served_model_name=SERVED)
    passed = []
    async with launch_fleet(engine) as fleet, open_gateway(fleet, ports) as addresses:
        turns, routes = record(fleet.router), record_routes()
        table = reporting.Table(
            "client", "route", "requests", "calls", "prompt tokens", "reused", "turns that pass"
        )
        for name in arguments.only or CLIENTS:
            await fleet.reset_cache()
            turns.clear()
            routes.clear()
            result = await run_client(arguments.python, name, f"http://{addresses.http}")
            if result is None:
                table.row(name, "failed", "", "", "", "", "")
                passed.append(False)
                continue
            count, notes = judge(
                turns, fleet.router.spec.block_size, lambda ids: decode(ids, False)
            )
            total = sum(len(turn.prompt) for turn in turns)
            share = sum(turn.cached for turn in turns) / total
            verdict = "; ".join([f"{count} of {len(turns) - 1}", *notes])
            table.row(
                name,
                " ".join(routes),
                len(turns),
                len(result["calls"]),
                total,
                f"{share:.1%}",
                verdict,
            )
            if arguments.verbose:
                print(result, file=sys.stderr)
            passed.append(bool(result["calls"]) and count == len(turns) - 1)
    return all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("python", type=os.path.abspath)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=CLIENTS)
    parser.add_argument("--verbose", action="store_true", help="Print the calls and the answers.")
    sys.exit(0 if uvloop.run(main(parser.parse_args())) else 1)
