"""Log-probabilities in the shapes of the completions API, the chat API and vLLM.

A position is left as a function, which `encode` calls when it gets there.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from warmfleet.frontend.results import Logprob, TokenLogprobs
from warmfleet.openai_api.codec import Json

TokenBytes: TypeAlias = Callable[[int], bytes]

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_CONTINUATIONS = bytes(range(0x80, 0xC0))


def _label(data: bytes) -> str:
    """A token's text, or OpenAI's spelling for one that holds part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def spell(token_id: int, position: TokenLogprobs | None, token_bytes: TokenBytes) -> bytes:
    """Only a prompt's first token has no position to read its bytes from."""
    return position[token_id].token_bytes if position else token_bytes(token_id)


def count_chars(data: bytes) -> int:
    """The characters that start in `data`."""
    return len(data.translate(None, _CONTINUATIONS))


def completion_logprobs(
    token_ids: Sequence[int],
    positions: Sequence[TokenLogprobs | None],
    offset: int,
    token_bytes: TokenBytes,
) -> tuple[Json, int]:
    """The tokens' text starts at `offset`. Also returns where it ends."""
    shape: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token, position in zip(token_ids, positions, strict=True):
        data = spell(token, position, token_bytes)
        shape["tokens"].append(_label(data))
        shape["token_logprobs"].append(position and _value(position[token]))
        shape["top_logprobs"].append(position and partial(_by_label, position))
        shape["text_offset"].append(max(offset, 0))
        offset += count_chars(data)
    return shape, offset


def chat_logprobs(
    token_ids: Sequence[int], positions: Sequence[TokenLogprobs], num_alternatives: int
) -> Json:
    def entry(logprob: Logprob) -> Json:
        data = logprob.token_bytes
        return {"token": _label(data), "logprob": _value(logprob), "bytes": list(data)}

    def shape(token: int, position: TokenLogprobs) -> Json:
        best = _best_first(position)[:num_alternatives]
        return entry(position[token]) | {"top_logprobs": list(map(entry, best))}

    def content() -> list[object]:
        """Made for one choice at a time, or the garbage collector would go through them all."""
        return [partial(shape, *pair) for pair in zip(token_ids, positions, strict=True)]

    return {"content": content}


def vllm_prompt_logprobs(positions: Sequence[TokenLogprobs | None]) -> list[object]:
    def entry(item: Logprob) -> Json:
        return {"logprob": _value(item), "rank": item.rank, "decoded_token": item.decoded_token}

    def shape(position: TokenLogprobs) -> Json:
        return {str(token): entry(item) for token, item in position.items()}

    return [partial(shape, position) if position else None for position in positions]


def _value(logprob: Logprob) -> float:
    return max(_FLOOR, logprob.logprob)


def _best_first(position: TokenLogprobs) -> list[Logprob]:
    return sorted(position.values(), key=lambda logprob: logprob.rank or len(position) + 1)


def _by_label(position: TokenLogprobs) -> dict[str, float]:
    labelled: dict[str, float] = {}
    for logprob in _best_first(position):  # of two tokens that read alike, the likelier
        labelled.setdefault(_label(logprob.token_bytes), _value(logprob))
    return labelled
