"""Finds what costs a batch file's prompts their reuse, as if they came in the file's order."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from warmfleet.advice.causes import with_offset
from warmfleet.advice.table import PromptTable
from warmfleet.batch.lines import LinePlace, parse_line, read_call, take_custom_id
from warmfleet.batch.location import Location
from warmfleet.batch.output import Tally
from warmfleet.batch.progress import showing_progress
from warmfleet.batch.records import error_record
from warmfleet.cache.hashing import chain_root, hash_blocks
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import ConfigError, InvalidRequestError
from warmfleet.core.textfile import Line
from warmfleet.dialects.json_body import expect
from warmfleet.frontend.advising import prompt_note
from warmfleet.frontend.outline import char_offset
from warmfleet.frontend.prepare import Preparer
from warmfleet.frontend.prepared import Prepared
from warmfleet.wire.advice import CacheAdvice, MissCause

_NUM_BUCKETS = 2**22


@dataclass(slots=True)
class Explanation:
    """Holds a file's totals, and the causes of its misses with the costliest first."""

    tally: Tally = field(default_factory=Tally)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    causes: list[tuple[MissCause, int]] = field(default_factory=list)  # with its costliest line


class Explainer:
    """Runs a file's prompts past a model of the cache, and collects the advice that they get.

    Its memory is fixed, so in a very long file it forgets the earliest prompts.

    A line whose `model` is none of `model_names` is taken to name an adapter, and shares blocks
    only with lines that name the same one.
    """

    def __init__(self, preparer: Preparer, block_size: int, model_names: Sequence[str]) -> None:
        self._preparer = preparer
        self._model_names = model_names
        self._block_size = block_size
        self._table = PromptTable()
        # Stands in for the cache: the second word of each block's hash, until another block takes
        # its bucket. A hash covers the blocks before it, so finding one vouches for them too.
        self._blocks = np.zeros(_NUM_BUCKETS, np.uint64)
        self._num_prompts = 0
        self._lines: dict[CacheAdvice, int] = {}  # of the costliest advice of each cause
        self._found = Explanation()

    def explain(self, source: Location) -> Explanation:
        """Reads the whole file, and returns what was found. Bad lines are only counted."""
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
        """Returns a line's prompts, tokenised, or raises `InvalidRequestError`."""
        entry = parse_line(line)
        take_custom_id(entry, row)
        translation, model = read_call(entry, row, {})
        if model and model not in self._model_names:
            translation.call.use_adapter(expect("model", model, str))
        with translation.naming_fields():
            return [self._preparer.prepare(request) for request in translation.call.requests]

    def _add(self, prepared: Prepared, line_number: int) -> None:
        """Counts one prompt's reuse, and asks the table why it reused no more."""
        tokens = prepared.prompt.compared_tokens
        self._found.prompt_tokens += len(tokens)
        if prepared.sampling.prompt_logprobs is not None:  # It would bypass the cache.
            return
        root = chain_root(b"", "", prepared.salt, prepared.request.model)
        num_cached = self._look_up_and_store(root, tokens)
        self._found.cached_tokens += num_cached
        self._num_prompts += 1
        # To miss only the last block is no loss.
        is_whole_hit = num_cached + self._block_size >= len(tokens)
        num_known = len(tokens) if is_whole_hit else num_cached
        advice = self._table.add(prompt_note(self._num_prompts, root, prepared, num_known))
        if advice is not None:
            offset = char_offset(prepared, self._preparer.tokenizer, advice.where, advice.token)
            self._note_advice(with_offset(advice, offset), line_number)

    def _look_up_and_store(self, root: bytes, tokens: Tokens) -> int:
        """Returns how many of a prompt's tokens the cache would give, and adds its blocks."""
        hashes = hash_blocks(root, tokens, self._block_size)  # [blocks, 2]
        buckets = hashes[:, 0] % _NUM_BUCKETS
        known = np.flatnonzero(self._blocks[buckets] == hashes[:, 1])
        self._blocks[buckets] = hashes[:, 1]
        num_blocks = int(known.max(initial=-1)) + 1
        return min(num_blocks * self._block_size, len(tokens) - 1)  # The last is always computed.

    def _note_advice(self, advice: CacheAdvice, line_number: int) -> None:
        """Remembers the line of a piece of advice, for as long as it is its cause's costliest."""
        self._table.ranking.complete(advice)
        self._lines.setdefault(advice, line_number)
        costliest = (cause.costliest for cause in self._table.ranking.causes())
        self._lines = {each: self._lines[each] for each in costliest}
