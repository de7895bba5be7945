"""What a caller asks of a model that embeds or reranks, and what it gets back, under vLLM's names.

Each text to embed, and each pair to score, becomes a `Request` that generates nothing. So it is
admitted, placed, cached and counted as any other.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias, TypeVar

from warmfleet.api import checks, limits
from warmfleet.api.arguments import PromptsArgument, prompt_requests
from warmfleet.api.params import PoolingParams, SamplingParams
from warmfleet.api.request import PoolingTask, Request
from warmfleet.api.results import RequestOutput
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.cache_report import CacheReport

TextsArgument: TypeAlias = str | Iterable[str]

_Output = TypeVar("_Output")

_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "dimensions": functools.partial(checks.integer, low=1),
    "use_activation": checks.flag,
    "truncate_prompt_tokens": functools.partial(checks.integer, low=-1),
    "max_tokens_per_doc": functools.partial(checks.integer, low=1),
    "prompt_name": checks.text,
    "instruction": checks.text,
    "add_special_tokens": checks.flag,
    "cache_salt": checks.text,
    "cache_store": checks.flag,
}


@dataclass(slots=True)
class EmbeddingOutput:
    """Holds a text's vector."""

    embedding: list[float]


@dataclass(slots=True)
class ScoringOutput:
    """Says how well a document answers a query. Higher is better."""

    score: float


@dataclass(slots=True)
class PoolingRequestOutput(Generic[_Output]):
    """Holds the result for one text or one pair."""

    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    cache_report: CacheReport

    @property
    def num_cached_tokens(self) -> int:
        return self.cache_report.num_cached_tokens


EmbeddingRequestOutput: TypeAlias = PoolingRequestOutput[EmbeddingOutput]
ScoringRequestOutput: TypeAlias = PoolingRequestOutput[ScoringOutput]


def pooled_values(result: RequestOutput) -> list[float]:
    """Returns the embedding in a pooling request's result, or a list of its one score."""
    assert result.pooled is not None
    values: list[float] = result.pooled.tolist()
    return values


def as_embedding(result: RequestOutput) -> EmbeddingRequestOutput:
    """Returns the result of a request to embed in the form that vLLM has."""
    return _with_outputs(result, EmbeddingOutput(pooled_values(result)))


def as_score(result: RequestOutput) -> ScoringRequestOutput:
    """Returns the result of a request to score in the form that vLLM has."""
    return _with_outputs(result, ScoringOutput(pooled_values(result)[0]))


def _with_outputs(result: RequestOutput, outputs: _Output) -> PoolingRequestOutput[_Output]:
    return PoolingRequestOutput(
        result.request_id, outputs, result.prompt_token_ids, result.cache_report
    )


def validate_pooling(params: PoolingParams) -> PoolingParams:
    """Returns a checked copy of `params` in plain types, or raises `InvalidRequestError`."""
    given = {name: getattr(params, name) for name in _CHECKS}
    checked = {name: _CHECKS[name](name, v) for name, v in given.items() if v is not None}
    if checked.get("truncate_prompt_tokens") == 0:
        raise InvalidRequestError("truncate_prompt_tokens", "must be positive, or -1.")
    if {"prompt_name", "instruction"} <= checked.keys():
        raise InvalidRequestError("instruction", "cannot be set along with prompt_name.")
    return PoolingParams(**checked)


def pooling_request(params: PoolingParams | None, truncation: int | None = None) -> Request:
    """Returns a request that lacks only its text, for `with_inputs` or `with_pairs` to copy.

    `truncation` is vLLM's keyword `truncate_prompt_tokens`, which beats the parameters' own.
    """
    params = PoolingParams() if params is None else params
    if not isinstance(params, PoolingParams):
        raise InvalidRequestError("pooling_params", "must be a PoolingParams.")
    if truncation is not None:
        params = replace(params, truncate_prompt_tokens=truncation)
    shared = SamplingParams(
        max_tokens=0, cache_salt=params.cache_salt, cache_store=params.cache_store
    )
    return Request("", shared, pooling=PoolingTask(params))


def embed_requests(prompts: PromptsArgument, blank: Request) -> list[Request]:
    """Returns a request for each prompt of `embed`, which takes them as `generate` does."""
    requests = prompt_requests(prompts, blank.params)
    return [replace(request, pooling=blank.pooling) for request in requests]


def score_requests(
    queries: TextsArgument, documents: TextsArgument, blank: Request
) -> list[Request]:
    """Returns a request for each pair of Python's `score`."""
    pairs = _pairs("queries", _listed("queries", queries), _listed("documents", documents))
    return [_with_text(blank, "document", document, query) for query, document in pairs]


def with_inputs(blank: Request, field: str, inputs: Sequence[Any]) -> list[Request]:
    """Returns a request to embed each entry of a call's list. A refusal will name its index."""
    _check_count(field, inputs)
    return [_with_text(blank, f"{field}[{index}]", each) for index, each in enumerate(inputs)]


def with_pairs(
    blank: Request, query_field: str, queries: Sequence[Any], field: str, documents: Sequence[Any]
) -> list[Request]:
    """Returns a request to score each document of a call. A refusal will name its index."""
    _check_count(field, documents)
    pairs = enumerate(_pairs(query_field, queries, documents))
    return [_with_text(blank, f"{field}[{i}]", document, query) for i, (query, document) in pairs]


def _pairs(field: str, queries: Sequence[Any], documents: Sequence[Any]) -> list[tuple[str, Any]]:
    """Pairs one query with every document, or each query with the document in its place."""
    if len(queries) not in (1, len(documents)):
        problem = f"must have one text, or one for each of the {len(documents)} documents."
        raise InvalidRequestError(field, problem)
    texts = [checks.text(field, query) for query in queries]
    return list(zip(texts * len(documents) if len(texts) == 1 else texts, documents, strict=True))


def _with_text(blank: Request, field: str, text: Any, query: str | None = None) -> Request:
    assert blank.pooling is not None
    return replace(blank, prompt=text, pooling=PoolingTask(blank.pooling.params, query, field))


def _check_count(field: str, entries: Sequence[Any]) -> None:
    if not checks.items(field, entries, limits.MAX_POOLING_INPUTS):
        raise InvalidRequestError(field, "must not be empty.")


def _listed(field: str, texts: object) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, bytes | dict) or not isinstance(texts, Iterable):
        raise InvalidRequestError(field, "must be a string, or a list of them.")
    return list(texts)
