"""The progress bar of `generate` and `chat`."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from warmfleet.api.arguments import at_position
from warmfleet.api.results import RequestOutput
from warmfleet.core.errors import InvalidRequestError

# Runs a list of requests, a bounded number at a time.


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


# The progress bar of `generate` and `chat`.


@contextlib.contextmanager
def progress_bar(total: int, show: bool) -> Iterator[Callable[[RequestOutput], None]]:
    """Yields what to call with each result. Draws on standard error; a file gets the last state."""
    if not (show and total):
        yield lambda output: None
        return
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
    read = cached = written = 0

    def advance(output: RequestOutput) -> None:
        nonlocal read, cached, written
        usage, elapsed_s = output.usage, time.monotonic() - started_s
        read += usage.prompt_tokens
        cached += usage.cached_tokens
        written += usage.completion_tokens
        rates = f"{read / elapsed_s:.0f} in, {written / elapsed_s:.0f} out tokens/s"
        bar.update(task, advance=1, description=f"{rates}, {cached / read:.0%} cached")

    with bar:
        yield advance
