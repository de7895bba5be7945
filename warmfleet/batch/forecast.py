"""Checks every line against a model, and forecasts the reuse, without loading weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from warmfleet.batch.output import Tally
from warmfleet.batch.plan import Item
from warmfleet.batch.records import error_record
from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.prepare import Preparer
from warmfleet.frontend.prepared import Prepared


@dataclass(slots=True)
class BatchForecast:
    """Adds up a dry run's errors and token counts, one item at a time.

    The items must come in prefix order. Then no earlier prompt shares more with an item than the
    last one does, and only that has to be remembered.
    """

    preparer: Preparer
    model_names: Sequence[str]
    adapters: Collection[str]
    block_size: int
    enable_prefix_caching: bool
    tally: Tally = field(default_factory=Tally)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    max_generated_tokens: int = 0
    _last: dict[str, Prepared] = field(default_factory=dict)  # by adapter

    def add(self, item: Item) -> None:
        """Validates and tokenises one line, and counts it."""
        try:
            item.pick_model(self.model_names, self.adapters)
            with item.translation.naming_fields():
                prompts = [self.preparer.prepare(request) for request in item.requests]
        except InvalidRequestError as error:
            self.tally.add(error_record(item.place, error).error)
            return
        self.tally.add(None)
        for prepared in prompts:
            self.prompt_tokens += len(prepared.tokens)
            self.cached_tokens += self._reuse(prepared)
            self.max_generated_tokens += prepared.n * prepared.sampling.max_tokens
            self._last[prepared.request.model] = prepared

    def _reuse(self, prepared: Prepared) -> int:
        """Returns how many tokens a prompt would reuse from the one before it."""
        if not self.enable_prefix_caching or prepared.sampling.prompt_logprobs is not None:
            return 0
        last = self._last.get(prepared.request.model)
        if last is None or last.salt != prepared.salt:
            return 0
        tokens = prepared.prompt.compared_tokens
        size = min(len(tokens), len(last.tokens))
        differences = np.flatnonzero(tokens[:size] != last.prompt.compared_tokens[:size])
        shared = int(differences[0]) if len(differences) else size
        # Only whole blocks are reused, and a prompt's last token is always computed.
        return min(shared - shared % self.block_size, len(tokens) - 1)
