"""Runs a list of requests, a bounded number at a time."""

import asyncio
from collections.abc import Awaitable, Callable

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.arguments import at_position
from warmfleet.frontend.results import RequestOutput


async def run_many(
    run: Callable[[int], Awaitable[RequestOutput]],
    total: int,
    max_concurrency: int,
    on_output: Callable[[RequestOutput], None],
) -> list[RequestOutput]:
    """`run` of each index, in order. The first error cancels the rest."""
    outputs: dict[int, RequestOutput] = {}
    indices = iter(range(total))

    async def work() -> None:
        for index in indices:
            try:
                outputs[index] = await run(index)
            except InvalidRequestError as error:
                raise at_position(error, index, total) from None
            on_output(outputs[index])

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(total, max_concurrency)):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [outputs[index] for index in range(total)]
