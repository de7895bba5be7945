"""Time to the first token after a 1,024-token prefix: computed, or pulled from another worker."""

import asyncio
import statistics
import time

import reporting
from fleets import random_tokens, submission_of, submit_to

from warmfleet.core.options import FleetOptions
from warmfleet.fleet.launch import launch_fleet
from warmfleet.wire.generation import Sampling
from warmfleet.wire.placement import PullSource

PREFIX_TOKENS, ROUNDS = 1024, 5


async def main():
    async with launch_fleet(FleetOptions(workers=2, num_blocks=512, log_level="warning")) as fleet:
        router, spec = fleet.router, fleet.router.spec
        source = PullSource(fleet.view.status.workers[0].address, PREFIX_TOKENS // spec.block_size)

        async def time_on(slot, prompt, source=None):
            submission = submission_of(spec, prompt, Sampling(max_tokens=1))
            began = time.perf_counter()
            heard = await submit_to(router, slot, submission, source)
            assert heard.report.hit_peer == (PREFIX_TOKENS if source else 0)
            return time.perf_counter() - began

        prompts = [random_tokens(PREFIX_TOKENS + 1, seed) for seed in range(ROUNDS)]
        pairs = [(await time_on(0, p), await time_on(1, p, source)) for p in prompts]
    computed_s, pulled_s = map(statistics.median, zip(*pairs, strict=True))
    reporting.figure(
        f"computed {computed_s:.3f} s, pulled {pulled_s:.3f} s: {computed_s / pulled_s:.1f} times"
    )


if __name__ == "__main__":
    asyncio.run(main())
