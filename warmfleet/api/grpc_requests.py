"""Converts a request to the messages of the public gRPC API, and back.

A client writes them and a gateway reads them. Sampling parameters are matched by name, so a new one
needs no line here.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeAlias

from warmfleet.api import checks, limits
from warmfleet.api.checks import JsonReader
from warmfleet.api.conversation import ContentPart, Conversation, Message, normalize
from warmfleet.api.params import SamplingParams, StructuredOutputsParams
from warmfleet.api.request import Chat, Prompt, Request, new_request_id
from warmfleet.api.validation import validate
from warmfleet.core.errors import InvalidRequestError
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.wire.codec import optional
from warmfleet.wire.generation import Priority

GenerateMessage: TypeAlias = pb.GenerateRequest | pb.GenerateStreamRequest
PromptMessage: TypeAlias = GenerateMessage | pb.TokenizeRequest

_PRIORITIES = {
    pb.PRIORITY_UNSPECIFIED: Priority.ONLINE,
    pb.PRIORITY_ONLINE: Priority.ONLINE,
    pb.PRIORITY_BATCH: Priority.BATCH,
}


def read_request(
    message: PromptMessage, tenant: str, timeout_s: float | None, traceparent: str | None = None
) -> Request:
    """Returns the request in a message.

    It checks only what the message's types leave open, and the frontend checks the values.
    """
    special = optional(message, "add_special_tokens")
    if isinstance(message, pb.TokenizeRequest):
        return Request(
            _read_prompt(message),
            tenant=tenant,
            timeout_s=timeout_s,
            add_special_tokens=special,
            model=message.model,
        )
    return Request(
        _read_prompt(message),
        _read_params(message.sampling_params),
        request_id=message.request_id or new_request_id(),
        tenant=tenant,
        priority=read_priority(message.priority),
        timeout_s=timeout_s,
        add_special_tokens=special,
        model=message.model,
        traceparent=traceparent,
    )


def read_priority(value: pb.Priority.ValueType) -> Priority:
    """Returns the class that a message's `priority` names."""
    if value not in _PRIORITIES:
        raise InvalidRequestError("priority", f"has no value {value}.")
    return _PRIORITIES[value]


def _read_prompt(message: PromptMessage) -> Prompt:
    match message.WhichOneof("input"):
        case "prompt":
            return message.prompt
        case "prompt_token_ids":
            return message.prompt_token_ids.ids
        case "chat":
            return _read_chat(message.chat)
    raise InvalidRequestError("prompt", "set one of prompt, prompt_token_ids and chat.")


def _read_chat(chat: pb.Chat) -> Chat:
    """Returns a chat in OpenAI's shape. The parts that have no fixed shape come as JSON text."""
    reader = JsonReader()

    def read_object(field: str, source: str) -> dict[str, Any]:
        if not source:
            return {}
        value = reader.read(field, checks.text(field, source, limits.MAX_JSON_FIELD_CHARS))
        if not isinstance(value, dict):
            raise InvalidRequestError(field, "must be a JSON object.")
        return value

    def read_message(message: pb.ChatMessage) -> dict[str, Any]:
        extra = read_object("extra_json", message.extra_json)
        parts = [_read_part(part) for part in message.parts]
        if parts and message.content:
            raise InvalidRequestError("parts", "a message has either content or parts.")
        content = parts or message.content or extra.get("content", "")
        return {**extra, "role": message.role, "content": content}

    messages = checks.items("messages", chat.messages, limits.MAX_CHAT_ITEMS)
    tools = checks.items("tools_json", chat.tools_json, limits.MAX_CHAT_ITEMS)
    documents = checks.items("documents_json", chat.documents_json, limits.MAX_CHAT_ITEMS)
    choice = optional(chat, "tool_choice")
    return Chat(
        messages=[read_message(message) for message in messages],
        tools=[read_object("tools_json", tool) for tool in tools],
        add_generation_prompt=optional(chat, "add_generation_prompt") is not False,
        continue_final_message=chat.continue_final_message,
        template_kwargs=read_object("template_kwargs_json", chat.template_kwargs_json),
        tool_choice=read_object("tool_choice", choice) if choice and "{" in choice else choice,
        parallel_tool_calls=optional(chat, "parallel_tool_calls") is not False,
        reasoning_effort=optional(chat, "reasoning_effort"),
        split_reasoning=optional(chat, "split_reasoning"),
        documents=[read_object("documents_json", document) for document in documents],
        echo=chat.echo,
    )


