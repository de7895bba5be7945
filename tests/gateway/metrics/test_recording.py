import json
import time
from pathlib import Path

import numpy as np
import pytest

from support.monitoring import request_record
from warmfleet.cache.reuse_hints import END_TURN, TOOL_USE, UNFINISHED
from warmfleet.gateway.metrics.recording import TraceRecorder
from warmfleet.simulator.trace import read_trace
from warmfleet.wire.cache_report import CacheReport

MISSED = CacheReport(miss_new=40)
BYPASSED = CacheReport(miss_bypassed=40)


def turn(num_prompt_tokens, num_generated_tokens, num_blocks, report=MISSED, **changes):
    hashes = np.arange(2 * num_blocks, dtype=np.uint64).reshape(-1, 2)
    return request_record(
        arrived_s=time.monotonic(),
        hashes=hashes[: num_prompt_tokens // 16],
        hash_with_answer=lambda: hashes,
        num_prompt_tokens=num_prompt_tokens,
        num_generated_tokens=num_generated_tokens,
        report=report,
        **changes,
    )


def recorded(path, *records):
    recorder = TraceRecorder(path, 16)
    for record in records:
        recorder.on_finished(record)
    recorder.close()
    return read_trace(path).requests


def test_the_next_turn_of_a_chat_shares_the_blocks_of_the_answer(tmp_path):
    first, second = recorded(tmp_path / "trace", turn(40, 30, 4), turn(75, 2, 4))
    assert (first.num_prompt_tokens, first.num_output_tokens) == (40, 30)
    assert len(first.hashes) == 4
    assert np.array_equal(first.hashes, second.hashes)


def test_a_request_that_never_started_is_left_out(tmp_path):
    refused = turn(50, 0, 3, outcome="refused", report=None)
    (only,) = recorded(tmp_path / "trace", refused, turn(40, 1, 2))
    assert only.num_prompt_tokens == 40


def test_a_request_that_bypassed_the_cache_shares_nothing(tmp_path):
    first, second = recorded(tmp_path / "trace", *[turn(40, 1, 2, report=BYPASSED)] * 2)
    assert not np.array_equal(first.hashes[0], second.hashes[0])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_ends_the_recording_and_no_request(caplog):
    recorder = TraceRecorder(Path("/dev/full"), 16)
    for _ in range(3):
        recorder.on_finished(turn(40, 1, 2))
    recorder.close()
    assert caplog.text.count("Stopped recording") == 1


def test_a_line_says_how_its_turn_ended(tmp_path):
    records = turn(40, 9, 3, has_called=True), turn(40, 9, 3, has_stopped=True), turn(40, 9, 3)
    requests = recorded(tmp_path / "trace", *records)
    lines = map(json.loads, (tmp_path / "trace").read_text().splitlines())
    assert [line.get("stop") for line in lines] == ["tool_use", "end_turn", None]
    assert [request.ending for request in requests] == [TOOL_USE, END_TURN, UNFINISHED]
