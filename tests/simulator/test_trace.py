import contextlib
import io
import json
import resource

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmfleet.cache.hashing import hash_blocks
from warmfleet.cache.reuse_hints import END_TURN, TOOL_USE, UNFINISHED
from warmfleet.core.errors import ConfigError
from warmfleet.simulator.options import SimulationOptions
from warmfleet.simulator.recorder import TraceWriter
from warmfleet.simulator.replay import replay
from warmfleet.simulator.trace import chain, read_trace

GOOD = {"timestamp": 5000, "input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 2]}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda values: st.lists(values, max_size=4),
    max_leaves=4,
)


def read(*records, **keywords):
    return read_trace(io.BytesIO("\n".join(map(json.dumps, records)).encode()), **keywords)


def plain(trace):
    return [
        (r.arrival_s, r.num_prompt_tokens, r.num_output_tokens, r.hashes.tolist())
        for r in trace.requests
    ]


def test_a_mooncake_trace_is_sorted_and_keeps_only_full_blocks():
    trace = read(GOOD, GOOD | {"timestamp": 3500, "hash_ids": [0, 7, 8], "user": "ignored"})
    assert trace.block_size == 512
    assert [request.arrival_s for request in trace.requests] == [0, 1.5]
    first, second = (request.hashes for request in trace.requests)
    assert (first == second).all(axis=1).tolist() == [True, False]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_trace_saved_on_windows_reads_like_a_clean_one(encoding):
    text = f"\r\n{json.dumps(GOOD)} \r\n\r\n{json.dumps(GOOD | {'input_length': 1100.0})}"
    assert plain(read_trace(io.BytesIO(text.encode(encoding)))) == plain(read(GOOD, GOOD))


def test_a_trace_that_went_through_a_dataframe_reads_like_a_clean_one():
    gaps = dict.fromkeys(["output_hash_ids", "block_size", "version"])
    assert plain(read(json.loads(json.dumps(GOOD), parse_int=float) | gaps)) == plain(read(GOOD))


def test_a_json_array_in_place_of_lines_is_named():
    with pytest.raises(ConfigError, match="is a JSON array"):
        read_trace(io.BytesIO(json.dumps([GOOD], indent=2).encode()))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([GOOD], "not a JSON object"),
        ({"timestamp": 1}, "has no `input_length`"),
        (GOOD | {"timestamp": "noon"}, "`timestamp`"),
        (GOOD | {"timestamp": float("nan")}, "not JSON"),
        (GOOD | {"input_length": 0}, "`input_length`"),
        (GOOD | {"output_length": True}, "`output_length`"),
        (GOOD | {"output_length": 10**12}, "`output_length`"),
        (GOOD | {"hash_ids": [0, 1.5, 2]}, "`hash_ids`"),
        (GOOD | {"hash_ids": [0, 2.0**60, 2]}, "`hash_ids`"),
        (GOOD | {"hash_ids": list(range(69))}, "69 `hash_ids` for 1100 tokens.*--block-size"),
        (GOOD | {"block_size": 16}, "blocks of 16 tokens, not 512"),
        (GOOD | {"version": 2}, "newer warmfleet"),
    ],
)
def test_a_bad_line_is_named(record, message):
    with pytest.raises(ConfigError, match=f"line 2 .*{message}"):
        read(GOOD, record)


def test_an_empty_trace_is_refused():
    with pytest.raises(ConfigError, match="holds no request"):
        read(block_size=16)


@given(st.binary(max_size=40))
def test_no_bytes_crash_the_reader(data):
    with pytest.raises(ConfigError):
        read_trace(io.BytesIO(data))


@given(st.sampled_from([*GOOD, "output_hash_ids", "block_size", "version"]), JSON_VALUES)
def test_any_value_in_any_field_is_refused_or_replays(name, value):
    with contextlib.suppress(ConfigError):
        trace = read(GOOD | {name: value}, GOOD)
        assert 0 <= replay(trace, SimulationOptions(workers=2, num_blocks=8)).hit_rate < 1


@given(*[st.lists(st.sampled_from([0, 1, 2**63, 2**64 - 1]), min_size=5, max_size=5)] * 2)
def test_hashes_are_equal_exactly_along_the_common_prefix(ours, theirs):
    a, b = chain(np.array(ours, np.uint64)), chain(np.array(theirs, np.uint64))
    wanted = np.diag([ours[: i + 1] == theirs[: i + 1] for i in range(5)])
    assert ((a[:, None, 0] == b[None, :, 0]) == wanted).all()


def hashes_of(num_tokens):
    return hash_blocks(bytes(16), np.arange(num_tokens, dtype=np.int32), 16)


def record(path, *requests):
    with contextlib.closing(TraceWriter(path, 16)) as writer:
        for request in requests:
            writer.record(*request)


def test_a_recorded_chat_replays_with_its_answer_reused(tmp_path):
    path, bypassed = tmp_path / "trace.jsonl", (200, 64, 1, hashes_of(0))
    record(path, (100, 100, 1, hashes_of(100)), (7.5, 40, 40, hashes_of(80)), bypassed, bypassed)
    trace = read_trace(path)
    assert trace.block_size == 16
    assert [request.arrival_s for request in trace.requests] == [0, 92.5, 192.5, 192.5]
    # The answer's last token was never written, so its fifth block is not cached.
    assert replay(trace, SimulationOptions(workers=1)).hit_rate == 64 / (100 + 40 + 2 * 64)


def test_the_ids_of_a_known_prompt_cannot_be_worked_out(tmp_path):
    for name in "ab":
        record(tmp_path / name, (0, 64, 0, hashes_of(64)))
    a, b = (json.loads((tmp_path / name).read_text()) for name in "ab")
    assert len({*a["hash_ids"], *b["hash_ids"]}) == 8
    assert a.keys() == {*GOOD, "output_hash_ids", "block_size", "version"}


def test_a_trace_is_never_overwritten(tmp_path):
    path = tmp_path / "trace.jsonl"
    record(path)
    record(path, (0, 64, 0, hashes_of(64)))
    with pytest.raises(ConfigError, match="exists"):
        TraceWriter(path, 16)
    assert len(read_trace(path).requests) == 1
    with pytest.raises(ConfigError, match="Cannot write"):
        TraceWriter(tmp_path / "missing" / "trace.jsonl", 16)


def test_a_full_disk_ends_the_recording_with_whole_lines(tmp_path, caplog):
    path, limits = tmp_path / "trace.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (450, limits[1]))
    try:
        record(path, *[(0, 64, 0, hashes_of(64))] * 10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(read_trace(path).requests) == 2
    assert caplog.text.count("Stopped recording") == 1


def test_a_line_may_say_how_its_turn_ended_and_any_other_stop_says_nothing():
    stops = ["tool_use", "end_turn", "", "max_tokens", None, ["</s>"], 3]
    trace = read(GOOD, *(GOOD | {"stop": stop} for stop in stops))
    assert [r.ending for r in trace.requests] == [UNFINISHED, TOOL_USE, END_TURN, *[UNFINISHED] * 5]
