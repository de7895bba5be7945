"""A history that is already in order is passed on without being taken apart."""

import itertools

from warmfleet.chat import pairing


def asks(*ids):
    calls = [{"id": each, "function": {"name": "read"}} for each in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def answers(call_id):
    return {"role": "tool", "content": "", "tool_call_id": call_id}


MESSAGES = [
    {"role": "user", "content": ""},
    {"role": "assistant", "content": ""},
    *(asks(*ids) for ids in (["a"], ["a", "b"], ["a", "a"], [None], [1])),
    *map(answers, ("a", "b", None, 1.0)),
]


def test_the_shortcut_is_taken_only_where_reordering_would_change_nothing():
    num_taken = 0
    for chosen in itertools.product(MESSAGES, repeat=4):
        history = [each | {"content": str(place)} for place, each in enumerate(chosen)]
        if pairing._is_paired(history):
            num_taken += any(each["role"] == "tool" for each in history)
            assert repr(pairing._reordered(history)) == repr(history)
    assert num_taken