def _read_part(part: pb.ContentPart) -> dict[str, Any]:
    match part.WhichOneof("part"):
        case "text":
            return {"type": "text", "text": part.text}
        case "image":
            return {"type": "image", "image": part.image}
        case "image_url":
            return {"type": "image", "url": part.image_url}
    return {"type": part.left_out}


def _read_params(message: pb.SamplingParams) -> SamplingParams:
    values: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    if message.HasField("structured_outputs"):
        parts = {field.name: value for field, value in message.structured_outputs.ListFields()}
        values["structured_outputs"] = StructuredOutputsParams(**parts)
    # Over gRPC an unset `max_tokens` means no limit, where Python's default is 16.
    values.setdefault("max_tokens", None)
    return SamplingParams(**values)


def write_prompt(request: Request) -> dict[str, Any]:
    """Returns the fields that every message with a prompt has, by name."""
    prompt = request.prompt
    special = request.add_special_tokens
    values: dict[str, Any] = {}
    if request.images:
        raise InvalidRequestError("multi_modal_data", "is only for `LLM`; send images in a chat.")
    if special is not None:
        values["add_special_tokens"] = checks.flag("add_special_tokens", special)
    if isinstance(prompt, str):
        values["prompt"] = checks.text("prompt", prompt)
    elif isinstance(prompt, Chat):
        values["chat"] = _write_chat(normalize(prompt))
    else:
        ids = checks.token_ids("prompt", prompt, checks.MAX_INT)
        values["prompt_token_ids"] = pb.TokenIds(ids=ids.tolist())
    return values


def write_request(request: Request) -> dict[str, Any]:
    """Validates a request, and returns the fields of either `GenerateMessage` by name."""
    is_batch = request.priority is Priority.BATCH
    return {
        **write_prompt(request),
        "sampling_params": _write_params(validate(request.params)),
        "request_id": checks.text("request_id", request.request_id),
        "model": checks.text("model", request.model),
        "priority": pb.PRIORITY_BATCH if is_batch else pb.PRIORITY_ONLINE,
    }


def _write_chat(chat: Chat) -> pb.Chat:
    if chat.template is not None:
        raise InvalidRequestError("chat_template", "is the gateway's to set, with --chat-template.")
    kwargs = chat.template_kwargs
    choice = chat.tool_choice
    if choice is not None:
        write = checks.dump_json if isinstance(choice, Mapping) else checks.text
        choice = write("tool_choice", choice)
    return pb.Chat(
        messages=[_write_message(each) for each in Conversation.read(chat.messages).messages],
        tools_json=[checks.dump_json("tools", tool) for tool in chat.tools or ()],
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        template_kwargs_json=checks.dump_json("chat_template_kwargs", kwargs) if kwargs else "",
        tool_choice=choice,
        parallel_tool_calls=checks.flag("parallel_tool_calls", chat.parallel_tool_calls),
        reasoning_effort=chat.reasoning_effort,
        split_reasoning=chat.split_reasoning,
        documents_json=[checks.dump_json("documents", each) for each in chat.documents or ()],
        echo=chat.echo,
    )


def _write_message(message: Message) -> pb.ChatMessage:
    extra = message.with_content(None)
    del extra["role"], extra["content"]
    extra_json = checks.dump_json("messages", extra) if extra else ""
    if not message.media:
        return pb.ChatMessage(role=message.role, content=message.text, extra_json=extra_json)
    parts = map(_write_part, message.parts)
    return pb.ChatMessage(role=message.role, parts=parts, extra_json=extra_json)


def _write_part(part: ContentPart) -> pb.ContentPart:
    if isinstance(part, str):
        return pb.ContentPart(text=part)
    if part.source is None:
        return pb.ContentPart(left_out=part.kind)
    if isinstance(part.source, str):
        return pb.ContentPart(image_url=part.source)
    from warmfleet.models.image_files import file_of  # A client should import quickly.

    return pb.ContentPart(image=file_of(part.field, part.source))


def _write_params(params: SamplingParams) -> pb.SamplingParams:
    values = {field.name: getattr(params, field.name) for field in fields(params)}
    constraint = params.structured_outputs
    if constraint is not None:
        parts = {field.name: getattr(constraint, field.name) for field in fields(constraint)}
        values["structured_outputs"] = pb.StructuredOutputs(**parts)
    return pb.SamplingParams(**values)
