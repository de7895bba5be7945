"""Values come out of the internal messages as they went in."""

import dataclasses

import numpy as np
import pytest

from warmfleet.cache.events import CacheEvents
from warmfleet.wire import control_codec as control
from warmfleet.wire import generation as g
from warmfleet.wire import generation_codec as generation
from warmfleet.wire import placement as p
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.reports import EngineNews, WorkerReport, WorkerStats

HASHES = np.array([[1, 2**64 - 1], [3, 4]], np.uint64)
INTS = np.array([5, 6], np.int32)
MEMBER = p.Member(3, 2**40, "[::1]:9")
HINT = p.CacheHint(1, 2, p.PullSource("127.0.0.1:9", 2, 0.5))
REPORT = CacheReport(*range(1, 9))
KEY = 2**63 - 1
FULL = g.Sampling(9, 2**64 - 1, 0.7, 5, 0.9, 0.1, 2, (1, 2), 0.1, 0.2, 1.3, ((4, -1.5),), 0, 3, "")
FULL = dataclasses.replace(
    FULL,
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


@pytest.mark.parametrize(
    ("module", "kind", "value"),
    [
        (generation, "submission", SUBMISSION),
        (generation, "submission", g.Submission(0, "", INTS, b"", HASHES[:0], g.Sampling(0))),
        (generation, "step", STEP),
        (control, "report", WorkerReport(MEMBER, 7, NEWS, True, 0.25)),
        (control, "report", WorkerReport(MEMBER, 8, EngineNews(WorkerStats()))),
    ],
)
def test_a_value_survives_the_wire(module, kind, value):
    message = getattr(module, f"encode_{kind}")(value)
    decoded = getattr(module, f"decode_{kind}")(message.FromString(message.SerializeToString()))
    np.testing.assert_equal(dataclasses.asdict(decoded), dataclasses.asdict(value))


def test_questions_share_a_message():
    requests = [
        p.PlaceRequest(KEY, HASHES, 40, 9, 2, (1, 5), 0, "digest"),
        p.PlaceRequest(1, HASHES[:0], 3, 1, 1, (1, 5), None, "digest"),
        p.PlaceRequest(2, HASHES[1:], 20, 0, 1, (1, 5), 7, "digest"),
    ]
    decoded = control.decode_questions(control.encode_questions(p.Questions.of(requests)))
    for found, request in zip(decoded.requests(), requests, strict=True):
        np.testing.assert_equal(dataclasses.asdict(found), dataclasses.asdict(request))


def test_an_answer_names_a_worker_and_its_lender_or_nobody():
    rows = [(KEY, 3, 1, 1, 2, 0, 0, 2, 0.5), (1, p.NOBODY, 0, 0, 0, 0, p.NOBODY, 0, 0)]
    answers = p.Answers(np.array(rows, p.ANSWER), {3: MEMBER, 0: p.Member(0, 1, "127.0.0.1:9")})
    decoded = control.decode_answers(control.encode_answers(answers))
    assert dict(decoded.placements()) == {KEY: p.Placement(MEMBER, HINT, True), 1: None}
