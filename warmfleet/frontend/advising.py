"""What one request tells the table of recent prompts, and the advice that it gets back."""

import asyncio
import functools
from collections.abc import Sequence

from warmfleet.advice.adviser import Adviser, Pending, guarded
from warmfleet.advice.causes import advice_for, with_offset
from warmfleet.advice.parts import Difference
from warmfleet.advice.table import answer_note, may_have_lost
from warmfleet.frontend.offsets import char_offset
from warmfleet.frontend.outline import outline
from warmfleet.frontend.request import Prepared
from warmfleet.frontend.tokenizer import Tokenizer
from warmfleet.frontend.varying import message_with_varying_value
from warmfleet.messages.advice import AdviceNote, CacheAdvice, PromptNote
from warmfleet.messages.cache_report import CacheReport

_QUICK_TOKENS = 4096  # are decoded in about a millisecond


def prompt_note(key: int, root: bytes, prepared: Prepared, num_known: int) -> PromptNote:
    parts = functools.partial(outline, prepared, root)
    return PromptNote(key, root, prepared.tokens, parts, num_known)


class Advising:
    """Finds the advice for one request.

    With `may_compare`, the table compares the prompt with the earlier ones of its tenant and salt.
    Without it, those may be strangers'. The table then never hears of the prompt, so that neither a
    response nor the ranking can depend on its text, and the advice is what `varying.py` can tell.
    """

    def __init__(
        self,
        adviser: Adviser,
        note: PromptNote,
        prepared: Prepared,
        tokenizer: Tokenizer,
        block_size: int,
        may_compare: bool,
    ) -> None:
        self._adviser = adviser
        self._note = note
        self._prepared = prepared
        self._tokenizer = tokenizer
        self._block_size = block_size
        self._may_compare = may_compare
        self._pending: Pending | None = None
        self._suspected: CacheAdvice | None = None
        self._was_told = False

    @property
    def is_pending(self) -> bool:
        """Whether `advice` would have to wait, for the table or for a thread."""
        if self._pending is not None and not self._pending.done():
            return True
        found = self._found()
        return found is not None and found.token > _QUICK_TOKENS

    def on_start(self, report: CacheReport) -> None:
        if report.miss_bypassed:
            return
        note = self._note
        # The tail alone is lost to the size of a block, whatever it holds.
        unknown = report.miss_new and report.miss_new + report.miss_tail
        note.num_known = len(note.tokens) - unknown
        if not self._may_compare:
            if may_have_lost(note):
                self._suspected = guarded(self._suspect, note.num_known)
            return
        self._was_told = True
        if may_have_lost(note):
            self._pending = self._adviser.ask(note)
        else:
            self._adviser.tell(note)

    def on_end(self, answer: Sequence[int]) -> None:
        if self._was_told and (note := answer_note(self._note.key, self._note.tokens, answer)):
            self._adviser.tell(note)

    async def advice(self) -> CacheAdvice | None:
        """Returns the advice with its character offset. Call it once, when the request ends."""
        if self._pending is not None and not self._pending.done():
            await self._adviser.wait(self._pending)
        found = self._found()
        if found is None:
            return None
        if found.token <= _QUICK_TOKENS:
            offset = guarded(self._offset_of, found)
        else:
            offset = await asyncio.to_thread(guarded, self._offset_of, found)
        advice = with_offset(found, offset)
        self._adviser.tell(AdviceNote(advice, is_suspected=not self._may_compare))
        return advice

    def _found(self) -> CacheAdvice | None:
        if self._pending is not None and self._pending.done():
            return self._pending.result()
        return self._suspected

    def _suspect(self, num_known: int) -> CacheAdvice | None:
        index = message_with_varying_value(
            self._prepared, self._tokenizer, num_known, self._block_size
        )
        if index is None:
            return None
        difference = Difference("suspected", "messages", index, "system")
        return advice_for(difference, num_known, lost_tokens=0)

    def _offset_of(self, advice: CacheAdvice) -> int | None:
        return char_offset(self._prepared, self._tokenizer, advice.where, advice.token)
