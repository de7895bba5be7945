"""What one request tells the table of recent prompts, and the advice that it gets back."""

import functools
from collections.abc import Sequence

from warmfleet.advice.adviser import Adviser, Pending
from warmfleet.advice.table import answer_note, may_have_lost
from warmfleet.frontend.chat import ChatTemplate
from warmfleet.frontend.outline import outline
from warmfleet.frontend.request import Prepared
from warmfleet.messages.advice import CacheAdvice, PromptNote
from warmfleet.messages.cache_report import CacheReport


def prompt_note(
    key: int, root: bytes, prepared: Prepared, template: ChatTemplate, num_known: int
) -> PromptNote:
    parts = functools.partial(outline, prepared, template, root)
    return PromptNote(key, root, prepared.tokens, parts, num_known)


class Advising:
    __slots__ = ("_adviser", "_note", "_pending", "_was_told")

    def __init__(self, adviser: Adviser, note: PromptNote) -> None:
        self._adviser = adviser
        self._note = note
        self._pending: Pending | None = None
        self._was_told = False

    @property
    def is_pending(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def on_start(self, report: CacheReport) -> None:
        if report.miss_bypassed:
            return
        note, self._was_told = self._note, True
        # The tail alone is lost to the size of a block, whatever it holds.
        unknown = report.miss_new and report.miss_new + report.miss_tail
        note.num_known = len(note.tokens) - unknown
        if may_have_lost(note):
            self._pending = self._adviser.ask(note)
        else:
            self._adviser.tell(note)

    def on_end(self, answer: Sequence[int]) -> None:
        if self._was_told and (note := answer_note(self._note.key, self._note.tokens, answer)):
            self._adviser.tell(note)

    async def advice(self) -> CacheAdvice | None:
        if self._pending is None:
            return None
        if not self._pending.done():
            await self._adviser.wait(self._pending)
        return self._pending.result() if self._pending.done() else None
