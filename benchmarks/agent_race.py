"""Replays agents' sessions as chats, against any URL or as a race with vLLM behind its router.

    python benchmarks/agent_race.py TRACE --url http://127.0.0.1:8000
    python benchmarks/agent_race.py TRACE --vllm ENV --results race.json --plot race.png

TRACE is in Mooncake's format, with a `session` in each line. The sessions begin together, and their
turns are sent in the trace's order with no pauses, each after its session's last answer.

The race gives both sides caches that hold all, a half and a quarter of the sessions, and each run
starts cold. The router's policies all run at the middle size, and then at the other sizes, the
fastest first. With `--minutes` it leaves out what does not fit, but always runs one policy at each
size. Each figure of ours is compared with the best that any policy reached for it. Runs are saved
as they end, and those in `--results` are not run again, so a race that was cut short can go on.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import httpx
import reporting
from agent_sessions import Replay, count_tokens, read_turns
from race_servers import NUM_WORKERS, POLICIES, VLLM_BLOCK_SIZE, VllmWorkers, serve_warmfleet

from warmfleet.workers.cpu.sizing import preferred_dtype

OURS = "warmfleet"
# Both workers' cache, over the sessions' tokens. Sessions never divide evenly between workers, so
# holding all of them takes room to spare.
SIZES = {"all": 1.5, "half": 0.5, "quarter": 0.25}
# Policies are compared at this size, where both the cache and the balance of the load count.
SCREENING_SIZE = "half"
GIVE_UP_FACTOR = 1.1  # A policy is cut short once it has taken so many times as long as the best.
PREAMBLE_TOKENS = 64  # room for a system prompt that the chat template adds by itself
WORKLOAD = ("model", "sessions", "skip", "turns", "scale", "concurrency", "dtype")


class Results:
    """Holds the runs of one workload, and keeps them in a file."""

    def __init__(self, path, workload):
        self._path = path
        self.workload = workload
        self.runs = []
        if path and path.exists():
            saved = json.loads(path.read_text())
            if saved["workload"] != workload:
                raise SystemExit(f"{path} is of another workload: {saved['workload']}.")
            self.runs = saved["runs"]

    def add(self, run):
        self.runs.append(run)
        if self._path:
            saved = {"workload": self.workload, "runs": self.runs}
            self._path.write_text(json.dumps(saved, indent=1))

    def has(self, size, side):
        return any((run["size"], run["side"]) == (size, side) for run in self.runs)

    def best(self, size, figure, is_ours):
        """Returns the whole run of one side that did best by a figure, or None."""
        runs = [run for run in self.runs if run["size"] == size and run["is_whole"]]
        runs = [run for run in runs if (run["side"] == OURS) == is_ours]
        pick = max if figure in ("turns_per_s", "hit_rate") else min
        return pick(runs, key=lambda run: run[figure], default=None)

    def rank(self, size, policies):
        """Returns those of the policies that have run at a size, the fastest first."""
        runs = [run for run in self.runs if run["size"] == size and run["side"] in policies]
        runs.sort(key=lambda run: (not run["is_whole"], -run["turns_per_s"]))
        return [run["side"] for run in runs]


class RunTable(reporting.Table):
    def __init__(self):
        names = ("turns", "turns a second", "hit rate", "cached turn's first token: median", "p95")
        super().__init__("cache", "side", *names)

    def add(self, run):
        turns = run["turns"] if run["is_whole"] else f"{run['turns']}, cut short"
        times = (f"{run['cached_p50_s']:.2f} s", f"{run['cached_p95_s']:.2f} s")
        self.row(run["size"], run["side"], turns, run["turns_per_s"], run["hit_rate"], *times)


class Race:
    """Has the sides take turns at each size of cache."""

    def __init__(self, arguments, replay, results, log):
        self._arguments = arguments
        self._replay = replay
        self._results = results
        self._log = log
        self._table = RunTable()
        # An answer that is tokenised again may come out a little longer.
        longest = max(turn.num_prompt + turn.num_output for turn in replay.turns)
        self._least_tokens = _round_up(max(1.05 * longest, longest + PREAMBLE_TOKENS))
        self._max_model_len = arguments.max_model_len or self._least_tokens

    def run(self):
        arguments = self._arguments
        end_s = time.monotonic() + 60 * arguments.minutes
        for size in arguments.sizes:
            if not self._results.has(size, OURS):
                cache_tokens = self._cache_tokens(size)
                with serve_warmfleet(arguments.model, cache_tokens, arguments.dtype) as fleet:
                    self._measure(size, OURS, fleet.url)
        if arguments.vllm and arguments.sizes:
            with self._start_vllm() as workers:
                self._run_policies(workers, end_s)

    def _run_policies(self, workers, end_s):
        """Screens policies at one size, and runs the best at the others until `end_s`."""
        sizes, policies = self._arguments.sizes, self._arguments.policies
        screening_size = SCREENING_SIZE if SCREENING_SIZE in sizes else sizes[0]
        for policy in policies:
            # Leave time for the winner's runs at the other sizes, which take about as long.
            best = self._results.best(screening_size, "seconds", is_ours=False)
            num_due = sum(not self._results.best(size, "seconds", is_ours=False) for size in sizes)
            reserved_s = num_due * best["seconds"] if best else 0
            self._measure_policy(workers, screening_size, policy, end_s - reserved_s)
        for policy in self._results.rank(screening_size, policies):
            for size in sizes:
                self._measure_policy(workers, size, policy, end_s)

    def _measure_policy(self, workers, size, policy, end_s=math.inf):
        """Leaves out a run that might not be over by `end_s`, unless it is its size's first."""
        best = self._results.best(size, "seconds", is_ours=False)
        limit_s = best and GIVE_UP_FACTOR * best["seconds"]
        if self._results.has(size, policy) or (best and time.monotonic() + limit_s > end_s):
            return
        try:
            with workers.behind_router(policy, self._cache_tokens(size)) as url:
                self._measure(size, policy, url, limit_s)
        except (RuntimeError, httpx.HTTPError) as error:  # It stays among those that have not run.
            print(f"{policy} failed: {error!r}", file=sys.stderr)

    @contextlib.contextmanager
    def _start_vllm(self):
        arguments = self._arguments
        most_tokens = max(self._cache_tokens("all"), self._max_model_len)
        settings = (most_tokens, self._max_model_len, arguments.dtype)
        with VllmWorkers(arguments.vllm, arguments.model, *settings, self._log) as workers:
            workers.wait_until_ready()
            yield workers

    def _cache_tokens(self, size):
        """Returns each worker's cache, which is never too small for the longest request."""
        num_tokens = SIZES[size] * count_tokens(self._replay.turns) / NUM_WORKERS
        return max(_round_up(num_tokens), self._least_tokens)

    def _measure(self, size, side, url, limit_s=None):
        figures = asyncio.run(self._replay.run(url, limit_s))
        run = {"size": size, "side": side, "cache_tokens": self._cache_tokens(size)} | figures
        self._results.add(run)
        self._table.add(run)


