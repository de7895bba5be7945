"""Turns a request body into the shared request model, which then checks the values."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeAlias

from warmfleet.api.arguments import priority_of, priority_value_of
from warmfleet.api.limits import MAX_CHAT_ITEMS, MAX_TOOLS
from warmfleet.api.params import SamplingParams, StructuredOutputsParams, check_unimplemented
from warmfleet.api.request import Chat, Prompt, Request
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.custom_tools import CustomTools, arguments_of_input, function_choice
from warmfleet.dialects.json_body import Json, expect
from warmfleet.dialects.retention import cache_parameters
from warmfleet.frontend.served_models import not_served
from warmfleet.wire.generation import Priority

# Turns `response_format` and vLLM's constraint fields into one constraint.

_KINDS = frozenset(field.name for field in fields(StructuredOutputsParams))
_FIELDS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)


@dataclass(frozen=True, slots=True)
class Constraint:
    field: str  # of the body, for error messages
    params: StructuredOutputsParams


def take_constraint(body: Json) -> Constraint | None:
    """Removes the fields that constrain an answer from `body`. At most one may."""
    found = [
        Constraint(field, params)
        for field in _FIELDS
        if field in body and (params := _constraint(field, body.pop(field)))
    ]
    if len(found) > 1:
        raise InvalidRequestError(found[1].field, f"cannot be set along with {found[0].field}.")
    return found[0] if found else None


def _constraint(field: str, value: Any) -> StructuredOutputsParams | None:
    if field.startswith("guided_"):
        return StructuredOutputsParams(**{field.removeprefix("guided_"): value})
    value = expect(field, value, dict)
    if field == "structured_outputs":
        for name in value.keys() - _KINDS:
            if value[name] not in (None, False):
                raise InvalidRequestError(f"{field}.{name[:100]}", "is not implemented.")
        return StructuredOutputsParams(**{name: value.get(name) for name in _KINDS})
    match value.get("type"):
        case "text":
            return None
        case "json_object":
            return StructuredOutputsParams(json_object=True)
        case "json_schema":
            wrapper = expect(f"{field}.json_schema", value.get("json_schema"), dict)
            if (schema := wrapper.get("schema")) is None:
                return StructuredOutputsParams(json_object=True)
            return StructuredOutputsParams(json=expect(f"{field}.json_schema.schema", schema, dict))
    raise InvalidRequestError(f"{field}.type", "must be text, json_object or json_schema.")


# Rewrites the rarer forms of a chat's messages as the ones that the shared model knows.
#
# Whatever is malformed is left as it is, since the shared model checks every message.


def plain_message(message: Any) -> Any:
    """Returns `message` with only function calls, and with all that it says in its content."""
    if not isinstance(message, dict):
        return message
    plain = dict(message)
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    if plain.pop("audio", None):
        plain["content"] = [*_parts(plain.get("content")), {"type": "audio"}]
    if (refusal := plain.get("refusal")) and plain.get("content") is not None:
        plain["content"] = [*_parts(plain["content"]), {"type": "text", "text": refusal}]
    return plain


def _parts(content: object) -> list[object]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def _plain_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": str(text)}}:
            function: Json = {"name": name, "arguments": arguments_of_input(text)}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call


# Turns a request body into the shared request model, which then checks the values.

Endpoint: TypeAlias = Literal["/v1/completions", "/v1/chat/completions"]
COMPLETIONS: Endpoint = "/v1/completions"
CHAT: Endpoint = "/v1/chat/completions"

MAX_ANSWERS = 2048  # prompts times `n`, in one body
MAX_NOTES = 64

_SAMPLING = frozenset(item.name for item in fields(SamplingParams))

# These say how to bill, cache, store, schedule or route a request. None changes its answer.
_IGNORED = frozenset(
    {
        "cache_control",
        "guided_decoding_backend",
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "stream_interval",
        "user",
    }
)

# Not implemented, each with the values at which it changes nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "audio": (),
    "chat_template": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_embeds": (),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
}


@dataclass(slots=True)
class Call:
    """One body: the requests to run, and the shape that their results go back in."""

    endpoint: Endpoint
    id: str
    requests: list[Request] = field(default_factory=list)  # one for each prompt
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    return_token_ids: bool = False
    hides_reasoning: bool = False
    body_names: dict[str, str] = field(default_factory=dict)  # by the shared model's name
    custom_tools: Collection[str] = ()  # the names of the tools whose input is free text
    notes: list[str] = field(default_factory=list)

    def add_notes(self, notes: Iterable[str]) -> None:
        """Adds the notes that are new. Past `MAX_NOTES`, the rest are dropped."""
        self.notes = list(dict.fromkeys([*self.notes, *notes]))[:MAX_NOTES]

    def notes_field(self) -> Json:
        """Returns the reply's `notes`, which it has only when there are any."""
        return {"notes": self.notes} if self.notes else {}

    @property
    def params(self) -> SamplingParams:
        return self.requests[0].params

    @property
    def adapter(self) -> str:
        return self.requests[0].model

    def use_adapter(self, name: str) -> None:
        self.requests = [replace(request, model=name) for request in self.requests]

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        """Makes the shared model's refusals name a field as the body did."""
        try:
            yield
        except InvalidRequestError as error:
            if name := self.body_names.get(error.field.partition(".")[0]):
                raise InvalidRequestError(name, error.problem) from None
            raise


def check_model(name: object, served: Collection[str]) -> None:
    if name is not None and name != "" and expect("model", name, str) not in served:
        raise not_served(str(name), next(iter(served)))


