"""Connects the generation path to a table of prompts: its own, or its fleet's."""

import asyncio
from typing import Protocol, TypeAlias

from warmfleet.advice.table import PromptTable
from warmfleet.core.ownership import ForgetOrder
from warmfleet.wire.advice import CacheAdvice, Note, PromptNote

Pending: TypeAlias = asyncio.Future[CacheAdvice | None]

_BATCH_TOKENS = 2**15  # Their arrays then stay in the processor's cache.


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


class LocalAdviser:
    """Keeps the table in this process, which must be the only one to use its workers.

    The requests of one step start together, so their notes are gathered and added at once.
    """

    def __init__(self) -> None:
        self.table = PromptTable()
        self._notes: list[Note] = []
        self._pending: dict[int, Pending] = {}  # by the position of its note
        self._num_tokens = 0

    def tell(self, note: Note) -> None:
        if not self._notes:
            asyncio.get_running_loop().call_soon(self._add_notes)
        self._notes.append(note)
        self._num_tokens += len(note.tokens) if isinstance(note, PromptNote) else 0
        if self._num_tokens >= _BATCH_TOKENS:
            self._add_notes()

    def ask(self, note: PromptNote) -> Pending:
        pending: Pending = asyncio.get_running_loop().create_future()
        self._pending[len(self._notes)] = pending
        self.tell(note)
        return pending

    async def wait(self, pending: Pending) -> None:
        self._add_notes()

    def forget(self) -> None:
        self._add_notes()
        self.table.forget()

    def forget_owners(self, order: ForgetOrder) -> int:
        self._add_notes()
        return self.table.forget_owners(order)

    def _add_notes(self) -> None:
        found = self.table.add_each(self._notes)
        for index, pending in self._pending.items():
            pending.set_result(found[index])
        self._notes.clear()
        self._pending.clear()
        self._num_tokens = 0
