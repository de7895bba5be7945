"""Runs the many requests of one `generate` or `chat`, and shows their progress."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

from warmfleet.api.arguments import at_position
from warmfleet.api.results import RequestOutput
from warmfleet.core.errors import InvalidRequestError


async def run_many(
    run: Callable[[int], Awaitable[RequestOutput]],
    total: int,
    max_concurrency: int,
    on_output: Callable[[RequestOutput], None],
) -> list[RequestOutput]:
    """Calls `run` with each index, a bounded number at a time, and returns the results in order.

    The first error cancels the rest.
    """
    outputs: dict[int, RequestOutput] = {}
    indices = iter(range(total))  # The tasks share it, so each takes the next that is left.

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


@contextlib.contextmanager
def progress_bar(total: int, show: bool) -> Iterator[Callable[[RequestOutput], None]]:
    """Draws a bar on standard error, and yields the function to call with each result.

    If standard error is a file, it gets only the last state.
    """
    if not (show and total):
        yield lambda output: None
        return
    # Importing rich is slow, and most callers of a client never draw a bar.
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        "Prompts",
        progress.BarColumn(bar_width=16),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        "{task.description}",
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total)
    started_s = time.monotonic()
    totals: Counter[str] = Counter()

    def advance(output: RequestOutput) -> None:
        usage = output.usage
        totals["prompt"] += usage.prompt_tokens
        totals["cached"] += usage.cached_tokens
        totals["generated"] += usage.completion_tokens
        elapsed_s = time.monotonic() - started_s
        rate_in = totals["prompt"] / elapsed_s
        rate_out = totals["generated"] / elapsed_s
        hit_rate = totals["cached"] / totals["prompt"]
        description = f"{rate_in:.0f} in, {rate_out:.0f} out tokens/s, {hit_rate:.0%} cached"
        bar.update(task, advance=1, description=description)

    with bar:
        yield advance