def _round_up(num_tokens):
    return math.ceil(num_tokens / VLLM_BLOCK_SIZE) * VLLM_BLOCK_SIZE


def summarise(results, sizes):
    """Reports ours beside the router's best, at the sizes where both sides have run."""
    names = ("turns a second", "times as many", "hit rate", "cached turn's p95", "as a share")
    table = reporting.Table("cache", "tokens a worker", *names, "policies not run")
    for size in sizes:
        ours = results.best(size, "seconds", is_ours=True)
        fastest = results.best(size, "turns_per_s", is_ours=False)
        quickest = results.best(size, "cached_p95_s", is_ours=False)
        hit_rate = results.best(size, "hit_rate", is_ours=False)["hit_rate"]
        table.row(
            size,
            ours["cache_tokens"],
            f"{ours['turns_per_s']:.2f} / {fastest['turns_per_s']:.2f} ({fastest['side']})",
            f"{ours['turns_per_s'] / fastest['turns_per_s']:.2f}",
            f"{ours['hit_rate']:.3f} / {hit_rate:.3f}",
            f"{ours['cached_p95_s']:.2f} / {quickest['cached_p95_s']:.2f} s ({quickest['side']})",
            f"{ours['cached_p95_s'] / quickest['cached_p95_s']:.2f}",
            ", ".join(each for each in POLICIES if not results.has(size, each)),
        )


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("trace", type=Path)
    add("--url", help="replay against this server only; OPENAI_API_KEY is sent to it if set")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--sessions", type=int, default=16)
    add("--skip", type=int, default=0, help="sessions to pass over, to try others")
    add("--turns", type=int, default=12, help="of each session")
    add("--scale", type=int, default=64, help="divides every length")
    add("--concurrency", type=int, default=4, help="turns in flight")
    add("--vllm", type=Path, help="a virtual environment with vLLM and vllm-router")
    add("--dtype", default=preferred_dtype(), help="of both sides; by default this CPU's fastest")
    add("--max-model-len", type=int, help="vLLM's; by default enough for the longest request")
    add("--policies", nargs="*", choices=POLICIES, default=POLICIES)
    add("--sizes", nargs="*", choices=SIZES, default=list(SIZES), help="none: only report")
    add("--minutes", type=float, default=600, help="policies are left out to end by then")
    add("--results", type=Path, help="a JSON file")
    add("--plot", type=Path, help="an image to write; needs matplotlib")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the servers stop too
    turns = read_turns(
        arguments.trace, arguments.sessions, arguments.turns, arguments.scale, arguments.skip
    )
    replay = Replay(turns, arguments.model, arguments.concurrency)
    num_cached = sum(turn.is_cached for turn in turns)
    reporting.figure(f"{len(turns)} turns, {num_cached} cached; {count_tokens(turns):,} tokens")
    if arguments.url:
        if key := os.environ.get("OPENAI_API_KEY"):
            replay.headers["Authorization"] = f"Bearer {key}"
        figures = asyncio.run(replay.run(arguments.url))
        RunTable().add({"size": "its own", "side": arguments.url} | figures)
        return

    results = Results(arguments.results, {name: getattr(arguments, name) for name in WORKLOAD})
    with tempfile.NamedTemporaryFile("w", prefix="race-", suffix=".log", delete=False) as log:
        reporting.figure(f"vLLM and its router log to {log.name}")
        Race(arguments, replay, results, log).run()
    sizes = [
        size
        for size in SIZES
        if results.has(size, OURS) and results.best(size, "seconds", is_ours=False)
    ]
    if sizes:
        summarise(results, sizes)
    if sizes and arguments.plot:
        from race_plot import save_plot

        save_plot(results, sizes, arguments.plot)


if __name__ == "__main__":
    main()
