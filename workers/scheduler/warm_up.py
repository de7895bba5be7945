"""Compiles the scheduler's loops, or loads them, before any request can wait for that."""

import functools

import numpy as np

from warmfleet.cache.hashing import HASH_BYTES, hash_blocks
from warmfleet.cache.pool import BlockPool
from warmfleet.messages.generation import RequestKey, Sampling, Submission
from warmfleet.workers.runner.plan import StepResult
from warmfleet.workers.scheduler import intake
from warmfleet.workers.scheduler.scheduler import Scheduler


@functools.cache
def warm_up() -> None:
    """Takes one toy request through a toy scheduler."""
    limits = intake.Limits(2, 4, 2, 8, 2, 8)
    scheduler = Scheduler(limits, BlockPool(limits.num_blocks))
    prompt, root = np.zeros(3, np.int32), bytes(HASH_BYTES)
    hashes = hash_blocks(root, prompt, limits.block_size)
    submission = Submission(RequestKey(0), "", prompt, root, hashes, Sampling(max_tokens=3))
    intake.check(submission, limits)
    scheduler.ledger.accept(submission)
    scheduler.ledger.add(submission, {}, 0.0)
    while (step := scheduler.plan(0.0)) is not None:
        scheduler.commit(step, StepResult(np.zeros(1, np.int32)), 0.0)
    assert not scheduler.num_queued_tokens
