"""What a job makes of each line."""

import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.batches import choices, questions
from support.bodies import ANYTHING, bodies
from support.reference import assert_greedy
from warmfleet.batch.plan import Plan
from warmfleet.batch.records import error_record, read_records
from warmfleet.core.errors import ConfigError
from warmfleet.core.textfile import read_lines

MESSAGES = [{"role": "user", "content": "Grüezi\u2028mitenand"}]


def wrapped(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "tiny", **body}}


ENTRIES = [
    wrapped("chat", "/v1/chat/completions", messages=MESSAGES),
    wrapped("text", "/v1/completions", prompt=["One", "Two"], max_tokens=2, return_token_ids=True),
    {"messages": MESSAGES},
    {"id": 7, "prompt": "Three"},
]
CLEAN = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in ENTRIES)


def test_openai_s_lines_and_plain_ones_get_openai_s_records(job, tiny_model, capsys):
    chat, text, plain, numbered = records = job.write(ENTRIES).run()
    assert [record["custom_id"] for record in records] == ["chat", "text", "row-3", 7]
    assert {(r["error"], r["response"]["status_code"]) for r in records} == {(None, 200)}
    assert chat["response"]["body"]["choices"] == plain["response"]["body"]["choices"]
    assert chat["response"]["body"]["object"] == "chat.completion"
    assert numbered["response"]["body"]["usage"]["completion_tokens"] == 3
    for choice in choices([text])["text"]:
        assert len(choice["token_ids"]) == 2
        assert_greedy(tiny_model, choice["prompt_token_ids"], choice["token_ids"])
    assert "4 lines: 4 answered, 0 with errors" in capsys.readouterr().out


def test_a_running_fleet_answers_a_line_as_it_does_over_http(job, gateway):
    body = {"prompt": "🍕 is", "echo": True, "logprobs": 1, "max_tokens": 2, "temperature": 0}
    [[choice]] = choices(job.write([body]).run()).values()
    [online] = gateway.client().post("/completions", body=body, cast_to=object)["choices"]
    assert choice == online
    assert [record.priority.name for record in gateway.records[-2:]] == ["BATCH", "ONLINE"]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        ("\n" + CLEAN.replace("\n", "\n \n")).encode(),
        CLEAN.rstrip("\n").encode(),
        gzip.compress(CLEAN.encode()),
    ],
    ids=["bom", "utf-16", "crlf", "blank-lines", "no-last-newline", "gzip"],
)
def test_a_file_as_people_save_it_is_the_clean_file(job, data):
    job.input.write_bytes(CLEAN.encode())
    clean = job.run()
    job.input = job.input.with_suffix(".gz" if data.startswith(b"\x1f") else ".txt")
    job.input.write_bytes(data)
    assert job.run() == clean  # even to a resumed job
    assert choices(job.run(overwrite=True)) == choices(clean)


def test_a_file_that_went_through_a_dataframe_is_the_clean_file(job):
    entries = [*ENTRIES, {"custom_id": "ids", "prompt": [5, 6], "max_tokens": 1, "n": 2, "seed": 0}]
    clean = choices(job.write(entries).run())
    columns = dict.fromkeys(["temperature", *(name for entry in entries for name in entry)])
    floats = json.loads(json.dumps(entries), parse_int=float)
    assert choices(job.write(columns | entry for entry in floats).run(overwrite=True)) == clean


def test_a_number_that_is_not_surely_whole_is_refused(job):
    job.write([{"prompt": "Hi", "max_tokens": 2.5}, {"prompt": "Hi", "seed": 2.0**53}, *ENTRIES])
    assert [r["error"]["param"] for r in job.run() if r["error"]] == ["max_tokens", "seed"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(ENTRIES, indent=2), "is a JSON array"),
        (json.dumps(ENTRIES), "is a JSON array"),
        ("[" + CLEAN.strip().replace("\n", ",\n") + "]", "is a JSON array"),
        ("\n".join(json.dumps(entry, indent=2) for entry in ENTRIES), "spreads an object"),
    ],
    ids=["indented", "one-line", "commas", "objects"],
)
def test_plain_json_in_place_of_lines_gets_one_message(job, text, cause):
    with pytest.raises(ConfigError, match=rf"in\.jsonl {cause}.* one JSON object on each line"):
        job.write([text]).run()
    assert not job.output.exists()


