import math
from dataclasses import fields

import numpy as np
import pytest

from warmfleet import InvalidRequestError, SamplingParams
from warmfleet.api import limits
from warmfleet.api.validation import validate
from warmfleet.wire.markers import Range, field_hints
from warmfleet.wire.sampling import SamplerParams


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("top_p", 1.5, "must be from 0 to 1."),
        ("top_p", math.nan, "must be from 0 to 1."),
        ("temperature", 10**400, "must be from 0 to 1000."),
        ("temperature", True, "must be a number."),
        ("temperature", "1", "must be a number."),
        ("repetition_penalty", 0, "must be from 0.01 to 100."),
        ("n", 0, "must be from 1 to 128."),
        ("n", 1.0, "must be an integer."),
        ("n", np.True_, "must be an integer."),
        ("seed", 2**64, f"must be from {-(2**63)} to {2**64 - 1}."),
        ("logprobs", 6, "must be from 0 to 5."),
        ("echo", 1, "must be true or false."),
        ("echo", None, "must be true or false."),
        ("stop", ["a"] * 65, "has 65 entries; the limit is 64."),
        ("bad_words", "word", "must be a list."),
        ("allowed_token_ids", [], "must not be empty."),
        ("stop_token_ids", [100], "token ids must be from 0 to 99."),
        ("logit_bias", {1: 101}, "must be from -100 to 100."),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_the_field_and_what_it_must_be(name, value, problem):
    with pytest.raises(InvalidRequestError) as caught:
        validate(SamplingParams(**{name: value}), vocab_size=100, max_logprobs=5)
    assert (caught.value.field, caught.value.problem) == (name, problem)


def test_every_number_is_held_to_its_declared_range():
    hints = field_hints(SamplingParams)
    numbers = [name for name, hint in hints.items() if hint.kind in (int, float)]
    assert {"top_p", *(field.name for field in fields(SamplerParams))} <= set(numbers)
    for name in numbers:
        low = hints[name].marker(Range).low
        validate(SamplingParams(**{name: low}))
        with pytest.raises(InvalidRequestError, match=f"{name}: must be from {low} to"):
            validate(SamplingParams(**{name: low - 1}))


def test_values_come_out_in_plain_types():
    given = SamplingParams(
        n=np.int64(2), top_p=np.float32(0.5), temperature=1, echo=np.True_, stop="end"
    )
    valid = validate(given)
    values = [valid.n, valid.top_p, valid.temperature, valid.echo, valid.stop]
    assert values == [2, 0.5, 1.0, True, ("end",)]
    assert list(map(type, values)) == [int, float, float, bool, tuple]
    assert given.stop == "end"


def test_none_means_the_default_of_a_number_that_cannot_be_none():
    valid = validate(SamplingParams(n=None, presence_penalty=None, max_tokens=None))
    assert (valid.n, valid.presence_penalty, valid.max_tokens) == (1, 0, None)


def test_a_retention_that_is_too_long_is_shortened():
    valid = validate(SamplingParams(cache_retention_s=2**70))
    assert valid.cache_retention_s == limits.MAX_RETENTION_S
