"""Checks every line against a model, and forecasts the reuse, without loading weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from warmfleet.batch.lines import error_record
from warmfleet.batch.output import Tally
from warmfleet.batch.plan import Item
from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.prepare import Preparer
from warmfleet.frontend.prepared import Prepared


@dataclass(slots=True)
class BatchForecast:
    """Give it the items in prefix order, where no earlier prompt matches better than the last."""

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
        last, tokens = self._last.get(prepared.request.model), prepared.tokens
        is_bypassed = prepared.sampling.prompt_logprobs is not None
        if last is None or last.salt != prepared.salt or is_bypassed:
            return 0
        if not self.enable_prefix_caching:
            return 0
        size = min(len(tokens), len(last.tokens))
        differences = np.flatnonzero(tokens[:size] != last.tokens[:size])
        shared = int(differences[0]) if len(differences) else size
        return min(shared - shared % self.block_size, len(tokens) - 1)  # The last token is run.
