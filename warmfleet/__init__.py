"""warmfleet: a language-model serving cluster whose workers act as one prefix cache.

Each public name is imported when it is first used, so that a client does not pay for the engine.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmfleet.api.arguments import TextPrompt, TokensPrompt
    from warmfleet.api.params import (
        GuidedDecodingParams,
        PoolingParams,
        SamplingParams,
        StructuredOutputsParams,
    )
    from warmfleet.api.pooling import EmbeddingOutput, PoolingRequestOutput, ScoringOutput
    from warmfleet.api.results import Chunk, CompletionOutput, Logprob, RequestOutput
    from warmfleet.client import AsyncClient, Client
    from warmfleet.core.errors import (
        AuthenticationError,
        ConfigError,
        DeadlineExceededError,
        GenerationError,
        InvalidRequestError,
        ModelError,
        OverloadedError,
        StartupError,
        UnavailableError,
        WarmfleetError,
    )
    from warmfleet.llm import LLM, LoRARequest
    from warmfleet.wire.advice import CacheAdvice
    from warmfleet.wire.cache_report import CacheReport

__all__ = [
    "LLM",
    "AsyncClient",
    "AuthenticationError",
    "CacheAdvice",
    "CacheReport",
    "Chunk",
    "Client",
    "CompletionOutput",
    "ConfigError",
    "DeadlineExceededError",
    "EmbeddingOutput",
    "GenerationError",
    "GuidedDecodingParams",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "OverloadedError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnavailableError",
    "WarmfleetError",
]

# The lightest first: a name comes from the first of these that has it.
_MODULES = (
    "core.errors",
    "api.params",
    "api.results",
    "api.arguments",
    "api.pooling",
    "client",
)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in __all__:
            modules = ("llm",) if name in ("LLM", "LoRARequest") else _MODULES
            for module in modules:
                found = vars(importlib.import_module(f"warmfleet.{module}"))
                if name in found:
                    globals()[name] = found[name]  # Python then finds it without this function.
                    return found[name]
        raise AttributeError(f"module 'warmfleet' has no attribute {name!r}")

    def __dir__():
        return __all__
