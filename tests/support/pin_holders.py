"""A worker as the supervisor's pins see it, with no engine."""

import asyncio
import math

import numpy as np

from warmfleet.cache.hashing import chain_root, hash_blocks
from warmfleet.controller.supervisor.reconcile import ReconcileLoop
from warmfleet.core.tasks import wait_until
from warmfleet.wire.generation import Sampling, Submission


async def until(condition):
    assert await wait_until(condition, 60)


async def keep_warm(keeper):
    """Runs a `PinKeeper` as a supervisor does, only faster, until it is cancelled."""
    loop = ReconcileLoop(each_pass=lambda: None)
    loop.add_duty(keeper.reconcile, 0.01)
    try:
        await loop.run()
    finally:
        await keeper.close()


def submission(spec, tokens, tenant="", salt="", adapter=""):
    """What a gateway makes of a request."""
    root, prompt = chain_root(spec.digest(), tenant, salt, adapter), np.array(tokens, np.int32)
    hashes = hash_blocks(root, prompt, spec.block_size)
    fields = {"num_updates": spec.num_updates, "adapter": adapter, "salt": salt}
    return Submission(1, "id", prompt, root, hashes, Sampling(0), **fields)


class Holder:
    """It holds `room` prompts. Clear an event to stall the call that waits for it."""

    def __init__(self, room=math.inf):
        self.room = room
        self.held, self.offered, self.num_checks = {}, [], 0
        self.computing, self.between_steps = asyncio.Event(), asyncio.Event()
        self.computing.set()
        self.between_steps.set()

    def roots(self):
        return {each.root for each in self.held.values()}

    async def pin(self, submission):
        self.offered.append(submission)
        await self.computing.wait()
        if len(self.held) >= self.room:
            return "no room."
        self.held[submission.keep.pin] = submission
        return None

    async def keep_pins(self, wanted):
        self.num_checks += 1
        await self.between_steps.wait()
        self.held = {name: each for name, each in self.held.items() if name in wanted}
        return set(self.held)
