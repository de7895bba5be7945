import pytest

QUESTION = [{"role": "user", "content": "Hi"}]
MARKED = [{"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {}}]}]
PART = {"type": "input_text", "text": "Hi", "prompt_cache_breakpoint": {"mode": "explicit"}}
BREAKPOINT = [{"role": "user", "content": [PART]}]


@pytest.mark.parametrize(
    ("path", "body", "seconds"),
    [
        ("chat/completions", {"messages": QUESTION, "prompt_cache_retention": "24h"}, 86400),
        ("chat/completions", {"messages": MARKED}, 300),
        ("completions", {"prompt": "Hi", "prompt_cache_retention": "90s"}, 90),
        ("responses", {"input": "Hi", "store": False, "prompt_cache_retention": "24h"}, 86400),
        ("responses", {"input": "Hi", "prompt_cache_retention": "999999999h"}, 86400),
        ("completions", {"prompt": "Hi", "prompt_cache_retention": "9" * 5000 + "s"}, 86400),
        ("completions", {"prompt": "Hi", "cache_retention_s": 10**30}, 86400),
        ("responses", {"input": "Hi", "prompt_cache_options": {"ttl": "12h"}}, 43200),
        ("responses", {"input": "Hi", "prompt_cache_options": {"mode": "explicit"}}, None),
        ("responses", {"input": BREAKPOINT, "prompt_cache_options": {"mode": "explicit"}}, 1800),
        ("chat/completions", {"messages": QUESTION, "prompt_cache_options": {"ttl": "30m"}}, 1800),
        ("messages", {"messages": MARKED, "max_tokens": 9}, 300),
        ("messages", {"messages": QUESTION, "max_tokens": 9}, None),
    ],
)
def test_each_dialect_asks_for_retention_and_says_what_it_got(http, model, path, body, seconds):
    reply = http.post(f"/v1/{path}", json=body).json()
    keep = model.calls[-1].submission.keep
    assert (keep and keep.seconds) == seconds
    assert reply.get("cache_retention_s") == (seconds and 0)  # The scripted model keeps nothing.
    stream = http.post(f"/v1/{path}", json=body | {"stream": True}).text
    assert ('"cache_retention_s":0' in stream) == bool(seconds)
