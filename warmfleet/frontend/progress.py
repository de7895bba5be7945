"""The progress bar of `generate` and `chat`."""

import contextlib
import time
from collections.abc import Callable, Iterator

from warmfleet.frontend.results import RequestOutput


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
