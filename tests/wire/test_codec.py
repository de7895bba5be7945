"""Values come out of the internal messages as they went in."""

import dataclasses

import numpy as np
import pytest

from warmfleet.cache.events import CacheEvents
from warmfleet.proto import internal_pb2 as pb
from warmfleet.wire import generation as g
from warmfleet.wire import placement as p
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.codec import decode, encode
from warmfleet.wire.reports import EngineNews, WorkerReport, WorkerStats

HASHES = np.array([[1, 2**64 - 1], [3, 4]], np.uint64)
INTS = np.array([5, 6], np.int32)
MEMBER = p.Member(3, 2**40, "[::1]:9")
HINT = p.CacheHint(1, 2, p.PullSource("127.0.0.1:9", 2, 0.5))
REPORT = CacheReport(*range(1, 9))
KEY = 2**63 - 1
FULL = g.Sampling(
    max_tokens=9,
    seed=2**64 - 1,
    temperature=0.7,
    top_k=5,
    top_p=0.9,
    min_p=0.1,
    min_tokens=2,
    stop_token_ids=(1, 2),
    presence_penalty=0.1,
    frequency_penalty=0.2,
    repetition_penalty=1.3,
    logit_bias=((4, -1.5), (9, -np.inf)),
    logprobs=0,
    prompt_logprobs=3,
    grammar="",
    allowed_token_ids=(3, 4),
    bad_words=((1,), (2, 3)),
    bad_openings=((4,), (5, 6)),
    thinking_budget=g.ThinkingBudget(0, "", "</think>", (5, 6)),
)
STATS = WorkerStats(*range(1, 15), (1,) * 9, *range(16, 21), REPORT, 22)
NEWS = EngineNews(STATS, CacheEvents(HASHES, np.array([0, 3], np.uint8)), True, 0, (KEY,), (1,))


def logprobs(width):
    top = np.full((2, width), -1.5, np.float32)
    return g.Logprobs(np.array([-1, -2], np.float32), np.ones((2, width), np.int32), top)


STEP = g.StepOutput(
    (g.Start(KEY, REPORT, 0.5, 1.5, logprobs(0)), g.Start(1, REPORT, 0, 0)),
    np.array([KEY, 1], np.int64),
    INTS,
    INTS,
    {1: logprobs(3)},
    (g.End(KEY, 5, g.EndReason.LENGTH),),
    (g.Failure(1, "bad", "prompt"), g.Failure(2, "lost")),
)
SUBMISSION = g.Submission(
    KEY, "é", INTS, b"root", HASHES, FULL, (g.Choice(2, (7, 8)),), g.Priority.BATCH, 4, HINT
)


def over_the_wire(message_type, value):
    data = encode(message_type, value).SerializeToString()
    return decode(type(value), message_type.FromString(data))


@pytest.mark.parametrize(
    ("message_type", "value"),
    [
        (pb.Submission, SUBMISSION),
        (pb.Submission, dataclasses.replace(SUBMISSION, keep=g.Keep(0), priority_value=-3)),
        (pb.Submission, g.Submission(0, "", INTS, b"", HASHES[:0], g.Sampling(0))),
        (pb.Submission, dataclasses.replace(SUBMISSION, pooling=g.Pooling())),
        (pb.Submission, dataclasses.replace(SUBMISSION, images=(g.ImageSpan(1, 6, b"d", (2, 3)),))),
        (pb.Step, STEP),
        (pb.Start, g.Start(1, REPORT, 0, 0, pooled=np.array([0.5, -1], np.float32))),
        (pb.ReportRequest, WorkerReport(MEMBER, 7, NEWS, True, 0.25)),
        (pb.ReportRequest, WorkerReport(MEMBER, 8, EngineNews(WorkerStats()))),
    ],
)
def test_a_value_survives_the_wire(message_type, value):
    decoded = over_the_wire(message_type, value)
    np.testing.assert_equal(dataclasses.asdict(decoded), dataclasses.asdict(value))


def test_values_come_back_in_their_own_types():
    decoded = over_the_wire(pb.Submission, SUBMISSION)
    assert decoded.sampling == FULL and type(decoded.sampling.min_tokens) is int
    assert decoded.priority is g.Priority.BATCH
    assert decoded.prompt.flags.writeable and decoded.hashes.flags.writeable


def test_the_scores_of_a_prompt_of_one_token_keep_their_width():
    empty = g.Logprobs(*(each[:0] for each in dataclasses.astuple(logprobs(3))))
    assert over_the_wire(pb.Logprobs, empty).top_ids.shape == (0, 3)


def test_a_salt_is_not_sent_to_a_worker():
    salted = dataclasses.replace(SUBMISSION, salt="secret")
    assert b"secret" not in encode(pb.Submission, salted).SerializeToString()


def test_an_images_file_is_not_sent_with_its_submission():
    submission = dataclasses.replace(SUBMISSION, images=(g.ImageSpan(0, 1, b"d", file=b"pixels"),))
    assert b"pixels" not in encode(pb.Submission, submission).SerializeToString()


def test_a_new_number_of_the_sampler_needs_no_line_in_the_internal_proto():
    @dataclasses.dataclass(kw_only=True)
    class Extended(g.Sampling):
        top_a: float = 0.0
        is_plain: bool = True

    sampling = Extended(9, top_a=0.25, is_plain=False)
    assert over_the_wire(pb.Sampling, sampling) == sampling


def test_a_field_that_the_message_lacks_is_an_error():
    @dataclasses.dataclass(frozen=True)
    class Extended(g.Keep):
        weight: float = 0.0

    with pytest.raises(TypeError, match="Keep needs a field 'weight'"):
        encode(pb.Keep, Extended(1))


def test_questions_share_a_message():
    requests = [
        p.PlaceRequest(KEY, HASHES, 40, 9, 2, (1, 5), 0, "digest"),
        p.PlaceRequest(1, HASHES[:0], 3, 1, 1, (1, 5), None, "digest"),
        p.PlaceRequest(2, HASHES[1:], 20, 0, 1, (1, 5), 7, "digest", 9, 0.5, True, False, True),
    ]
    decoded = over_the_wire(pb.Questions, p.Questions.of(requests))
    for found, request in zip(decoded.requests(), requests, strict=True):
        np.testing.assert_equal(dataclasses.asdict(found), dataclasses.asdict(request))


def test_an_answer_names_a_worker_and_its_lender_or_nobody():
    rows = [(KEY, 3, 1, 1, 2, 0, 0, 2, 0.5, 0), (1, p.NOBODY, 0, 0, 0, 0, p.NOBODY, 0, 0, 0)]
    answers = p.Answers(np.array(rows, p.ANSWER), {3: MEMBER, 0: p.Member(0, 1, "127.0.0.1:9")})
    decoded = over_the_wire(pb.Answers, answers)
    assert dict(decoded.placements()) == {KEY: p.Placement(MEMBER, HINT, True), 1: None}
