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
    print(message, file=sys.stderr, flush=True)


@contextmanager
def showing_progress(
    verb: str,
    count: Callable[[], int],
    total: int | None,
    detail: Callable[[], str] = str,
    waiting_for: Callable[[], str | None] = str,
) -> Iterator[None]:
    """Polls the functions from a thread, so it speaks up even while nothing finishes."""
    first, started_s = count(), time.monotonic()
    on_terminal = sys.stderr.isatty()
    ended = threading.Event()

    def describe() -> str:
        nonlocal first, started_s
        done = count()
        if not total:
            return f"{verb} {done:,} lines"
        parts = [f"{verb} {done:,} of {total:,} lines ({done * 100 // total}%)", detail()]
        if cause := waiting_for():
            parts.append(f"waiting for {cause}")
            first, started_s = done, time.monotonic()  # The wait says nothing of the pace after it.
        elif done > first:
            left_s = (time.monotonic() - started_s) * (total - done) / (done - first)
            parts.append(f"{timedelta(seconds=round(left_s))} left")
        return ", ".join(filter(None, parts))

    def log() -> None:
        while not ended.wait(LOG_EVERY_S):
            say(describe())

    def draw() -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(20)
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(describe(), total=total, completed=first)
            while not ended.wait(_DRAW_EVERY_S):
                bar.update(task, description=describe(), completed=count())

    thread = threading.Thread(target=draw if on_terminal else log, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
