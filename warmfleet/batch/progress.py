"""Shows how far a job is: as a bar on a terminal, and as a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

LOG_EVERY_S = 10.0
_DRAW_EVERY_S = 0.2


def say(message: str) -> None:
    """Prints a line on standard error, which keeps standard output for the summary."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def showing_progress(
    verb: str,
    count: Callable[[], int],
    total: int | None,
    detail: Callable[[], str] = lambda: "",
    waiting_for: Callable[[], str | None] = lambda: None,
) -> Iterator[None]:
    """Shows "`verb` `count` of `total` lines", with the time left, while the block runs.

    A thread polls the functions, so it speaks up even while nothing finishes.
    """
    # The pace is measured from this count and this time.
    first_count = count()
    started_s = time.monotonic()
    ended = threading.Event()

    def describe() -> str:
        nonlocal first_count, started_s
        done = count()
        if not total:
            return f"{verb} {done:,} lines"
        parts = [f"{verb} {done:,} of {total:,} lines ({done * 100 // total}%)", detail()]
        if cause := waiting_for():
            parts.append(f"waiting for {cause}")
            # The wait says nothing of the pace after it.
            first_count = done
            started_s = time.monotonic()
        elif done > first_count:
            left_s = (time.monotonic() - started_s) * (total - done) / (done - first_count)
            parts.append(f"{timedelta(seconds=round(left_s))} left")
        return ", ".join(filter(None, parts))

    def log() -> None:
        while not ended.wait(LOG_EVERY_S):
            say(describe())

    def draw() -> None:
        text = TextColumn("{task.description}", markup=False)
        with Progress(text, BarColumn(20), console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(describe(), total=total, completed=first_count)
            while not ended.wait(_DRAW_EVERY_S):
                bar.update(task, description=describe(), completed=count())

    thread = threading.Thread(target=draw if sys.stderr.isatty() else log, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
