"""Traces in the shapes that other projects publish, and traces that several processes write."""

import contextlib
import io
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from warmfleet.cache.hashing import hash_blocks
from warmfleet.cli.main import app
from warmfleet.core.errors import ConfigError
from warmfleet.simulator.recorder import Recording, TraceWriter
from warmfleet.simulator.trace import read_trace

MOONCAKE = {"input_length": 600, "output_length": 9, "hash_ids": [0, 1]}
BAILIAN = {"chat_id": 4, "parent_chat_id": -1, "type": "text", "turn": 1} | MOONCAKE
BAILIAN |= {"input_length": 20}


def text_of(timestamps, fields=MOONCAKE):
    return "".join(json.dumps(fields | {"timestamp": each}) + "\n" for each in timestamps)


def read(text, unit=None):
    return read_trace(io.BytesIO(text.encode()), timestamp_unit=unit)


@pytest.mark.parametrize(
    ("timestamps", "fields", "unit", "duration_s"),
    [
        ([0.0, 7.25], BAILIAN, "s", 7.25),
        ([0, 900], BAILIAN, "s", 900),
        ([0, 900], BAILIAN, "ms", 0.9),
        ([0.5, 1.25, 8], MOONCAKE, "s", 7.5),
        (["3", "410"], MOONCAKE, "s", 407),
        ([index // 4 for index in range(201)], MOONCAKE, "s", 50),
        ([1_700_000_000, 1_700_000_600], MOONCAKE, "s", 600),
        ([1_700_000_000 * 10**6, 1_700_000_002 * 10**6], MOONCAKE, "us", 2),
        ([1_700_000_000 * 10**9, 1_700_000_002 * 10**9], MOONCAKE, "ns", 2),
    ],
)
def test_a_unit_that_is_in_doubt_is_asked_for(timestamps, fields, unit, duration_s):
    with pytest.raises(ConfigError, match=r"unit of `timestamp`.*--timestamp-unit"):
        read(text_of(timestamps, fields))
    trace = read(text_of(timestamps, fields), unit)
    assert (trace.duration_s, trace.is_unit_assumed) == (duration_s, False)
    assert trace.block_size == (16 if fields is BAILIAN else 512)


@pytest.mark.parametrize(
    "timestamps", [[0, 0, 1500], [0.5, 1500.5], [1_700_000_000_000, 1_700_000_001_500]]
)
def test_milliseconds_are_assumed_where_nothing_speaks_against_them(timestamps):
    trace = read(text_of(timestamps))
    assert (trace.duration_s, trace.is_unit_assumed) == (pytest.approx(1.5), True)


@pytest.mark.parametrize(
    ("timestamps", "fields", "duration_s"),
    [
        ([0.25, 1.25], MOONCAKE | {"version": 1}, 0.001),
        (["2024-03-01 09:00:00.2500000", "2024-03-01T10:00:02+01:00"], MOONCAKE, 1.75),
    ],
)
def test_a_trace_that_states_its_unit_takes_no_other(timestamps, fields, duration_s):
    trace = read(text_of(timestamps, fields))
    assert (trace.duration_s, trace.is_unit_assumed) == (pytest.approx(duration_s), False)
    with pytest.raises(ConfigError, match="drop --timestamp-unit"):
        read(text_of(timestamps, fields), "us")


def test_numbers_in_quotes_read_as_numbers():
    quoted = {"input_length": "600", "output_length": "9", "hash_ids": ["0", "1"]}
    ours, plain = read(text_of([0], quoted) + text_of([0])).requests
    assert (ours.num_prompt_tokens, ours.num_output_tokens) == (600, 9)
    assert np.array_equal(ours.hashes, plain.hashes)


def test_dates_and_numbers_do_not_mix():
    with pytest.raises(ConfigError, match="both dates and numbers"):
        read(text_of(["2024-03-01", 5]))


def test_the_command_says_which_unit_it_assumed_and_takes_another(tmp_path):
    def simulate(*flags):
        arguments = ["simulate", str(tmp_path / "trace"), "--json", "--workers", "1", *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    (tmp_path / "trace").write_text(text_of([0, 2]))
    assumed, given = simulate(), simulate("--timestamp-unit", "s")
    assert "as milliseconds, they span 0.002 s" in assumed.stderr and not given.stderr
    # Two seconds later the first prompt has been computed, so the second waits for nothing.
    assert json.loads(given.stdout)["mean_ttft_s"] == pytest.approx((600 + 88) / 2 / 10_000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            text_of(["12"], MOONCAKE | {"hash_ids": {"sys_prompt": [1], "user_input": [2]}}),
            "line 1 has `hash_ids` for the parts of its prompt.*lacks the lengths",
        ),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2024-03-01 09:00:00,70,5", "no `hash_ids`"),
        ("My export\n\nTIMESTAMP;ContextTokens;GeneratedTokens\n1;70;5", "no `hash_ids`"),
        ("timestamp\tinput_length\toutput_length\thash_ids\n0\t9\t9\t[1]", "CSV table, but"),
        ('{"timestamp": 0, "output_length": 5}', "no `input_length` and no `hash_ids`"),
    ],
)
def test_a_trace_that_cannot_be_replayed_gets_one_message_with_what_it_lacks(text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_writers_of_one_recording_make_one_trace(tmp_path):
    path, hashes = tmp_path / "trace", hash_blocks(bytes(16), np.arange(32, dtype=np.int32), 16)
    recording = Recording.begin(path)
    with contextlib.closing(TraceWriter(path, 16, recording)) as first:
        first.record(0, 32, 1, hashes)
        with contextlib.closing(TraceWriter(path, 16, recording)) as second:
            second.record(1, 32, 1, hashes)
        first.record(2, 32, 1, hashes)
    requests = read_trace(path).requests
    assert [request.arrival_s for request in requests] == [0, 1, 2]
    assert len({request.hashes.tobytes() for request in requests}) == 1
