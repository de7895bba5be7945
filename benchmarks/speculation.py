"""Tokens a second with drafts and without, and with vLLM's n-gram drafts, on natural prompts.

    python benchmarks/speculation.py --vllm ENV/bin/python

Greedy and cold, with the prompt's time included. Answers stop at the end token, since a small model
that is made to go on loops, which flatters drafts. No earlier answer is drawn on.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import reporting
from peer_engines import VLLM_ENVIRONMENT, OfflineLlm

from warmfleet.api.request import Chat, Request
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint
from warmfleet.workers.cpu import sizing

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The files to rewrite are our own, as one commit has them, so that the workload never changes.
COMMIT = "451b536"
EDITS = [
    ("core/rate.py", "Rate", "Speed"),
    ("messages/pins.py", "Pin", "Hold"),
    ("frontend/turns.py", "Turns", "Rota"),
    ("simulator/clock.py", "Clock", "Timer"),
    ("core/groups.py", "CacheGroups", "LayerGroups"),
]
TOPICS = ["tides", "yeast", "inflation", "chess", "vaccines", "glaciers", "jazz", "bridges"]
ASKS = [
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "What do people most often get wrong about {}?",
    "Tell a short story in which {} plays a part.",
    "How would you begin to study {}?",
]
NGRAM = {"method": "ngram", "prompt_lookup_max": 4, "prompt_lookup_min": 2}
VLLM_SETTINGS = [{}] + [
    {"speculative_config": NGRAM | {"num_speculative_tokens": n}} for n in (5, 15)
]


def rewrite(number):
    path, old, new = EDITS[number % len(EDITS)]
    ask = f"Rename the class `{old}` to `{new}`. Change nothing else. Reply with the whole file."
    show = ["git", "show", f"{COMMIT}:warmfleet/{path}"]
    source = subprocess.check_output(show, cwd=Path(__file__).parent, text=True)
    return [f"```python\n{source}```\n\n{ask}"], 768


def open_ended(number):
    return [ASKS[number % len(ASKS)].format(TOPICS[number % len(TOPICS)])], 256


def full_batch(number):
    asks = [ask.format(topic) for ask in ASKS[:4] for topic in TOPICS]
    return [f"Question {number + 1}. {ask}" for ask in asks], 128


WORKLOADS = {"rewrite": rewrite, "open-ended": open_ended, "full-batch": full_batch}


def compare(name, engines, rounds, tokenize):
    rates, counts = {label: [] for label in engines}, dict.fromkeys(engines, 0)
    for number in range(rounds):
        texts, max_tokens = WORKLOADS[name](number)
        for label, engine in engines.items():
            seconds, outputs = engine.run(list(map(tokenize, texts)), max_tokens, may_end=True)
            rates[label].append(sum(map(len, outputs)) / seconds)
            counts[label] += sum(map(len, outputs))
    reporting.heading(name)
    table = reporting.Table("engine", "tokens a second", "times as fast", "range", "tokens")
    for label, found in rates.items():
        ratios = [ours / off for ours, off in zip(found, rates["warmfleet, off"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        table.row(
            label,
            f"{statistics.median(found):.1f}",
            statistics.median(ratios),
            spread,
            counts[label],
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--vllm", help="the Python of an environment with vLLM")
    parser.add_argument("--preload", default="", help="vLLM's LD_PRELOAD")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    checkpoint = open_checkpoint(arguments.model)
    preparer = Preparer(checkpoint)

    def tokenize(text):
        return preparer.prepare(Request(Chat([{"role": "user", "content": text}]))).tokens.tolist()

    starts = {
        f"warmfleet, {mode}": (sys.executable, "warmfleet", {"speculation": mode}, {})
        for mode in ("off", "auto")
    }
    for settings in VLLM_SETTINGS if arguments.vllm else ():
        variables = VLLM_ENVIRONMENT | {"LD_PRELOAD": arguments.preload}
        keywords = settings | {"dtype": sizing.preferred_dtype(), "block_size": 32}
        starts[f"vLLM {json.dumps(settings)}"] = arguments.vllm, "vllm", keywords, variables
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".log", delete=False))
        print(f"The engines log to {log.name}", flush=True)
        engines = {}
        for label, (python, package, settings, variables) in starts.items():
            settings = settings | {"max_model_len": 2048}
            engine = OfflineLlm(python, package, str(checkpoint.folder), settings, log, variables)
            engines[label] = stack.enter_context(contextlib.closing(engine))
            engine.run([tokenize("Count from 1 to 20, twice.")], 32)
        for name in arguments.workloads:
            compare(name, engines, arguments.rounds, tokenize)


if __name__ == "__main__":
    main()
