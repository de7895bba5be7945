"""Reckons what a reply costs a gateway, in bytes. The memory that it takes is a few times that."""

from warmfleet.frontend.request import Prepared
from warmfleet.frontend.tokenizer import Tokenizer
from warmfleet.messages.generation import Logprobs

TOKEN_BYTES = 16
TEXT_BYTES = 4  # for each byte of text
_LOGPROB_BYTES = 64


def prompt_size(prepared: Prepared) -> int:
    """What is known before the request runs."""
    per_token = TOKEN_BYTES
    if (num_alternatives := prepared.sampling.prompt_logprobs) is not None:
        per_token += _position_size(num_alternatives)
    echoes = prepared.n * TEXT_BYTES * len(prepared.text.echo.encode())
    return prompt_copies(prepared) * len(prepared.tokens) * per_token + echoes


def prompt_copies(prepared: Prepared) -> int:
    return prepared.n if prepared.request.repeats_prompt else 1


def position_size(tokenizer: Tokenizer, logprobs: Logprobs) -> int:
    """Of an output token, whose values come in arrays of their own."""
    return _position_size(logprobs.top_ids.size + 1) + alternatives_size(tokenizer, logprobs)


def alternatives_size(tokenizer: Tokenizer, logprobs: Logprobs) -> int:
    spelled = map(tokenizer.token_bytes, logprobs.top_ids.ravel().tolist())
    return TEXT_BYTES * sum(map(len, spelled))


def _position_size(num_alternatives: int) -> int:
    return _LOGPROB_BYTES * (num_alternatives + 2)  # with the token itself, and what holds them
