"""Finds what costs a batch file's prompts their reuse, as if they came in the file's order."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from warmfleet.advice.parts import with_offset
from warmfleet.advice.table import PromptTable
from warmfleet.batch.lines import LinePlace, error_record, read_call, take_custom_id
from warmfleet.batch.location import Location
from warmfleet.batch.output import Tally
from warmfleet.batch.progress import showing_progress
from warmfleet.cache.hashing import chain_root, hash_blocks
from warmfleet.core.errors import ConfigError, InvalidRequestError
from warmfleet.core.textfile import Line
from warmfleet.dialects.json_body import decode_object, expect
from warmfleet.frontend.advising import prompt_note
from warmfleet.frontend.outline import char_offset
from warmfleet.frontend.prepare import Preparer
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.advice import CacheAdvice, MissCause

_NUM_SLOTS = 2**22


@dataclass(slots=True)
class Explanation:
    tally: Tally = field(default_factory=Tally)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    causes: list[tuple[MissCause, int]] = field(default_factory=list)  # with its costliest line


class Explainer:
    """Its memory is fixed, so in a very long file it forgets the earliest prompts.

    A line whose `model` is none of `model_names` is taken to name an adapter, and shares blocks
    only with lines that name the same one.
    """

    def __init__(self, preparer: Preparer, block_size: int, model_names: Sequence[str]) -> None:
        self._preparer = preparer
        self._model_names = model_names
        self._block_size = block_size
        self._table = PromptTable()
        # Each block's hash, until another takes its slot. It vouches for the blocks before it too.
        self._blocks = np.zeros(_NUM_SLOTS, np.uint64)
        self._num_prompts = 0
        self._lines: dict[CacheAdvice, int] = {}  # of the costliest advice of each cause
        self._found = Explanation()

    def explain(self, source: Location) -> Explanation:
        tally = self._found.tally
        with showing_progress("Read", lambda: tally.total, None):
            for row, line in enumerate(source.lines(), start=1):
                try:
                    prompts = self._read(row, line)
                except InvalidRequestError as error:
                    tally.add(error_record(LinePlace(row, line.number, None), error).error)
                    continue
                tally.add(None)
                for prepared in prompts:
                    self._add(prepared, line.number)
        if not tally.total:
            raise ConfigError(f"{source.name} has no lines.")
        causes = self._table.ranking.causes()
        self._found.causes = [(cause, self._lines[cause.costliest]) for cause in causes]
        return self._found

    def _read(self, row: int, line: Line) -> list[Prepared]:
        if line.problem:
            raise InvalidRequestError("line", f"{line.problem}.")
        take_custom_id(entry := decode_object(line.text, "line"), row)
        translation, model = read_call(entry, row, {})
        if model and model not in self._model_names:
            translation.call.use_adapter(expect("model", model, str))
        with translation.naming_fields():
            return [self._preparer.prepare(request) for request in translation.call.requests]

    def _add(self, prepared: Prepared, number: int) -> None:
        tokens, size = prepared.tokens, self._block_size
        self._found.prompt_tokens += len(tokens)
        if prepared.sampling.prompt_logprobs is not None:  # It would bypass the cache.
            return
        root = chain_root(b"", "", prepared.salt, prepared.request.model)
        hashes = hash_blocks(root, tokens, size)
        slots, marks = hashes[:, 0] % _NUM_SLOTS, hashes[:, 1]
        known = np.flatnonzero(self._blocks[slots] == marks)
        self._blocks[slots] = marks
        cached = min(int(known.max(initial=-1) + 1) * size, len(tokens) - 1)  # The last is run.
        self._found.cached_tokens += cached
        self._num_prompts += 1
        num_known = cached if cached + size < len(tokens) else len(tokens)  # A tail is no loss.
        note = prompt_note(self._num_prompts, root, prepared, num_known)
        if found := self._table.add(note):
            offset = char_offset(prepared, self._preparer.tokenizer, found.where, found.token)
            advice = with_offset(found, offset)
            self._table.ranking.complete(advice)
            self._lines.setdefault(advice, number)
            costliest = (cause.costliest for cause in self._table.ranking.causes())
            self._lines = {each: self._lines[each] for each in costliest}