def parse_call(
    endpoint: Endpoint,
    body: Json,
    request_id: str,
    tenant: str = "",
    priority: Priority = Priority.ONLINE,
) -> Call:
    """Takes the fields that it knows, and refuses what is left. `check_model` checks `model`."""
    rest = {name: value for name, value in body.items() if value is not None and name != "model"}
    call = Call(endpoint, request_id)
    _take_delivery(call, rest)
    asked_priority = rest.pop("priority", None)
    priority = max(priority, priority_of(asked_priority))
    rest |= cache_parameters(rest)
    _note_unread_description(call, rest)
    constraint = take_constraint(rest)
    prompts: list[Prompt]
    if endpoint == CHAT:
        prompts = [_take_chat(call, rest)]
        _rename_chat_sampling(call, rest)
    else:
        prompts = _take_prompts(rest)
        rest["max_tokens"] = body.get("max_tokens", 16)  # null, unlike absent, lifts the limit
    if constraint:
        rest["structured_outputs"] = constraint.params
        call.body_names["structured_outputs"] = constraint.field
    add_special_tokens = rest.pop("add_special_tokens", None)
    params = SamplingParams(**{name: rest.pop(name) for name in rest.keys() & _SAMPLING})
    for name, value in rest.items():
        _check_leftover(name, value, params.n)
    if len(prompts) * (params.n if len(prompts) > 1 and type(params.n) is int else 1) > MAX_ANSWERS:
        raise InvalidRequestError("prompt", f"prompts times n must be at most {MAX_ANSWERS}.")
    is_scored = params.prompt_logprobs is not None or (params.echo and params.logprobs is not None)
    repeats = (endpoint == COMPLETIONS or call.stream) and (is_scored or call.return_token_ids)
    value = priority_value_of(asked_priority)
    first = Request(prompts[0], params, request_id, tenant, priority, priority_value=value)
    call.requests = [
        replace(first, prompt=prompt, add_special_tokens=add_special_tokens, repeats_prompt=repeats)
        for prompt in prompts
    ]
    return call


def _take_flag(body: Json, name: str, default: bool = False) -> bool:
    return bool(expect(name, body.pop(name, default), bool))


def _take_delivery(call: Call, body: Json) -> None:
    call.stream = _take_flag(body, "stream")
    call.return_token_ids = _take_flag(body, "return_token_ids")
    options = expect("stream_options", body.pop("stream_options", {}), dict)
    options = {f"stream_options.{k}": v for k, v in options.items() if v is not None}
    call.include_usage = _take_flag(options, "stream_options.include_usage")
    continuous = _take_flag(options, "stream_options.continuous_usage_stats")
    call.continuous_usage = continuous and call.include_usage


def _note_unread_description(call: Call, body: Json) -> None:
    match body.get("response_format"):
        case {"type": "json_schema", "json_schema": {"description": str(text)}} if text:
            call.add_notes(["The format's description is not shown to the model."])


def _take_prompts(body: Json) -> list[Prompt]:
    if "prompt" not in body:
        hint = f"; messages go to {CHAT}." if "messages" in body else "."
        raise InvalidRequestError("prompt", f"is missing{hint}")
    match prompt := body.pop("prompt"):
        case [str() | list(), *_] if len(prompt) > MAX_ANSWERS or all(
            isinstance(item, str | list) for item in prompt
        ):
            return list(prompt)
        case str() | list():
            return [prompt]
    raise InvalidRequestError("prompt", "must be a string, token ids, or a list of either.")


def _take_chat(call: Call, body: Json) -> Chat:
    if "messages" not in body:
        hint = f"; a prompt goes to {COMPLETIONS}." if "prompt" in body else "."
        raise InvalidRequestError("messages", f"is missing{hint}")
    split_reasoning = "include_reasoning" in body
    call.hides_reasoning = not _take_flag(body, "include_reasoning", True)
    continues = _take_flag(body, "continue_final_message")
    variables = expect("chat_template_kwargs", body.pop("chat_template_kwargs", {}), dict)
    messages = expect("messages", body.pop("messages"), list)
    if len(messages) <= MAX_CHAT_ITEMS:  # The shared model refuses more.
        messages = [plain_message(message) for message in messages]
    return Chat(
        messages=messages,
        tools=_take_tools(call, body),
        add_generation_prompt=_take_flag(body, "add_generation_prompt", not continues),
        continue_final_message=continues,
        template_kwargs=variables,
        tool_choice=function_choice(body.pop("tool_choice", "auto")),
        parallel_tool_calls=_take_flag(body, "parallel_tool_calls", True),
        reasoning_effort=body.pop("reasoning_effort", None),
        split_reasoning=split_reasoning,
        documents=body.pop("documents", None),
        echo=_take_flag(body, "echo"),
    )


def _take_tools(call: Call, body: Json) -> Any:
    """Returns `tools` with each custom tool as a function. The shared model checks the rest."""
    tools = body.pop("tools", None) or None
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        return tools
    custom = CustomTools()
    functions = [custom.as_function(f"tools[{index}]", tool) for index, tool in enumerate(tools)]
    call.custom_tools = custom.names
    call.add_notes(custom.notes)
    return functions


def _rename_chat_sampling(call: Call, body: Json) -> None:
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
        call.body_names["max_tokens"] = "max_completion_tokens"
    body.setdefault("max_tokens", None)
    alternatives = body.pop("top_logprobs", 0)
    if _take_flag(body, "logprobs"):
        body["logprobs"] = alternatives
        call.body_names["logprobs"] = "top_logprobs"
    elif alternatives:
        raise InvalidRequestError("top_logprobs", "needs logprobs to be true.")


def _check_leftover(name: str, value: Any, n: object) -> None:
    """An unknown name is refused too: it may be a misspelling of one that matters."""
    if name in _NEUTRAL:
        if value not in _NEUTRAL[name]:
            raise InvalidRequestError(name, "is not implemented.")
    elif name not in _IGNORED:
        check_unimplemented(name[:100], value, n)
