import gc
import pickle
import random
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from support import misses
from support.misses import INNOCENT, MISTAKES, Sender, Writer, judge
from warmfleet.advice.runs import cut
from warmfleet.advice.table import PromptTable, answer_note
from warmfleet.wire.advice import PromptNote

ROOT = bytes(range(16))


@pytest.fixture
def w():
    return Writer(random.Random(0))


def tokens_of(length, seed):
    return np.random.default_rng(seed).integers(0, 49152, length, np.int32)


def note_of(key, *pieces, num_known=0):
    return PromptNote(key, ROOT, np.concatenate(pieces), bytes, num_known)


def test_generated_mistakes_get_the_right_part_and_kind(preparer):
    scores = judge(preparer, MISTAKES, range(6))
    total = sum(scores.values(), Counter())
    assert total["right kind"] >= 0.95 * total["cases"], scores
    assert all(score["right part"] >= 5 for score in scores.values()), scores


def test_generated_prompts_that_are_only_new_get_no_advice(preparer):
    scores = judge(preparer, INNOCENT, range(12))
    total = sum(scores.values(), Counter())
    assert total["advice"] < 0.01 * total["cases"], scores


@pytest.mark.parametrize("seed", range(20))
def test_the_place_and_the_loss_are_close_to_those_of_the_edit(seed):
    rng, table = random.Random(seed), PromptTable(2**20)
    head, old, new, rest = (tokens_of(rng.randint(100, 250), (seed, i)) for i in range(4))
    kind, old, new = rng.choice(
        [("changed", old, new), ("inserted", old[:0], new), ("removed", old, new[:0])]
    )
    assert table.add(note_of(1, head, old, rest)) is None
    advice = table.add(note_of(2, head, new, rest, num_known=len(head) // 16 * 16))
    assert advice.where == "prompt" and advice.kind in (kind, "changed")
    assert len(head) - 48 <= advice.token <= len(head)
    assert len(rest) - 64 <= advice.lost_tokens <= len(rest)


def test_runs_depend_on_the_text_and_not_on_where_it_stands():
    text = tokens_of(1000, 0)
    runs = cut(text, ROOT).digests.tolist()
    for shift in range(1, 20):
        moved = cut(np.concatenate([tokens_of(shift, shift), text]), ROOT).digests.tolist()
        assert moved[2 - len(runs) :] == runs[2:]
    assert not set(cut(text, ROOT[::-1]).digests.tolist()) & set(runs)


@pytest.mark.parametrize("other", [{"tenant": "b"}, {"salt": "b"}])
def test_nothing_is_said_across_tenants_or_salts(preparer, w, other):
    sender, (first, second, third) = Sender(preparer), misses.stamp_in_system_prompt(w).prompts
    assert sender.send(first) is None
    assert sender.send(second, **other) is None
    assert sender.send(third).where == "messages[0]"


def test_it_keeps_neither_text_nor_tokens(preparer, w):
    sender, chats = Sender(preparer), misses.reordered_tools(w).prompts
    answer = w.text(4, 4)
    assert [bool(sender.send(chat, answer)) for chat in chats] == [False, True]
    sender.table._latest = None  # Only numbers of prompts, and slow to search.
    kept = pickle.dumps(sender.table)
    tool = chats[0].tools[0]["function"]
    for text in (answer, chats[0].messages[0]["content"], tool["description"]):
        tokens = preparer.tokenizer.encode(text, False)
        assert not any(text[i : i + 12].encode() in kept for i in range(len(text) - 12))
        assert not any(tokens[i : i + 3].tobytes() in kept for i in range(len(tokens) - 3))


@pytest.mark.parametrize("length", [1, 3000])
def test_its_memory_is_bounded_and_the_latest_prompts_stay(length):
    limit = 2**17
    tracemalloc.start()
    try:
        table = PromptTable(limit)
        for key in range(200):
            note = replace(note_of(key, tokens_of(length, key)), root=key.to_bytes(8) * 2)
            table.add(note)
            table.add(answer_note(key, note.tokens, range(40)))
        assert table.add(note_of(200, tokens_of(500, 0))) is None
        assert table.add(note_of(201, tokens_of(9, 1), tokens_of(500, 0))).lost_tokens > 450
        gc.collect()
        with_table, _ = tracemalloc.get_traced_memory()
        del table
        gc.collect()
        used = with_table - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert limit / 2 < used <= limit


def test_a_prompt_larger_than_the_table_is_not_kept():
    table = PromptTable(2**14)
    table.add(note_of(1, tokens_of(50_000, 0)))
    assert table.num_bytes <= 2**14


def test_causes_are_ranked_by_their_loss_and_outlast_a_reset(preparer, w):
    sender = Sender(preparer)
    given = [
        advice
        for case in (misses.sorted_keys_of_tools(w), misses.stamp_in_system_prompt(w))
        for advice in map(sender.send, case.prompts)
        if advice
    ]
    sender.table.forget()
    assert sender.send(misses.stamp_in_system_prompt(Writer(random.Random(0))).prompts[0]) is None
    ranked = sender.table.ranking.causes()
    assert {(c.cause, c.part, c.requests, c.lost_tokens) for c in ranked} == {
        ("key_order", "tools", 1, given[0].lost_tokens),
        ("changed", "messages[0]", 2, given[1].lost_tokens + given[2].lost_tokens),
    }
    assert ranked[0].lost_tokens >= ranked[1].lost_tokens


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ({"content": [{"type": "text", "text": "Hi"}, "there"]}, {}),
        ({"role": "assistant", "content": None, "refusal": "No."}, {}),
        ({"role": "critic", "content": "[" * 5000}, {}),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}, {}),
        ({"content": ""}, {"tools": [{"function": "f", "n": 2**70}], "tool_choice": None}),
        ({"content": ""}, {"documents": [{}, {"text": "\u00e9"}]}),
    ],
)
def test_odd_chats_are_explained_too(preparer, w, message, settings):
    sender, rules = Sender(preparer), w.text(10, 10)
    w.template = "{% for m in messages %}{{ m.content[:2000] }}|{% endfor %}{{ tools, documents }}"
    for stamp in ("09:00", "17:31"):
        system = {"role": "system", "content": f"{stamp} {rules}"}
        advice = sender.send(w.chat(system, {"role": "user"} | message, **settings))
    assert (advice.where, advice.kind) == ("messages[0]", "changed")
