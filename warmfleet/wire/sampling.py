"""The one place where a sampler's parameter is declared."""

from dataclasses import dataclass
from typing import Annotated

from warmfleet.wire.markers import Range


@dataclass(slots=True, kw_only=True)
class SamplerParams:
    """Declares the sampling parameters that go from the caller straight to a worker's sampler.

    The public `SamplingParams` and the worker's `Sampling` both inherit these fields. So a new
    parameter is one line here, with its range and a default that changes nothing, and one line in
    proto/warmfleet.proto. The HTTP dialects then accept it, it is validated, and it reaches the
    worker.
    """

    min_tokens: Annotated[int, Range(0)] = 0  # Until then, no stop token can be sampled.
    presence_penalty: Annotated[float, Range(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, Range(-2, 2)] = 0.0
    # How many alternatives come with each output token. 0 scores only the chosen one.
    logprobs: Annotated[int | None, Range(0, "max_logprobs")] = None
    # The same for each prompt token. With `echo`, the default is `logprobs`.
    prompt_logprobs: Annotated[int | None, Range(0, "max_logprobs")] = None
