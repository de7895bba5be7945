"""Prompts and streams that slow each other, the split, and autoscaling."""

import numpy as np
import pytest

from support.families import family_folder
from support.placement import prompt
from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.replay import replay
from warmfleet.simulator.streams import Clock, SimulatedStreams
from warmfleet.simulator.trace import Trace, TraceRequest


def ask(arrival_s, num_output=1, **parts):
    hashes = prompt(**parts)
    return TraceRequest(arrival_s, 16 * len(hashes) + 4, num_output, hashes)


def run(requests, **options):
    defaults = {"workers": 1, "num_blocks": 1000, "prefill_tokens_per_s": 100}
    return replay(Trace.of(16, requests), SimulationOptions.parse(defaults | options))


@pytest.mark.parametrize(
    ("options", "gap_s", "ttft_s"),
    [
        ({}, 0.1 + 0.6, 2 * 0.1 + 1),  # A prompt gets 6 times as long as the stream takes.
        ({"max_num_batched_tokens": 25}, 0.1 + 0.25, 4 * 0.1 + 1),
        ({"interference": False}, 0.1, 1),
    ],
)
def test_a_prompt_and_a_stream_slow_each_other_as_worked_out_by_hand(options, gap_s, ttft_s):
    outcome = run([ask(0, 51, a=6), ask(2, b=6)], decode_tokens_per_s=10, **options)
    assert (outcome.p99_gap_s, outcome.mean_ttft_s) == pytest.approx((gap_s, (1 + ttft_s) / 2))


def test_streams_slow_each_other_and_short_prompts_share_a_step():
    clock, ends = Clock(), []
    streams = SimulatedStreams(clock, token_s=0.01, alone_s=0.1, step_tokens=50)
    for num_tokens in 12, 22:
        streams.start(num_tokens, lambda: ends.append(clock.now_s))
    for expected_s in 0.11 + 0.2, 0.2, 0.11 + 0.2:
        seconds = streams.prefill(20).seconds
        assert seconds == pytest.approx(expected_s)
        clock.run_until(clock.now_s + seconds)
    clock.run_until(99)
    assert ends == pytest.approx([0.82 + 1.1, 0.82 + 1.1 + 1])
    gaps = {gap_s: count for gap_s, count in streams.gaps.items() if count}
    assert gaps == pytest.approx({0.51: 2, 0.31: 2, 0.11: 20, 0.1: 10})


@pytest.mark.parametrize("family", [None, "qwen3.5"])
def test_the_split_shortens_gaps_beside_long_prompts_and_leaves_short_ones_alone(family):
    def traffic(num_blocks):
        return [ask(2 * n, 300, **{f"user{n}": num_blocks}) for n in range(60)]

    fleet = {"workers": 3, "prefill_tokens_per_s": 2000, "decode_tokens_per_s": 10}
    fleet |= {"pull_tokens_per_s": 1e5, "num_blocks": 5000}
    if family:
        fleet |= {"model": family_folder(family), "gpu_memory_gb": 80}
    together, apart = (run(traffic(128), **fleet, prefill_workers=n) for n in (0, 1))
    assert apart.split_rate > 0.9 and apart.p99_gap_s < together.p99_gap_s / 3
    assert apart.hit_rate == 0  # What a decode worker pulls was not reused.
    assert run(traffic(1), **fleet, prefill_workers=1).split_rate == 0


def swinging():
    """Load for two workers, then for five, then for two. Each prompt is new, and takes a second."""
    times_s = np.r_[0:200:2, 200:600:0.25, 600:1600:2]
    return [ask(float(time_s), **{f"user{n}": 6}) for n, time_s in enumerate(times_s)]


def test_autoscaling_follows_the_load_and_pays_for_workers_while_they_start():
    fleet = {"max_workers": 6, "scale_down_delay": 60}
    quick, slow = (run(swinging(), **fleet, startup_time=seconds) for seconds in (5, 100))
    assert quick.peak_workers == 6 and quick.worker_hours < 0.6 * 6 * 1600 / 3600
    assert quick.p99_ttft_s < slow.p99_ttft_s / 3 and quick.worker_hours < slow.worker_hours
    never = run(swinging()[:300], **fleet, startup_time=1e6)
    assert never.p99_ttft_s == run(swinging()[:300]).p99_ttft_s
    assert never.worker_hours > 2 * run(swinging()[:300]).worker_hours


def test_a_leaving_worker_hands_its_prefixes_over():
    requests = [ask(time_s, **{f"user{n}": 6}) for time_s in (0, 1000) for n in range(8)]
    fleet = {"workers": 4, "max_workers": 4, "scale_down_delay": 60}
    outcome = run(requests, **fleet)
    assert outcome.worker_hours < 1.5 * 1000 / 3600
    assert outcome.hit_rate == 8 * 96 / 1600 > run(requests, **fleet, pull_tokens_per_s=0).hit_rate


def test_a_quiet_fleet_keeps_the_workers_that_its_documents_need():
    """Each is asked for in turn, so a pool that is a little too small would hit none."""
    times_s = [*range(0, 400, 10), *np.arange(400, 1400, 0.5).tolist()]
    requests = [ask(time_s, **{f"document{n % 20}": 20}) for n, time_s in enumerate(times_s)]
    fleet = {"workers": 4, "max_workers": 4, "eviction": "lru", "scale_down_delay": 450}
    tight, roomy = (run(requests, **fleet, num_blocks=n) for n in (150, 1000))
    assert tight.hit_rate > 0.97 and tight.worker_hours == pytest.approx(4 * 1400 / 3600, rel=0.01)
    assert roomy.hit_rate > 0.97 and roomy.worker_hours < 0.7 * tight.worker_hours