def test_an_array_on_the_first_of_many_lines_is_one_bad_line(job):
    assert list(choices(job.write([MESSAGES, *questions(1)]).run())) == ["q0"]


def test_a_bad_line_gets_an_error_record_and_the_others_run(job, capsys):
    job.write(
        [
            {"custom_id": "a", "prompt": "Fine"},
            "",
            '{"prompt": "cut off',
            {"custom_id": "a", "prompt": "Again"},
            {"custom_id": "b", "prompt": "Hi", "stream": True},
            {"custom_id": "c", "prompt": ["Hi", [10**6]]},
            wrapped("d", "/v1/embeddings", input="Hi"),
            {"custom_id": "e", "prompt": "Hi", "model": "gpt-4o"},
            {"custom_id": "f", "text": "Hi"},
            {"custom_id": "g", "prompt": "Hi", "\x1b[2J": 1},
            {"custom_id": "h", "prompt": "Fine too"},
        ]
    )
    job.input.write_bytes(job.input.read_bytes() + b'{"prompt": "caf\xe9"}\n')
    records = job.run()
    assert list(choices(records)) == ["a", "h"]
    errors = [
        (r["custom_id"], r["error"]["line"], r["error"]["param"]) for r in records if r["error"]
    ]
    assert errors == [
        (None, 3, None),
        (None, 4, "custom_id"),
        ("b", 5, "stream"),
        ("c", 6, "prompt"),
        ("d", 7, "request"),
        ("e", 8, "model"),
        ("f", 9, None),
        ("g", 10, "\x1b[2J"),
        (None, 12, None),
    ]
    summary = capsys.readouterr().out
    assert "11 lines: 2 answered, 9 with errors" in summary
    assert "Line 3 is not valid JSON" in summary
    assert "Line 4: custom_id: 'a' repeats that of line 1." in summary


def test_the_summary_sends_no_control_character_to_the_terminal(job, capsys):
    job.write([{"prompt": "Hi", "\x1b[2J": 1}, *questions(1)]).run()
    assert "Line 1: \\x1b[2J" in capsys.readouterr().out


def test_served_model_name_takes_lines_that_name_another_model(job):
    job.write([{"prompt": "Hi", "model": "gpt-4o"}])
    with pytest.raises(ConfigError, match="No line was good"):
        job.run()
    assert "--served-model-name" in job.records()[0]["error"]["message"]
    [record] = job.run(served_model_name="gpt-4o")
    assert record["response"]["body"]["model"] == "tiny"


def test_a_job_fails_only_past_max_errors_and_can_then_go_on(job):
    job.write([{"prompt": ""}, {"prompt": ""}, *questions(20)])
    with pytest.raises(ConfigError, match="--max-errors 1"):
        job.run(max_errors=1, max_concurrency=1)
    assert len(job.records()) == 2
    assert len(choices(job.run(max_errors=2))) == 20


def test_a_file_with_no_good_line_fails_before_any_model_is_loaded(job):
    with pytest.raises(ConfigError, match="No line was good"):
        job.write(["prompt,answer", "Hi,Ho"]).run(address=None, model="/no/such/model")
    assert [record["error"]["line"] for record in job.records()] == [1, 2]


@pytest.mark.parametrize(("data", "problem"), [(None, "no such file"), (b"\r\n", "has no lines")])
def test_a_missing_or_empty_input_leaves_no_output(job, data, problem):
    if data:
        job.input.write_bytes(data)
    with pytest.raises(ConfigError, match=problem):
        job.run()
    assert not job.output.exists()


_WRAPPED = st.fixed_dictionaries(
    {"body": bodies() | ANYTHING},
    optional={
        "custom_id": ANYTHING,
        "url": st.just("/v1/completions") | ANYTHING,
        "method": ANYTHING,
    },
)
_LINES = (bodies() | _WRAPPED | ANYTHING).map(json.dumps).map(str.encode) | st.binary(max_size=20)


@settings(max_examples=200)
@given(st.lists(_LINES, max_size=4).map(b"\n".join))
def test_every_line_of_any_file_is_a_call_or_an_error_record(data):
    with Plan({}) as plan:
        plan.read(read_lines(io.BytesIO(data)))
        errors = [error_record(place, error) for place, error in plan.bad_lines()]
        rows = [item.place.row for item in plan.items()] + [record.row for record in errors]
    assert sorted(rows) == list(range(1, plan.num_rows + 1))
    assert list(read_records([record.data for record in errors], "out")) == errors
