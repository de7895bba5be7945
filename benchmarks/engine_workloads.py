"""Whole-engine workloads through `LLM`, in one process.

    python benchmarks/engine_workloads.py classification | unshared | no-model | cold-batch | host

Prompts are random token ids, so that their lengths are exact; the model's speed does not depend on
which they are.
"""

import argparse
import contextlib
import dataclasses
import functools
import random
import statistics
import time
from collections import Counter, defaultdict
from unittest import mock

import reporting
from null_runner import NullRunner

from warmfleet import LLM, SamplingParams
from warmfleet.frontend import frontend
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.runner.base import FinishedLaunch, run_step
from warmfleet.workers.start import build

NUM_PROMPTS, NUM_PREFIXES, PREFIX_TOKENS, TAIL_TOKENS = 3510, 57, 512, 48
SMALL_POOL = {"num_blocks": 512, "max_num_seqs": 512}  # the prefixes alone would take 1,824 blocks
_rng = random.Random(0)


def text(length):
    return _rng.choices(range(100, 40_000), k=length)


def few_shot_prompts():
    """In random order, as the rows of a shuffled data set."""
    prefixes = [text(PREFIX_TOKENS) for _ in range(NUM_PREFIXES)]
    prompts = [prefixes[i % NUM_PREFIXES] + text(TAIL_TOKENS) for i in range(NUM_PROMPTS)]
    _rng.shuffle(prompts)
    return prompts


def timed(llm, prompts, max_tokens=1):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    began = time.perf_counter()
    results = llm.generate(prompt_token_ids=prompts, sampling_params=params, use_tqdm=False)
    return time.perf_counter() - began, results


@contextlib.contextmanager
def metered_llm(with_model=True, **options):
    """Yields an `LLM`, and the CPU seconds that its threads have spent in each part."""
    spent, start_runner = Counter(), build.start_runner

    def meter(part, function):
        def metered(*arguments, **keywords):
            began = time.thread_time()
            try:
                return function(*arguments, **keywords)
            finally:
                spent[part] += time.thread_time() - began

        return metered

    def start_metered(*arguments):
        started = start_runner(*arguments)
        runner = started.runner
        stand_in = NullRunner(runner.info)
        step = meter(
            "model", functools.partial(run_step, runner if with_model else NullRunner(runner.info))
        )
        stand_in.launch = lambda plan: FinishedLaunch(functools.partial(step, plan))
        return dataclasses.replace(started, runner=stand_in)

    with contextlib.ExitStack() as stack:
        for owner, name, replacement in [
            (build, "start_runner", start_metered),
            (frontend, "hash_prompt", meter("hashing", frontend.hash_prompt)),
            (Engine, "submit", meter("submit", Engine.submit)),
            (Engine, "step", meter("step", Engine.step)),
            # Also called inside a long step, and then counted twice.
            (Engine, "take_news", meter("news", Engine.take_news)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield stack.enter_context(LLM(speculation="off", **options)), spent


def show_bookkeeping(prompts, with_model=True):
    with metered_llm(with_model, **SMALL_POOL) as (llm, spent):
        seconds, results = timed(llm, prompts)
    ours = spent["hashing"] + spent["submit"] + spent["step"] + spent["news"] - spent["model"]
    reused = sum(result.num_cached_tokens for result in results) / sum(map(len, prompts))
    reporting.figure(
        f"{len(prompts)} prompts in {seconds:.2f} s: {len(prompts) / seconds:,.1f} a second"
    )
    reporting.figure(f"{reused:.1%} of their tokens reused")
    reporting.figure(f"hashing, pool and scheduler: {ours:.3f} s, {ours / seconds:.2%} of the time")


def classification():
    show_bookkeeping(few_shot_prompts())
    most = (
        (NUM_PROMPTS - NUM_PREFIXES) * PREFIX_TOKENS / NUM_PROMPTS / (PREFIX_TOKENS + TAIL_TOKENS)
    )
    reporting.figure(f"with each prefix computed once, {most:.1%} would be reused")


def unshared():
    show_bookkeeping([text(PREFIX_TOKENS + TAIL_TOKENS) for _ in range(24)])


def no_model():
    show_bookkeeping(few_shot_prompts(), with_model=False)


def cold_batch(rounds=5):
    """The noise of 200 steps is as large as a prefill, so the difference is also taken with 1."""
    prompt, times = text(640), defaultdict(list)
    with LLM(num_blocks=512) as llm:
        for _ in range(rounds):
            llm.reset_prefix_cache()
            times["prefill"].append(timed(llm, [prompt])[0])
            for max_tokens in (1, 200):
                llm.reset_prefix_cache()
                for kind in ("cold", "warm"):
                    times[kind, max_tokens].append(timed(llm, [prompt] * 32, max_tokens)[0])
    prefill = statistics.median(times["prefill"])
    reporting.figure(f"one prefill: {prefill:.3f} s")
    for max_tokens in (1, 200):
        cold, warm = (statistics.median(times[kind, max_tokens]) for kind in ("cold", "warm"))
        reporting.figure(
            f"{max_tokens} out: cold {cold:.2f} s, warm {warm:.2f} s, {cold / warm:.3f} times; "
            f"cold costs {(cold - warm) / prefill:.2f} prefills more"
        )


def host(rounds=3):
    """Two prefixes take turns in a pool that holds one, so each restore also waits for an offload
    of the other unless the host has it already.
    """
    computed, restored = [], []
    with LLM(num_blocks=66, host_cache_gb=0.25) as llm:
        for _ in range(rounds):
            prefixes = [text(1024), text(1024)]
            computed += [timed(llm, [prefix + text(1)])[0] for prefix in prefixes]
            for prefix in prefixes:
                seconds, (result,) = timed(llm, [prefix + text(1)])
                report = result.cache_report
                assert report.num_cached_tokens == 1024 and report.hit_host >= 1008, report
                restored.append(seconds)
    compute_s, restore_s = statistics.median(computed), statistics.median(restored)
    reporting.figure(
        f"first token: computed {compute_s * 1e3:.0f} ms, restored {restore_s * 1e3:.0f} ms"
    )
    reporting.figure(f"the host tier is {compute_s / restore_s:.1f} times as fast")


def main():
    workloads = {
        each.__name__.replace("_", "-"): each
        for each in (classification, unshared, no_model, cold_batch, host)
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="+", choices=workloads)
    for name in parser.parse_args().workloads:
        reporting.heading(name)
        workloads[name]()


if __name__ == "__main__":
    main()
