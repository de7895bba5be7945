import random
from dataclasses import replace

import pytest

from support.timelines import plain_marks
from warmfleet.wire.placement import Attempt, PlacementReason
from warmfleet.wire.timeline import Marks

LOST = "its worker was lost"


def outline(marks):
    return [(phase.name, round(phase.duration_s, 6), phase.worker) for phase in marks.phases()]


def test_a_request_is_cut_at_its_marks():
    marks = plain_marks()
    assert outline(marks) == [
        ("gateway_queue", 0.01, None),
        ("tokenize", 0.02, None),
        ("placement", 0.01, 1),
        ("worker_queue", 0.1, 1),
        ("fetch_peer", 0.05, 1),
        ("prefill", 0.31, 1),
        ("decode", 2.0, 1),
    ]
    assert marks.phases()[2].detail == PlacementReason.PULL.description


def test_a_failover_while_decoding_goes_on_decoding_on_the_next_worker():
    first = Attempt(1, PlacementReason.PULL, 100.03, 100.04, lost_s=101.0, cause=LOST)
    marks = replace(plain_marks(), attempts=[first, Attempt(0, PlacementReason.NEW, 101.2, 101.3)])
    assert outline(marks)[-4:] == [
        ("decode", 0.5, 1),
        ("failover", 0.2, 1),
        ("placement", 0.1, 0),
        ("decode", 1.2, 0),
    ]
    fields = marks.log_fields()
    assert (fields["timeline"]["decode"], fields["placement"]) == (1.7, "new")
    assert fields["failovers"] == 1


def test_time_on_a_worker_that_was_lost_before_it_answered_counts_as_the_failover():
    first = Attempt(1, PlacementReason.PULL, 100.03, 100.04, lost_s=100.2, cause=LOST)
    marks = replace(plain_marks(), attempts=[first, Attempt(0, PlacementReason.NEW, 100.2, 100.25)])
    assert outline(marks)[3:6] == [
        ("failover", 0.16, 1),
        ("placement", 0.05, 0),
        ("worker_queue", 0.1, 0),
    ]
    assert marks.phases()[3].detail == LOST


def test_a_request_that_no_worker_answered_was_waiting():
    marks = replace(plain_marks(), started_s=None, first_token_s=None)
    assert outline(marks)[2:] == [("placement", 0.01, 1), ("waiting", 2.46, 1)]


def test_a_request_that_generates_nothing_ends_with_its_prefill():
    marks = replace(plain_marks(), attempts=(), first_token_s=None, fetch_s={})
    names = [phase.name for phase in marks.phases()]
    assert names == ["gateway_queue", "tokenize", "worker_queue", "prefill"]


@pytest.mark.parametrize("seed", range(3))
def test_phases_cover_any_request_with_no_gap_and_no_overlap(seed):
    rng = random.Random(seed)
    for _ in range(200):
        moments = sorted(rng.uniform(0, 10) for _ in range(3 + 3 * rng.randrange(4)))
        attempts = [
            Attempt(
                0, PlacementReason.NEW, *moments[at : at + 2], rng.choice([None, moments[at + 2]])
            )
            for at in range(3, len(moments), 3)
        ]
        started_s, first_token_s = sorted(rng.uniform(moments[2], 11) for _ in range(2))
        marks = Marks(
            *moments[:3],
            *rng.choice([(None, None), (started_s, None), (started_s, first_token_s)]),
            ended_s=11.0,
            queued_s=rng.uniform(0, 20),  # A worker's clock may disagree with the gateway's.
            fetch_s={"disk": rng.uniform(0, 20)},
            attempts=attempts,
        )
        at_s = 0.0
        for phase in marks.phases():
            assert phase.duration_s >= 0 and phase.start_s == pytest.approx(at_s)
            at_s += phase.duration_s
        assert at_s == pytest.approx(marks.ended_s - marks.arrived_s)
