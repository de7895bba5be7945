"""The seam between the generation path and a table of prompts: its own, or its fleet's."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol, TypeAlias, TypeVar

from warmfleet.advice.table import PromptTable
from warmfleet.wire.advice import CacheAdvice, Note, PromptNote

Pending: TypeAlias = asyncio.Future[CacheAdvice | None]

_T = TypeVar("_T")
_Subject = TypeVar("_Subject")
_log = logging.getLogger(__name__)


class Adviser(Protocol):
    """Called on the event loop. No call may block or raise."""

    def tell(self, note: Note) -> None: ...

    def ask(self, note: PromptNote) -> Pending:
        """Tells it too. The answer is None if there is no advice, or nobody to give it."""

    async def wait(self, pending: Pending) -> None:
        """For a response that has nothing else to wait for. It may give up."""

    def forget(self) -> None:
        """For when the cache has been emptied."""


def guarded(work: Callable[[_Subject], _T], subject: _Subject) -> _T | None:
    """A fault in explaining a request must not fail it, or any other."""
    try:
        return work(subject)
    except Exception:
        _log.exception("A prompt could not be examined for cache advice.")
        return None


class LocalAdviser:
    """For a process that is the only one to use its workers."""

    def __init__(self) -> None:
        self.table = PromptTable()

    def tell(self, note: Note) -> None:
        guarded(self.table.add, note)

    def ask(self, note: PromptNote) -> Pending:
        pending: Pending = asyncio.get_running_loop().create_future()
        pending.set_result(guarded(self.table.add, note))
        return pending

    async def wait(self, pending: Pending) -> None:
        await pending

    def forget(self) -> None:
        self.table.forget()
