"""Gives the workers' arrays of log-probabilities the shape that callers read."""

import asyncio
from collections.abc import Sequence

from warmfleet.core.arrays import Tokens
from warmfleet.frontend.results import Logprob, TokenLogprobs
from warmfleet.frontend.tokenizer import Tokenizer
from warmfleet.messages.generation import Logprobs

_ENTRIES_AT_ONCE = 512  # about a millisecond; other streams get their turn in between


async def describe_output(
    tokenizer: Tokenizer, token_ids: list[int], runs: Sequence[Logprobs]
) -> list[TokenLogprobs]:
    """One entry for each of `token_ids`, which are the tokens at the positions of `runs`."""

    def entry(token_id: int, logprob: float, rank: int | None) -> Logprob:
        text, data = tokenizer.token_text(token_id), tokenizer.token_bytes(token_id)
        return Logprob(logprob, rank, text, data)

    positions: list[TokenLogprobs] = []
    num_entries = 0
    for run in runs:
        for chosen, top_ids, top in zip(run.chosen.tolist(), run.top_ids, run.top, strict=True):
            token_id = token_ids[len(positions)]
            position = {token_id: entry(token_id, chosen, None)}
            best = zip(top_ids.tolist(), top.tolist(), strict=True)
            for rank, (other, logprob) in enumerate(best, start=1):
                position[other] = entry(other, logprob, rank)
            positions.append(position)
            num_entries += len(position)
            if num_entries > _ENTRIES_AT_ONCE:
                num_entries = 0
                await asyncio.sleep(0)
    if len(positions) > 1:  # A reply may have thousands of short choices.
        await asyncio.sleep(0)
    return positions


async def describe_prompt(
    tokenizer: Tokenizer, prompt: Tokens, values: Logprobs | None
) -> list[TokenLogprobs | None]:
    """The first token has no value, since nothing comes before it."""
    runs = [] if values is None else [values]
    return [None, *await describe_output(tokenizer, prompt[1:].tolist(), runs)]
