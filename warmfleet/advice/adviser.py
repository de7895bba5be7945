"""Connects the generation path to a table of prompts: its own, or its fleet's."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol, TypeAlias, TypeVar

from warmfleet.advice.table import PromptTable
from warmfleet.core.ownership import ForgetOrder
from warmfleet.wire.advice import CacheAdvice, Note, PromptNote

Pending: TypeAlias = asyncio.Future[CacheAdvice | None]

_T = TypeVar("_T")
_Subject = TypeVar("_Subject")
_log = logging.getLogger(__name__)


class Adviser(Protocol):
    """Takes notes about prompts, and gives advice. It runs on the event loop.

    No call may block or raise.
    """

    def tell(self, note: Note) -> None:
        """Adds a note to the table, and expects no answer."""

    def ask(self, note: PromptNote) -> Pending:
        """Adds a prompt to the table, and returns a future of its advice.

        The result is None if there is no advice, or nobody to give it.
        """

    async def wait(self, pending: Pending) -> None:
        """Waits for advice on behalf of a response that is otherwise complete. It may give up."""

    def forget(self) -> None:
        """Forgets every prompt. Call it when the cache has been emptied."""

    def forget_owners(self, order: ForgetOrder) -> int:
        """Forgets the covered owners' prompts that this process holds, and counts them."""


def guarded(work: Callable[[_Subject], _T], subject: _Subject) -> _T | None:
    """Returns `work(subject)`, or logs its error and returns None.

    A fault in explaining a request must not fail it, or any other.
    """
    try:
        return work(subject)
    except Exception:
        _log.exception("A prompt could not be examined for cache advice.")
        return None


class LocalAdviser:
    """Keeps the table in this process, which must be the only one to use its workers."""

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

    def forget_owners(self, order: ForgetOrder) -> int:
        return self.table.forget_owners(order)
