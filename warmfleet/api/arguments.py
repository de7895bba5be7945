"""Reads the arguments of `generate` and `chat`, which `LLM` and the clients take as vLLM does."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NotRequired, TypeAlias, TypedDict

import numpy as np

from warmfleet.api.params import SamplingParams
from warmfleet.api.request import Chat, Request
from warmfleet.core.errors import InvalidRequestError
from warmfleet.wire.generation import Priority

# Text, token ids, or a dict with `prompt` or `prompt_token_ids`, and `cache_salt` if wanted.
PromptArgument: TypeAlias = str | Sequence[int] | Mapping[str, Any]
PromptsArgument: TypeAlias = PromptArgument | Iterable[PromptArgument]
ParamsArgument: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
TokenIdsArgument: TypeAlias = Sequence[int] | Sequence[Sequence[int]] | None
MessagesArgument: TypeAlias = Sequence[Mapping[str, Any]]

_MAX_PRIORITY = 2**63 - 1
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data")


class TextPrompt(TypedDict):
    """Gives a prompt as text, in the form of a dict that vLLM takes."""

    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    """Gives a prompt as token ids, in the form of a dict that vLLM takes."""

    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


class ChatSettings(TypedDict, total=False):
    """Lists further keywords of `chat`, each as in OpenAI's or vLLM's chat completions."""

    tool_choice: str | Mapping[str, Any] | None  # None: calls are read, and nothing is enforced
    parallel_tool_calls: bool
    reasoning_effort: str | None
    documents: Sequence[Mapping[str, Any]] | None
    echo: bool


class StreamSettings(ChatSettings, total=False):
    """Lists the keywords of a streamed chat, which include those that `chat` names itself."""

    tools: Sequence[Mapping[str, Any]] | None
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None


def chat_of(settings: Mapping[str, Any], **more: Any) -> Chat:
    """Returns a chat that has these settings and no messages yet. Refuses unknown settings."""
    values = {"tool_choice": None, **settings, **more}
    unknown = values.keys() - StreamSettings.__optional_keys__
    if unknown:
        raise InvalidRequestError(min(unknown), "is not implemented.")
    template_kwargs = values.pop("chat_template_kwargs", None)
    return Chat((), template_kwargs=template_kwargs, **values)


def prompt_requests(
    prompts: PromptsArgument | None, params: ParamsArgument, token_ids: TokenIdsArgument = None
) -> list[Request]:
    """Returns a request for each prompt. The arguments may give one prompt, or a list of them."""
    if (prompts is None) == (token_ids is None):
        raise InvalidRequestError("prompts", "give either prompts or prompt_token_ids.")
    listed = _listed("prompts", token_ids if prompts is None else prompts)
    if listed and isinstance(listed[0], Integral):
        listed = [listed]  # These are the token ids of one prompt.
    return list(map(prompt_request, listed, _for_each(params, len(listed))))


def prompt_request(prompt: Any, params: SamplingParams | None) -> Request:
    """Returns the request for one prompt, which is text, token ids or a dict."""
    params = SamplingParams() if params is None else params
    if not isinstance(prompt, Mapping):
        return Request(prompt, params)
    for key, value in prompt.items():
        if key not in _PROMPT_KEYS and value is not None:
            raise InvalidRequestError(str(key), "is not implemented in a prompt.")
    if prompt.get("cache_salt") is not None and isinstance(params, SamplingParams):
        params = replace(params, cache_salt=prompt["cache_salt"])
    for key in ("prompt_token_ids", "prompt"):
        if prompt.get(key) is not None:
            return Request(prompt[key], params, images=_images_of(prompt.get("multi_modal_data")))
    raise InvalidRequestError("prompt", "a dict needs prompt or prompt_token_ids.")


def _images_of(data: object) -> Sequence[object]:
    """Returns the images of vLLM's `multi_modal_data`, which may give one or a list."""
    if data is None:
        return ()
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise InvalidRequestError("multi_modal_data", "must be a dict whose only key is image.")
    images = data.get("image", ())
    return images if isinstance(images, list | tuple) else [images]


def chat_requests(
    messages: MessagesArgument | Iterable[MessagesArgument], params: ParamsArgument, settings: Chat
) -> list[Request]:
    """Returns a request for each conversation, with all but the messages from `settings`."""
    listed = _listed("messages", messages)
    if listed and not isinstance(listed[0], list | tuple):
        listed = [listed]  # These are the messages of one conversation.
    pairs = zip(listed, _for_each(params, len(listed)), strict=True)
    return [Request(replace(settings, messages=chat), own) for chat, own in pairs]


def priority_of(value: object) -> Priority:
    """Returns the class for vLLM's number, where a higher one waits longer. Refuses nothing."""
    if isinstance(value, int | float | np.integer) and value > 0:
        return Priority.BATCH
    return Priority.ONLINE


def priority_value_of(value: object) -> int:
    """Returns the number as an integer that a worker can be sent. Anything else counts as 0."""
    if not isinstance(value, int | float | np.integer) or value != value:  # The second is for NaN.
        return 0
    return int(max(-_MAX_PRIORITY, min(_MAX_PRIORITY, value)))


def with_priorities(requests: list[Request], priorities: Sequence[int] | None) -> list[Request]:
    """Returns the requests, each with its number from `priorities`."""
    if priorities is None:
        return requests
    listed = _listed("priority", priorities)
    if len(listed) != len(requests):
        raise InvalidRequestError("priority", f"{len(listed)} given for {len(requests)} prompts.")
    pairs = zip(requests, listed, strict=True)
    return [
        replace(request, priority=priority_of(value), priority_value=priority_value_of(value))
        for request, value in pairs
    ]


def at_position(error: InvalidRequestError, index: int, total: int) -> InvalidRequestError:
    """Returns the error with a note on which of several prompts is the wrong one."""
    if total == 1:
        return error
    return InvalidRequestError(error.field, f"{error.problem.rstrip('.')} (at index {index}).")


def _listed(field: str, value: object) -> list[Any]:
    """Returns an argument as a list. A string or a dict is one item."""
    if isinstance(value, str | Mapping):
        return [value]
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise InvalidRequestError(field, f"cannot be of type {type(value).__name__}.")
    return list(value)


def _for_each(params: ParamsArgument, count: int) -> Sequence[SamplingParams]:
    """Returns the sampling parameters of each of `count` prompts."""
    if not isinstance(params, Sequence):
        return [SamplingParams() if params is None else params] * count
    if len(params) != count:
        raise InvalidRequestError("sampling_params", f"{len(params)} given for {count} prompts.")
    return params
