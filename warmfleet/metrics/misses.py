"""The series of cache advice. A fleet has one ranking, so every gateway shows the same."""

from collections.abc import Sequence
from itertools import product
from typing import get_args

from warmfleet.messages.advice import Cause, MissCause, PromptPart
from warmfleet.metrics.series import Scrape

_LABELS = tuple(product(get_args(Cause), get_args(PromptPart)))


def add_miss_causes(scrape: Scrape, causes: Sequence[MissCause]) -> None:
    for name, field, text in (
        ("advice_lost_tokens", "lost_tokens", "Known prompt tokens that a change kept from reuse."),
        ("advice_requests", "requests", "Prompts that lost reuse to a change."),
    ):
        counts: dict[tuple[str, ...], float] = dict.fromkeys(_LABELS, 0)
        counts |= {(each.cause, each.part): getattr(each, field) for each in causes}
        scrape.counter(name, text, counts, "cause", "part")
