"""Describes the HTTP routes as an OpenAPI document, for `/openapi.json`.

FastAPI could describe only the routes whose bodies it parses, and it parses none of ours.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter
from starlette.routing import BaseRoute, Route

from warmfleet.api.params import PoolingParams, SamplingParams
from warmfleet.dialects.json_body import Json
from warmfleet.gateway.http_admin import ADMIN_ROUTES, AdminRoute

_TEXT: Json = {"type": "string"}
_FLAG: Json = {"type": "boolean"}
_OBJECTS: Json = {"type": "array", "items": {"type": "object"}}
_TOKENS: Json = {"type": "array", "items": {"type": "integer"}}
_PROMPT: Json = {"anyOf": [_TEXT, _TOKENS, {"type": "array", "items": {"anyOf": [_TEXT, _TOKENS]}}]}
_TEXTS: Json = {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}
_INPUT: Json = {"anyOf": [_TEXT, _OBJECTS]}
# HTTP has no `detokenize`, and spells the others in its own way.
_NOT_AS_IN_PYTHON = ("detokenize", "logprobs", "structured_outputs")


@dataclass(frozen=True, slots=True)
class _Operation:
    """Says what a route is for, and what it takes."""

    summary: str
    needs_key: bool = True
    parameters: Json | None = None  # the main ones of its body, each with its schema
    required: Sequence[str] = ()


def describe_routes(routes: Sequence[BaseRoute], version: str, root_path: str | None) -> Json:
    """Returns the document. OpenAPI has no way to describe a WebSocket, so that is left out."""
    operations = _operations()
    admin = {route.path: route for route in ADMIN_ROUTES}
    paths: dict[str, Json] = {}
    for route in routes:
        if not (isinstance(route, Route) and route.include_in_schema):
            continue
        path = route.path_format
        described = _describe_admin(admin[path]) if path in admin else _describe(operations[path])
        described["responses"] = _RESPONSES
        for name in route.param_convertors:
            in_path = {"name": name, "in": "path", "required": True, "schema": _TEXT}
            described.setdefault("parameters", []).append(in_path)
        methods = sorted((route.methods or set()) - {"HEAD"})
        paths.setdefault(path, {}).update({method.lower(): described for method in methods})
    bearer = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "warmfleet", "version": version},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"securitySchemes": {"api_key": bearer, "admin_key": bearer}},
    }


def _operations() -> dict[str, _Operation]:
    """Says what each route but the admin routes is for."""
    sampling = _schemas_of(SamplingParams)
    pooling = {"model": _TEXT, "truncate": _FLAG} | _schemas_of(PoolingParams)
    ranking = {"query": _TEXT, "top_n": {"type": "integer"}, "return_documents": _FLAG}
    documents = {"type": "array", "items": {"anyOf": [_TEXT, {"type": "object"}]}}
    rerank = _Operation(
        "Ranks documents by how well they answer a query, as Cohere's Rerank.",
        parameters=ranking | {"documents": documents} | pooling,
        required=["query", "documents"],
    )
    score = _Operation(
        "Scores pairs of a query and a document, as vLLM's.",
        parameters={"queries": _TEXTS, "documents": _TEXTS} | pooling,
    )
    generating = {"model": _TEXT, "stream": _FLAG}
    chat = {"model": _TEXT, "messages": _OBJECTS, "tools": _OBJECTS}
    response = {"model": _TEXT, "input": _INPUT, "instructions": _TEXT, "tools": _OBJECTS}
    return {
        "/v1/chat/completions": _Operation(
            "Answers a chat, as OpenAI's Chat Completions.",
            parameters=chat | generating | sampling | {"logprobs": _FLAG},
            required=["messages"],
        ),
        "/v1/completions": _Operation(
            "Continues a prompt, as OpenAI's Completions.",
            parameters={"prompt": _PROMPT, "logprobs": {"type": "integer"}} | generating | sampling,
            required=["prompt"],
        ),
        "/v1/responses": _Operation(
            "Answers as OpenAI's Responses.", parameters=response | generating
        ),
        "/v1/responses/compact": _Operation(
            "Shortens the conversation of a Responses request.", parameters=response
        ),
        "/v1/responses/input_tokens": _Operation(
            "Counts the prompt tokens of a Responses request.", parameters=response
        ),
        "/v1/responses/{key}": _Operation("Gives a stored response again, or deletes it."),
        "/v1/messages": _Operation(
            "Answers as Anthropic's Messages.",
            parameters=chat | generating | {"max_tokens": {"type": "integer"}},
            required=["messages", "max_tokens"],
        ),
        "/v1/messages/count_tokens": _Operation(
            "Counts the prompt tokens of a Messages request.",
            parameters=chat,
            required=["messages"],
        ),
        "/v1/embeddings": _Operation(
            "Gives a vector for each text, as OpenAI's Embeddings.",
            parameters={"input": _PROMPT, "encoding_format": {"enum": ["float", "base64"]}}
            | pooling,
            required=["input"],
        ),
        **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), rerank),
        **dict.fromkeys(("/v1/score", "/score"), score),
        "/tokenize": _Operation(
            "Gives the tokens of a chat or of a prompt.",
            parameters=chat | {"prompt": _TEXT, "return_token_strs": _FLAG},
        ),
        "/detokenize": _Operation(
            "Gives the text of tokens.",
            parameters={"model": _TEXT, "tokens": _TOKENS},
            required=["tokens"],
        ),
        "/tokenizer_info": _Operation("Gives the special tokens and the chat template."),
        "/v1/models": _Operation("Lists the model's names and its adapters."),
        "/v1/models/{name}": _Operation("Describes the model or an adapter."),
        "/health": _Operation("Succeeds while requests can be served.", needs_key=False),
        "/ping": _Operation("Is /health under the name that SageMaker asks for.", needs_key=False),
        "/live": _Operation("Succeeds while the gateway runs.", needs_key=False),
        "/metrics": _Operation("Gives the fleet's metrics, for Prometheus.", needs_key=False),
        "/version": _Operation("Gives warmfleet's version.", needs_key=False),
        "/openapi.json": _Operation("Gives this document.", needs_key=False),
    }


def _schemas_of(params: type) -> Json:
    """Returns the schema of each field of a class of parameters that HTTP has too."""
    return {
        # The defaults depend on the route and on the model.
        name: {key: value for key, value in schema.items() if key not in ("default", "title")}
        for name, schema in TypeAdapter(params).json_schema()["properties"].items()
        if name not in _NOT_AS_IN_PYTHON
    }


_RESPONSES: Json = {
    "200": {"description": "Success."},
    "default": {"description": "An error, whose `error.message` names the cause."},
}


def _describe(operation: _Operation) -> Json:
    """Returns the OpenAPI operation of a route that is not an admin route."""
    described: Json = {"summary": operation.summary}
    if operation.needs_key:
        described["security"] = [{"api_key": []}]
    if operation.parameters is not None:
        schema = {"properties": operation.parameters, "required": list(operation.required)}
        described["requestBody"] = _json_body(schema)
    return described


def _describe_admin(route: AdminRoute) -> Json:
    """Returns the OpenAPI operation of an admin route, which lists all of its parameters."""
    query = [{"name": name, "in": "query", "schema": kind} for name, kind in route.query.items()]
    described: Json = {
        "summary": route.summary,
        "security": [{"admin_key": []}],
        "parameters": query,
    }
    if route.takes_api_key:
        described["security"].append({"api_key": []})
    if route.body:
        schema = {"properties": dict(route.body), "additionalProperties": False}
        described["requestBody"] = _json_body(schema)
    return described


def _json_body(schema: Json) -> Json:
    return {
        "required": True,
        "content": {"application/json": {"schema": {"type": "object"} | schema}},
    }
