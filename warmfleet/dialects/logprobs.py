"""Writes log-probabilities in the shapes of the completions API, the chat API and vLLM.

A position's alternatives are left as a function, which `json_body.encode` calls when it gets
there. So those of a long answer are never all in memory at once.
"""

from collections.abc import Sequence
from functools import partial

from warmfleet.api.results import Logprob, TokenLogprobs
from warmfleet.dialects.json_body import Json
from warmfleet.dialects.translation import TokenBytes

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_UTF8_CONTINUATIONS = bytes(range(0x80, 0xC0))


def for_completion(
    token_ids: Sequence[int],
    positions: Sequence[TokenLogprobs | None],
    offset: int,
    token_bytes: TokenBytes,
) -> tuple[Json, int]:
    """Returns a completion's `logprobs` for text that starts at `offset`, and where it ends."""
    shape: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token_id, position in zip(token_ids, positions, strict=True):
        data = _bytes_of(token_id, position, token_bytes)
        shape["tokens"].append(_label(data))
        shape["token_logprobs"].append(_value(position[token_id]) if position else None)
        shape["top_logprobs"].append(partial(_by_label, position) if position else None)
        shape["text_offset"].append(max(offset, 0))
        offset += _num_chars(data)
    return shape, offset


def for_chat(
    token_ids: Sequence[int], positions: Sequence[TokenLogprobs], num_alternatives: int
) -> Json:
    """Returns the `logprobs` of a chat's choice."""

    def entry(logprob: Logprob) -> Json:
        data = logprob.token_bytes
        return {"token": _label(data), "logprob": _value(logprob), "bytes": list(data)}

    def shape(token_id: int, position: TokenLogprobs) -> Json:
        best = _best_first(position)[:num_alternatives]
        return entry(position[token_id]) | {"top_logprobs": list(map(entry, best))}

    # This is made for one choice at a time, or the garbage collector would go through them all.
    def content() -> list[object]:
        return [partial(shape, *pair) for pair in zip(token_ids, positions, strict=True)]

    return {"content": content}


def for_prompt(positions: Sequence[TokenLogprobs | None]) -> list[object]:
    """Returns vLLM's `prompt_logprobs`."""

    def entry(item: Logprob) -> Json:
        return {"logprob": _value(item), "rank": item.rank, "decoded_token": item.decoded_token}

    def shape(position: TokenLogprobs) -> Json:
        return {str(token_id): entry(item) for token_id, item in position.items()}

    return [partial(shape, position) if position else None for position in positions]


def count_chars(
    token_ids: Sequence[int], positions: Sequence[TokenLogprobs | None], token_bytes: TokenBytes
) -> int:
    """Counts the characters that the first `len(positions)` tokens spell."""
    pairs = zip(token_ids, positions, strict=False)
    spelled = b"".join(_bytes_of(token_id, position, token_bytes) for token_id, position in pairs)
    return _num_chars(spelled)


def _bytes_of(token_id: int, position: TokenLogprobs | None, token_bytes: TokenBytes) -> bytes:
    """Returns a token's bytes. Only a prompt's first token has no position to read them from."""
    return position[token_id].token_bytes if position else token_bytes(token_id)


def _num_chars(data: bytes) -> int:
    """Counts the characters that start in `data`."""
    return len(data.translate(None, _UTF8_CONTINUATIONS))


def _label(data: bytes) -> str:
    """Returns a token's text, or OpenAI's spelling for one that holds part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _value(logprob: Logprob) -> float:
    return max(_FLOOR, logprob.logprob)


def _best_first(position: TokenLogprobs) -> list[Logprob]:
    last_rank = len(position) + 1  # for a token that has no rank
    return sorted(position.values(), key=lambda logprob: logprob.rank or last_rank)


def _by_label(position: TokenLogprobs) -> dict[str, float]:
    """Returns the alternatives by their text. Of two that read alike, the likelier is kept."""
    labelled: dict[str, float] = {}
    for logprob in _best_first(position):
        labelled.setdefault(_label(logprob.token_bytes), _value(logprob))
    return labelled
