import json
from dataclasses import asdict, replace

import pytest

from warmfleet.core.spec import FleetSpec, Numerics

OURS = Numerics(("a CPU",), "")
THEIRS = Numerics(("another CPU",), "")
SPEC = FleetSpec("model", "bfloat16", "layout", 16, 1, 64, numerics=OURS)


def test_a_worker_of_another_kind_may_join_and_makes_the_fleet_inexact_for_good():
    other = replace(SPEC, numerics=THEIRS)
    assert SPEC.is_exact and other.is_exact and SPEC.joined_by(SPEC) == SPEC
    assert SPEC.differences(other) == []
    mixed = SPEC.joined_by(other)
    assert mixed == other.joined_by(SPEC) == mixed.joined_by(SPEC)
    assert not mixed.is_exact
    assert mixed.numerics.why_not_exact.endswith("a CPU; another CPU")


def test_one_worker_that_depends_on_the_batch_gives_the_fleet_its_reason():
    other = replace(SPEC, numerics=replace(OURS, batch_dependence="it tunes"))
    assert SPEC.joined_by(other).numerics.why_not_exact == "it tunes"


@pytest.mark.parametrize(
    "change",
    [
        {"model_fingerprint": "other"},
        {"kv_dtype": "bfloat16+fp8"},
        {"tensor_parallel_size": 2},
        {"numerics": THEIRS},
        {"numerics": replace(OURS, batch_dependence="it tunes")},
    ],
)
def test_the_fingerprint_changes_when_the_bits_may(change):
    assert replace(SPEC, **change).system_fingerprint != SPEC.system_fingerprint


def test_the_fingerprint_leaves_out_what_changes_no_bit():
    assert replace(SPEC, block_size=32).system_fingerprint == SPEC.system_fingerprint
    assert SPEC.system_fingerprint.startswith(SPEC.weights_version)


def test_blocks_stay_hits_for_a_worker_that_rounds_otherwise():
    assert replace(SPEC, numerics=THEIRS).digest() == SPEC.digest()


def test_a_spec_comes_back_from_json():
    assert FleetSpec.from_dict(json.loads(json.dumps(asdict(SPEC)))) == SPEC
