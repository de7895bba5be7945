"""The shortcut for a chunk that only adds text writes the bytes that the general way writes."""

import random

import pytest

from warmfleet.api.results import Chunk, ParsedText, ReasoningDelta, TextDelta, Usage
from warmfleet.dialects import ChatTranslation, CompletionTranslation, chat_reply
from warmfleet.dialects.translation import Origin
from warmfleet.wire.cache_report import CacheReport

TEXTS = ["", " word", '"\\\n', "北京🦩", "\u2028", "%b"]
USAGE = {"include_usage": True}


def chunks_of(rng, is_chat):
    for _ in range(40):
        text = rng.choice(TEXTS)
        parts = rng.choice([[], [TextDelta(text + "a")], [ReasoningDelta("b"), TextDelta("c")]])
        parsed = ParsedText(parts) if is_chat and rng.random() < 0.5 else None
        yield Chunk(rng.randrange(2), text, [7] * rng.randrange(1, 3), parsed=parsed)
    yield Chunk(0, "", [], finish_reason="stop")
    yield Chunk(1, "", [], finish_reason="stop", usage=Usage(1, 1, 0), cache_report=CacheReport())


@pytest.mark.parametrize("dialect", [ChatTranslation, CompletionTranslation])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"return_token_ids": True},
        {"stream_options": USAGE},
        {"stream_options": USAGE | {"continuous_usage_stats": True}},
    ],
)
def test_a_stream_is_the_same_without_the_shortcut(dialect, fields, monkeypatch):
    is_chat = dialect is ChatTranslation
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if is_chat else {"prompt": "Hi"}
    monkeypatch.setattr(chat_reply.time, "time", lambda: 0)

    def stream():
        translation = dialect({**prompt, **fields, "stream": True, "n": 2}, Origin("id"))
        translation.begin("model", [[1]], bytes)
        return [translation.events(0, each, False) for each in chunks_of(random.Random(0), is_chat)]

    with_shortcut = stream()
    monkeypatch.setattr(chat_reply.Reply, "plain_event", lambda *_: None)
    assert with_shortcut == stream()
