import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmfleet import InvalidRequestError
from warmfleet.api.checks import JsonReader

TEXT = st.text('"\\[{,.e\u2222\ud800', max_size=6)
JSON = st.recursive(
    st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


def plain_count(value):
    if isinstance(value, int | str):
        return 7 * isinstance(value, str)
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return 7 + max(len(value) - 1, 0) + sum(map(plain_count, parts))


@given(JSON, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_values_count_and_what_strings_hold_does_not(value, encoding):
    data = json.dumps(value, ensure_ascii=False).encode(encoding, "surrogatepass")
    assert JsonReader(plain_count(value)).read("body", data) == value
    with pytest.raises(InvalidRequestError, match="too many JSON values"):
        JsonReader(plain_count(value) - 1).read("body", data)


def test_the_limit_is_on_all_that_one_reader_reads():
    reader = JsonReader(20)
    assert reader.read("first", "[1.5]") == [1.5]
    with pytest.raises(InvalidRequestError, match="second"):
        reader.read("second", "[]")
