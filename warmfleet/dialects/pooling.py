"""The dialects that embed and rerank: OpenAI's embeddings, Cohere's rerank, and vLLM's score."""

import abc
import base64
import functools
import time
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from warmfleet.api import checks
from warmfleet.api.arguments import priority_of, priority_value_of
from warmfleet.api.params import PoolingParams
from warmfleet.api.pooling import pooled_values, pooling_request, with_inputs, with_pairs
from warmfleet.api.request import Request
from warmfleet.api.results import RequestOutput
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.call import Call
from warmfleet.dialects.json_body import Json, expect, one_of, present
from warmfleet.dialects.translation import Origin, TokenBytes, Translation

_PARAM_NAMES = tuple(field.name for field in fields(PoolingParams))
# vLLM's earlier names for `use_activation`.
_OTHER_NAMES = ("normalize", "activation")
# These change no result. `store` is a batch job's, and `model` has been read.
_IGNORED = frozenset({"metadata", "model", "request_id", "store", "user"})
# These are not implemented. Each is listed with the value at which it changes nothing.
_NEUTRAL: Json = {
    "embed_dtype": "float32",
    "endianness": "native",
    "messages": [],
    "rank_fields": ["text"],
    "stream": False,
    "truncation_side": "right",
}


class PoolingTranslation(Translation):
    """Reads the fields that these dialects share. Their replies are never streamed."""

    def __init__(self, body: Json, origin: Origin) -> None:
        unread = present("body", body)
        for name in _OTHER_NAMES:
            if name in unread:
                unread.setdefault("use_activation", checks.flag(name, unread.pop(name)))
        if checks.flag("truncate", unread.pop("truncate", False)):
            unread.setdefault("truncate_prompt_tokens", -1)
        params = {name: unread.pop(name) for name in _PARAM_NAMES if name in unread}
        priority = unread.pop("priority", None)
        blank = replace(
            pooling_request(PoolingParams(**params)),
            request_id=origin.request_id,
            tenant=origin.tenant,
            priority=max(origin.priority, priority_of(priority)),
            priority_value=priority_value_of(priority),
        )
        for name, neutral in _NEUTRAL.items():
            if unread.pop(name, neutral) != neutral:
                raise InvalidRequestError(name, "is not implemented.")
        self.call = Call(origin.request_id, self._take_requests(unread, blank))
        if unknown := unread.keys() - _IGNORED:
            raise InvalidRequestError(min(unknown)[:100], "there is no such parameter.")

    @abc.abstractmethod
    def _take_requests(self, unread: Json, blank: Request) -> list[Request]:
        """Takes the dialect's own fields out of `unread`, and makes copies of `blank` of them."""

    @abc.abstractmethod
    def _write(self, results: Sequence[RequestOutput]) -> Json:
        """Returns the dialect's own fields of the reply."""

    def begin(
        self, model: str, prompts: Sequence[list[int] | Tokens], token_bytes: TokenBytes
    ) -> None:
        self._model = model

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        num_tokens = sum(len(result.prompt_token_ids) for result in results)
        num_cached = sum(result.num_cached_tokens for result in results)
        return {
            "id": self.call.id,
            "created": int(time.time()),
            "model": self._model,
            **self._write(results),
            "usage": {
                "prompt_tokens": num_tokens,
                "total_tokens": num_tokens,
                "prompt_tokens_details": {"cached_tokens": num_cached},
            },
            "weights_version": results[0].weights_version,
        }


class EmbeddingTranslation(PoolingTranslation):
    """Reads a body of `/v1/embeddings`, and writes its vectors as numbers or in base64."""

    path = "/v1/embeddings"

    def _take_requests(self, unread: Json, blank: Request) -> list[Request]:
        encoding = unread.pop("encoding_format", "float")
        self._encoding = one_of("encoding_format", encoding, ("float", "base64"))
        inputs = _as_list("input", unread.pop("input", None))
        if inputs and isinstance(inputs[0], int):
            inputs = [inputs]  # These are the token ids of one text.
        return with_inputs(blank, "input", inputs)

    def _write(self, results: Sequence[RequestOutput]) -> Json:
        # Each vector is written only when the encoder comes to it, since they are large as lists.
        write = _in_base64 if self._encoding == "base64" else pooled_values
        data = [
            {"object": "embedding", "index": index, "embedding": functools.partial(write, result)}
            for index, result in enumerate(results)
        ]
        return {"object": "list", "data": data}


class RerankTranslation(PoolingTranslation):
    """Reads a query with its documents, and lists those from the best to the worst."""

    path = "/v1/rerank"
    body_copies = 1

    def _take_requests(self, unread: Json, blank: Request) -> list[Request]:
        self._top_n = checks.integer("top_n", unread.pop("top_n", 0), 0)  # 0 for all, as in vLLM
        returns_documents = unread.pop("return_documents", True)
        self._returns_documents = checks.flag("return_documents", returns_documents)
        given = expect("documents", unread.pop("documents", None), list)
        documents = [each.get("text") if isinstance(each, dict) else each for each in given]
        return with_pairs(blank, "query", [unread.pop("query", None)], "documents", documents)

    def _write(self, results: Sequence[RequestOutput]) -> Json:
        scores = [pooled_values(result)[0] for result in results]
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        ranked = []
        for index in best_first[: self._top_n or None]:
            entry: Json = {"index": index, "relevance_score": scores[index]}
            if self._returns_documents:
                entry["document"] = {"text": self.call.requests[index].prompt}
            ranked.append(entry)
        return {"results": ranked}


class ScoreTranslation(PoolingTranslation):
    """Reads pairs under any of the names that vLLM has for them, and writes their scores."""

    path = "/v1/score"
    _NAMES = (("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2"))

    def _take_requests(self, unread: Json, blank: Request) -> list[Request]:
        given = (names for names in self._NAMES if names[0] in unread)
        first, second = next(given, self._NAMES[0])
        queries = _as_list(first, unread.pop(first, None))
        return with_pairs(blank, first, queries, second, _as_list(second, unread.pop(second, None)))

    def _write(self, results: Sequence[RequestOutput]) -> Json:
        data = [
            {"object": "score", "index": index, "score": pooled_values(result)[0]}
            for index, result in enumerate(results)
        ]
        return {"object": "list", "data": data}


# Each dialect by the paths of its routes.
POOLING_DIALECTS: dict[str, type[Translation]] = {
    EmbeddingTranslation.path: EmbeddingTranslation,
    **dict.fromkeys((RerankTranslation.path, "/v2/rerank", "/rerank"), RerankTranslation),
    **dict.fromkeys((ScoreTranslation.path, "/score"), ScoreTranslation),
}


def _as_list(field: str, value: object) -> list[Any]:
    if not isinstance(value, str | list):
        raise InvalidRequestError(field, "must be a string or a list.")
    return [value] if isinstance(value, str) else value


def _in_base64(result: RequestOutput) -> str:
    assert result.pooled is not None
    return base64.b64encode(result.pooled.astype("<f4").tobytes()).decode()
