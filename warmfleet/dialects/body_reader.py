"""Reads the fields that all dialects share, which are vLLM's, and makes a body's requests."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from warmfleet.api.arguments import priority_of, priority_value_of
from warmfleet.api.conversation import Chat, Conversation, check_effort
from warmfleet.api.params import (
    PARAM_NAMES,
    SamplingParams,
    StructuredOutputsParams,
    check_unimplemented,
)
from warmfleet.api.request import Prompt, Request
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.call import Call
from warmfleet.dialects.json_body import Json, expect, present
from warmfleet.dialects.retention import cache_parameters
from warmfleet.dialects.translation import Origin

MAX_ANSWERS = 2048  # prompts times `n`, in one body

_CONSTRAINT_KINDS = frozenset(item.name for item in fields(StructuredOutputsParams))
_GUIDED_KINDS = ("json", "regex", "choice", "grammar")

# These say how to bill, cache, store, schedule or route a request. None changes its answer.
_IGNORED = frozenset(
    {
        "cache_control",
        "guided_decoding_backend",
        "metadata",
        "model",  # `check_model` checks it.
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

# These are not implemented. Each is listed with the values at which it changes nothing.
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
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


class BodyReader:
    """Hands out each field of one body once, and collects what the fields ask for.

    A dialect takes the fields that are its own, and sets what they stand for. `finish` then takes
    vLLM's fields, which work in every dialect, and refuses any that is left:

        reader.set_param("stop", reader.take("stop_sequences"), field="stop_sequences")
        call = reader.finish([chat])

    A field whose value is null counts as absent.
    """

    def __init__(self, body: Json, origin: Origin, ignored: Sequence[str] = ()) -> None:
        self.call = Call(origin.request_id)
        self._origin = origin
        self._unread = present("body", body)
        for name in ignored:
            self._unread.pop(name, None)
        self._params: Json = cache_parameters(body)
        self._effort: object = None
        self._effort_field = "reasoning_effort"
        self._has_own_format = False
        self._constraints: dict[str, StructuredOutputsParams] = {}  # by the field that set each

    def has(self, name: str) -> bool:
        """Tells whether the body has a field that is not taken yet."""
        return name in self._unread

    def take(self, name: str, default: object = None) -> Any:
        """Returns a field's value unchecked, and marks the field as read."""
        return self._unread.pop(name, default)

    def take_flag(self, name: str, default: bool = False) -> bool:
        """Takes a field that must be true or false."""
        return bool(expect(name, self.take(name, default), bool))

    def take_object(self, name: str) -> Json:
        """Takes a field that must be an object, and returns it without its nulls."""
        return present(name, self.take(name, {}))

    def refuse_unimplemented(self, harmless: Mapping[str, tuple[object, ...]]) -> None:
        """Takes the named fields, and refuses one that is neither empty nor listed as harmless."""
        for name, values in harmless.items():
            value = self.take(name)
            if value and value not in values:
                raise InvalidRequestError(name, "is not implemented.")

    def note(self, note: str) -> None:
        """Has the reply mention something of the body that is not applied."""
        self.call.add_notes([note])

    def set_param(self, name: str, value: object, field: str) -> None:
        """Sets a sampling parameter from `field`. This beats a field of the parameter's name."""
        self._params[name] = value
        self.call.body_names[name] = field

    def set_effort(self, effort: object, field: str) -> None:
        """Sets the reasoning effort from `field`, in place of `reasoning_effort` or any other."""
        self._effort = effort
        self._effort_field = field

    def set_format(self, field: str, kind: object, schema: object = None) -> None:
        """Sets the answer's format from a dialect's own field, which beats `response_format`.

        `kind` is one of OpenAI's types of format, and `schema` has been checked to be an object.
        """
        self._has_own_format = True
        if kind == "json_schema" and isinstance(schema, dict):
            self._constraints[field] = StructuredOutputsParams(json=schema)
        elif kind != "text":
            self._constraints[field] = StructuredOutputsParams(json_object=True)

    def set_schema_format(self, field: str, wrapper: Json, wrapper_field: str) -> None:
        """Sets the answer's format from OpenAI's object that holds a schema and describes it."""
        description = wrapper.get("description")
        if description and isinstance(description, str):
            self.note("The format's description is not shown to the model.")
        schema = wrapper.get("schema")
        if schema is not None:
            expect(f"{wrapper_field}.schema", schema, dict)
        self.set_format(field, "json_schema", schema)

    def take_chat(
        self,
        conversation: Conversation,
        *,
        tools: Any,
        tool_choice: Any,
        split_reasoning: bool,
        continues_by_default: bool = False,
    ) -> Chat:
        """Makes the chat from what a dialect has read, and from vLLM's fields for a chat."""
        if self.has("max_completion_tokens"):
            limit = self.take("max_completion_tokens")
            self.set_param("max_tokens", limit, field="max_completion_tokens")
        if conversation.field != "messages":
            self.call.body_names["messages"] = conversation.field
        continues = self.take_flag("continue_final_message", continues_by_default)
        variables = expect("chat_template_kwargs", self.take("chat_template_kwargs", {}), dict)
        return Chat(
            messages=conversation,
            tools=tools or None,
            add_generation_prompt=self.take_flag("add_generation_prompt", not continues),
            continue_final_message=continues,
            template_kwargs=variables,
            tool_choice=tool_choice,
            parallel_tool_calls=self.take_flag("parallel_tool_calls", True),
            reasoning_effort=self._take_effort(),
            split_reasoning=split_reasoning,
            documents=self.take("documents"),
            echo=self.take_flag("echo"),
        )

    def _take_effort(self) -> str | None:
        named = self.take("reasoning_effort")
        effort = named if self._effort is None else self._effort
        return check_effort(self._effort_field, effort)

    def finish(self, prompts: Sequence[Prompt], *, fit_max_tokens: bool = False) -> Call:
        """Takes the shared fields, refuses any other, and makes a request for each prompt."""
        call = self.call
        self._take_delivery()
        self._take_constraint()
        asked_priority = self.take("priority")
        add_special_tokens = self.take("add_special_tokens")
        params = self._take_params()
        self._refuse_the_rest(params)
        _check_num_answers(len(prompts), params.n)

        # A whole chat completion gives its prompt's ids and scores once. Every other reply gives
        # them with each choice.
        is_whole_chat = isinstance(prompts[0], Chat) and not call.stream
        scores_echo = params.echo and params.logprobs is not None
        shows_prompt = params.prompt_logprobs is not None or scores_echo or call.return_token_ids
        call.requests = [
            Request(
                prompt,
                params,
                request_id=call.id,
                tenant=self._origin.tenant,
                priority=max(self._origin.priority, priority_of(asked_priority)),
                priority_value=priority_value_of(asked_priority),
                add_special_tokens=add_special_tokens,
                fit_max_tokens=fit_max_tokens,
                repeats_prompt=shows_prompt and not is_whole_chat,
            )
            for prompt in prompts
        ]
        return call

    def _take_delivery(self) -> None:
        """Takes the fields that say how the reply is sent."""
        call = self.call
        call.stream = self.take_flag("stream")
        call.return_token_ids = self.take_flag("return_token_ids")
        options = self.take_object("stream_options")

        def option(name: str) -> bool:
            return bool(expect(f"stream_options.{name}", options.get(name, False), bool))

        call.include_usage = option("include_usage")
        call.continuous_usage = option("continuous_usage_stats") and call.include_usage

    def _take_constraint(self) -> None:
        """Takes OpenAI's and vLLM's fields that constrain an answer. At most one may."""
        response_format = self.take("response_format")
        if response_format is not None and not self._has_own_format:
            self._read_response_format(expect("response_format", response_format, dict))
        if self.has("structured_outputs"):
            constraint = _read_structured_outputs(self.take("structured_outputs"))
            self._constraints["structured_outputs"] = constraint
        for kind in _GUIDED_KINDS:
            field = f"guided_{kind}"
            if self.has(field):
                self._constraints[field] = StructuredOutputsParams(**{kind: self.take(field)})

        if len(self._constraints) > 1:
            first, second, *_ = self._constraints
            raise InvalidRequestError(second, f"cannot be set along with {first}.")
        for field, constraint in self._constraints.items():
            self.set_param("structured_outputs", constraint, field)

    def _read_response_format(self, value: Json) -> None:
        field = "response_format"
        kind = value.get("type")
        if kind == "json_schema":
            wrapper = expect(f"{field}.json_schema", value.get("json_schema"), dict)
            self.set_schema_format(field, wrapper, f"{field}.json_schema")
        elif kind in ("text", "json_object"):
            self.set_format(field, kind)
        else:
            raise InvalidRequestError(f"{field}.type", "must be text, json_object or json_schema.")

    def _take_params(self) -> SamplingParams:
        named = {name: self.take(name) for name in self._unread.keys() & PARAM_NAMES}
        # Unlike in Python, an answer has no limit on its length unless the body sets one.
        values: Json = {"max_tokens": None} | named | self._params
        with self.call.naming_fields():
            return SamplingParams(**values)

    def _refuse_the_rest(self, params: SamplingParams) -> None:
        """Refuses an unknown field too, since it may be a misspelling of one that matters."""
        for name, value in self._unread.items():
            if name in _UNIMPLEMENTED:
                if value not in _UNIMPLEMENTED[name]:
                    raise InvalidRequestError(name, "is not implemented.")
            elif name not in _IGNORED:
                check_unimplemented(name[:100], value, params.n)


def _read_structured_outputs(value: object) -> StructuredOutputsParams:
    given = expect("structured_outputs", value, dict)
    for name in given.keys() - _CONSTRAINT_KINDS:
        if given[name] not in (None, False):
            raise InvalidRequestError(f"structured_outputs.{name[:100]}", "is not implemented.")
    return StructuredOutputsParams(**{name: given.get(name) for name in _CONSTRAINT_KINDS})


def _check_num_answers(num_prompts: int, n: object) -> None:
    # The frontend refuses an `n` that is no integer, or that is too large for a single prompt.
    num_choices = n if num_prompts > 1 and type(n) is int else 1
    if num_prompts * num_choices > MAX_ANSWERS:
        raise InvalidRequestError("prompt", f"prompts times n must be at most {MAX_ANSWERS}.")
