"""Predicts how a new prompt would fare among those that a worker has yet to compute.

A worker does not take prompts in order of arrival (`workers/scheduler/prompt_order.py`). Tenants
share it by weight, and a tenant's shortest prompt goes first. So a turn of 50 new tokens hardly
waits behind a prompt of 50,000, nor behind a thousand prompts of another tenant.

A worker reports only its queue's total. What that consists of is known from the flights, which are
counted here in a *line* for each tenant, by size.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmfleet.controller.table import internal
from warmfleet.core.options import MAX_WORKERS

MAX_LINES = 8  # for each worker; further tenants are counted in the last

_NUM_SIZES = 6  # prompts of under 64 tokens, under 256, and so on; the last has all the rest
_SMALLEST_TOKENS = 64
_BATCH_WEIGHT = 1 / 32  # Batch requests get one start in so many, beside online ones.
# The oldest prompt gets a quarter of its tenant's tokens, which is a third of the others'.
_OLDEST_RATIO = 1 / 3

_LINE = np.dtype(
    [
        ("name", "i8"),  # of the tenant and its priority; 0 while the line is empty
        ("weight", "f8"),
        ("num_prompts", "i4", _NUM_SIZES),
        ("num_tokens", "i8", _NUM_SIZES),
    ]
)
Lines: TypeAlias = NDArray[Any]  # [workers, MAX_LINES] of _LINE


class Sender(NamedTuple):
    """Says which line a request joins."""

    name: int
    weight: float


class Queueing(NamedTuple):
    """Says what a new prompt meets on one worker."""

    ahead_tokens: float  # that are computed before it has ended
    delayed_tokens: float  # by which it delays its tenant's longer prompts, summed over them
    num_passed: float  # prompts of other tenants that are still waiting when it has ended


def new_lines() -> Lines:
    """Returns empty lines for every worker."""
    return np.zeros((MAX_WORKERS, MAX_LINES), _LINE)


@internal
def sender_of(question: Any) -> Sender:
    """Returns a request's line. A tenant's number has 56 bits, so the name is never 0."""
    if question.is_batch:
        return Sender(2 * question.tenant + 2, question.weight * _BATCH_WEIGHT)
    return Sender(2 * question.tenant + 1, question.weight)


@internal
def join(lines: Lines, load: Any, worker_id: int, sender: Sender, num_tokens: int) -> int:
    """Counts a prompt on a worker, and returns the number of its line."""
    number = MAX_LINES - 1
    for each in range(MAX_LINES - 1, -1, -1):
        name = lines[worker_id, each].name
        if name == sender.name:
            number = each
            break
        if not name:
            number = each
    line = lines[worker_id, number]
    if not line.name:
        line.name = sender.name
        line.weight = sender.weight
    size = _size_of(num_tokens)
    line.num_prompts[size] += 1
    line.num_tokens[size] += num_tokens
    load.flight_tokens += num_tokens
    load.num_lines = max(load.num_lines, number + 1)
    return number


@internal
def leave(lines: Lines, load: Any, worker_id: int, number: int, num_tokens: int) -> None:
    """Undoes `join`. An empty line keeps nothing of its tenant."""
    line = lines[worker_id, number]
    size = _size_of(num_tokens)
    line.num_prompts[size] -= 1
    line.num_tokens[size] -= num_tokens
    load.flight_tokens -= num_tokens
    if not load.flight_tokens:
        load.num_lines = 0
    for size in range(_NUM_SIZES):
        if line.num_prompts[size]:
            return
    line.name = 0
    line.weight = 0.0


@internal
def predict(
    lines: Lines, load: Any, worker_id: int, sender: Sender, num_tokens: float, is_strict: bool
) -> Queueing:
    """Returns what a prompt with `num_tokens` to compute would meet.

    If the order `is_strict`, it waits for all of its own tenant's prompts.
    """
    queued = max(0.0, load.queued_tokens)
    if not (queued and load.flight_tokens):
        return Queueing(queued, 0.0, 0.0)
    # A flight has its first size until it ends, so all are scaled to what is left of the queue.
    left = min(1.0, queued / load.flight_tokens)

    ahead = 0.0
    longer = 0.0
    delayed = 0.0
    for number in range(load.num_lines):
        line = lines[worker_id, number]
        if line.name != sender.name:
            continue
        for size in range(_NUM_SIZES):
            tokens = line.num_tokens[size] * left
            if is_strict or tokens <= line.num_prompts[size] * num_tokens:
                ahead += tokens
            else:
                longer += tokens
                delayed += line.num_prompts[size] * num_tokens
    ahead += min(longer, _OLDEST_RATIO * num_tokens)

    # While its own tenant gets that far, each of the others gets as far as its weight allows.
    progress = (ahead + num_tokens) / sender.weight
    num_passed = 0.0
    for number in range(load.num_lines):
        line = lines[worker_id, number]
        if not line.name or line.name == sender.name:
            continue
        tokens = 0.0
        num_prompts = 0
        for size in range(_NUM_SIZES):
            tokens += line.num_tokens[size] * left
            num_prompts += line.num_prompts[size]
        served = min(tokens, progress * line.weight)
        ahead += served
        num_passed += num_prompts * (1 - served / tokens)

    # Work that is no flight was placed by somebody else, or is a preempted sequence's.
    ahead += max(0.0, queued - load.flight_tokens)
    return Queueing(ahead, delayed, num_passed)


@internal
def _size_of(num_tokens: int) -> int:
    size = 0
    while size < _NUM_SIZES - 1 and num_tokens >= _SMALLEST_TOKENS << 2 * size:
        size += 1
    return size
