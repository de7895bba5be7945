"""Advice for a prompt that must not be compared with others: it reads that prompt alone.

Callers with no key or a shared key, and no salt, share one cache. Each can see how long a prefix
of its prompt was cached, and must learn nothing more. Comparing prompts would tell more: a caller
could send a guess at the middle of a stranger's prompt, and have it confirmed as "seen before".

What is left is the place where the cache stopped matching. If a system message has a time, an id
or a path right there, that value is the likely cause.
"""

import re

from warmfleet.frontend.conversation import content_text
from warmfleet.frontend.request import Chat, Prepared
from warmfleet.frontend.tokenizer import Tokenizer

_VARYING_VALUE = re.compile(
    r"""
      \b\d{1,2}:\d\d(?::\d\d)?                          # a time
    | \b\d{4}[-/]\d\d[-/]\d\d(?:T[\d:]+)?               # a date
    | \b\d{1,2}[./]\d{1,2}[./]\d{4}\b
    | \b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4,12}){4}         # a UUID
    | (?<![0-9a-zA-Z])(?=[a-f]*\d)[0-9a-f]{8,}\b        # a hash or a long number
    | (?<![\w/:<])~?(?:/[\w.@+-]+){2,}                  # a path, but no part of a URL
    | \b[A-Z]:(?:\\[\w.@+-]+)+                          # a path on Windows
    """,
    re.VERBOSE,
)
_MARGIN_TOKENS = 40  # hold the rest of a value that reaches out of the block, such as a UUID
_CONTEXT_CHARS = 16


def message_with_varying_value(
    prepared: Prepared, tokenizer: Tokenizer, start: int, block_size: int
) -> int | None:
    """Finds the system message that has a time, an id or a path in the block from token `start`."""
    chat = prepared.request.prompt
    if not isinstance(chat, Chat) or prepared.request.params.truncate_prompt_tokens:
        return None
    end = start + block_size
    before = tokenizer.decode(prepared.tokens[max(start - _MARGIN_TOKENS, 0) : start])
    block = tokenizer.decode(prepared.tokens[start:end])
    after = tokenizer.decode(prepared.tokens[end : end + _MARGIN_TOKENS])

    window = before + block + after
    for value in _VARYING_VALUE.finditer(window):
        if value.end() <= len(before) or value.start() >= len(before) + len(block):
            continue
        for index, message in enumerate(chat.messages):
            is_system = message["role"] in ("system", "developer")
            content = content_text(message.get("content") or "") if is_system else ""
            # A user's question may quote the value. Only the message itself also has the text that
            # is on one side of it.
            with_before = window[max(value.start() - _CONTEXT_CHARS, 0) : value.end()]
            with_after = window[value.start() : value.end() + _CONTEXT_CHARS]
            if with_before in content or with_after in content:
                return index
    return None
