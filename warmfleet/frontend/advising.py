"""Finds the advice for one request: which change to its prompt cost it a cache hit.

A private prompt is compared with earlier ones of its tenant and salt, in the table of recent
prompts (warmfleet/advice).

Callers with no key or a shared key, and no salt, share one cache. Each can see how long a prefix
of its prompt was cached, and must learn nothing more. Comparing prompts would tell more: a caller
could send a guess at the middle of a stranger's prompt, and have it confirmed as "seen before".
So the advice for such a prompt reads that prompt alone, at the place where the cache stopped
matching. If a system message has a time, an id or a path right there, that is the likely cause.
"""

import asyncio
import functools
import re
from collections.abc import Sequence

from warmfleet.advice.adviser import Adviser, Pending
from warmfleet.advice.causes import Difference, advice_for, with_offset
from warmfleet.advice.runs import rest_start
from warmfleet.advice.table import answer_note, guarded, may_have_lost
from warmfleet.api.conversation import Conversation
from warmfleet.api.request import Chat
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.tenants import tenant_label
from warmfleet.frontend.outline import char_offset, outline
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.advice import AdviceNote, CacheAdvice, PromptNote
from warmfleet.wire.cache_report import CacheReport

_VARYING_VALUE = re.compile(
    r"""
      \b\d{1,2}:\d\d(?::\d\d)?                          # a time
    | \b\d{4}[-/]\d\d[-/]\d\d(?:T[\d:]+)?               # a date
    | \b\d{1,2}[./]\d{1,2}[./]\d{4}\b
    | \b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4,12}){4}         # a UUID
    | (?<![0-9a-zA-Z])(?=[a-f]*\d)[0-9a-f]{8,}\b        # a hash or a long number
    | (?<![\w/:<])~?(?:/[\w.@+-]+){2,}                  # a path, but no part of a URL
    | \b[A-Z]:(?:\\[\w.@+-]+)+                          # a path on Windows
    """,
    re.VERBOSE,
)
_MARGIN_TOKENS = 40  # enough for the rest of a value that reaches out of the block, such as a UUID
_CONTEXT_CHARS = 16
_QUICK_TOKENS = 4096  # So many are decoded in about a millisecond.


def message_with_varying_value(
    prepared: Prepared, tokenizer: Tokenizer, start: int, block_size: int
) -> int | None:
    """Finds the system message that has a time, an id or a path in the block from token `start`."""
    chat = prepared.request.prompt
    if not isinstance(chat, Chat) or prepared.request.params.truncate_prompt_tokens:
        return None
    systems = _system_texts(chat)
    if not systems:
        return None
    end = start + block_size
    before = tokenizer.decode(prepared.tokens[max(start - _MARGIN_TOKENS, 0) : start])
    block = tokenizer.decode(prepared.tokens[start:end])
    after = tokenizer.decode(prepared.tokens[end : end + _MARGIN_TOKENS])

    window = before + block + after
    for value in _VARYING_VALUE.finditer(window):
        if value.end() <= len(before) or value.start() >= len(before) + len(block):
            continue
        for index, content in systems.items():
            # A user's question may quote the value. Only the message itself also has the text that
            # is on one side of it.
            with_before = window[max(value.start() - _CONTEXT_CHARS, 0) : value.end()]
            with_after = window[value.start() : value.end() + _CONTEXT_CHARS]
            if with_before in content or with_after in content:
                return index
    return None


def _system_texts(chat: Chat) -> dict[int, str]:
    """Returns the text of each system message, by its position."""
    messages = enumerate(Conversation.read(chat.messages).messages)
    return {index: message.text for index, message in messages if message.role == "system"}


def prompt_note(
    key: int, root: bytes, prepared: Prepared, num_known: int, head: bytes = b""
) -> PromptNote:
    """Returns what the table of recent prompts is told about a prompt."""
    start = rest_start(head)
    return PromptNote(
        key=key,
        root=root,
        tokens=prepared.prompt.compared_tokens[start:],
        # Outlining a chat takes time, so it is left to whoever needs it.
        outline=functools.partial(outline, prepared, root),
        num_known=num_known,
        owner=prepared.owner,
        tenant=tenant_label(prepared.request.tenant),
        head=head,
        start=start,
    )


class Advising:
    """Finds the advice for one request.

    With `may_compare`, the table compares the prompt with the earlier ones of its tenant and salt.
    Without it, those may be strangers'. The table then never hears of the prompt, so that neither a
    response nor the ranking can depend on its text, and the advice comes from that prompt alone.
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
        """Says whether `advice` would have to wait, for the table or for a thread."""
        if self._pending is not None and not self._pending.done():
            return True
        found = self._found()
        return found is not None and found.token > _QUICK_TOKENS

    def on_start(self, report: CacheReport) -> None:
        """Starts to look for advice, if the report shows that the prompt may have lost reuse."""
        if (
            report.miss_bypassed
        ):  # Its tokens were not looked up, so no change of theirs is to blame.
            return
        note = self._note
        # If only the tail was missed, that is due to the size of a block, whatever it holds.
        num_unknown = report.miss_new + report.miss_tail if report.miss_new else 0
        note.num_known = note.num_tokens - num_unknown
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
        """Tells the table the answer's tokens, since the next turn's prompt may repeat them."""
        if not self._was_told:
            return
        note = answer_note(self._note.key, self._prepared.prompt.compared_tokens, answer)
        if note is not None:
            note.owner = self._note.owner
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
        self._adviser.tell(
            AdviceNote(advice, not self._may_compare, self._note.owner, self._note.tenant)
        )
        return advice

    def _found(self) -> CacheAdvice | None:
        if self._pending is not None and self._pending.done():
            return self._pending.result()
        return self._suspected

    def _suspect(self, num_known: int) -> CacheAdvice | None:
        """Returns advice from the prompt alone, if a varying value is where the cache missed."""
        index = message_with_varying_value(
            self._prepared, self._tokenizer, num_known, self._block_size
        )
        if index is None:
            return None
        difference = Difference("suspected", "messages", index, "system")
        return advice_for(difference, num_known, lost_tokens=0)

    def _offset_of(self, advice: CacheAdvice) -> int | None:
        return char_offset(self._prepared, self._tokenizer, advice.where, advice.token)
