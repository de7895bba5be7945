"""The typed conversation that every interface reads its messages into, and the chat around it.

Messages and Responses build a `Conversation` from their own blocks and items. Chat completions,
gRPC and Python have messages in OpenAI's shape, which `Conversation.read` checks. Each part
remembers the field that it came from, so a refusal can name that field as its caller wrote it:

    {"input": [{"role": "user", "content": [{"type": "input_image", ...}]}]}

    Message(role="user", parts=(Media("image", "input[0].content[0]", url),), field="input[0]")
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias, overload

from warmfleet.api import checks
from warmfleet.api.checks import JsonReader
from warmfleet.api.limits import MAX_CHAT_ITEMS, MAX_JSON_DEPTH
from warmfleet.core.errors import InvalidRequestError

# A message in OpenAI's shape, which is also the shape that a template takes.
MessageDict: TypeAlias = Mapping[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The keys under which clients send earlier reasoning, and templates read it.
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")

_MAX_ROLE_CHARS = 64
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_BARE_MESSAGE_SIZE = checks.json_size("messages", {"role": "", "content": ""}, checks.MAX_INT)
_ARGUMENTS_DEPTH = 4  # within a message, its calls, a call and its function
_TEXT_AND_IMAGES = "text, and images that come as data or by URL"
_TEXT_PARTS = ("text", "refusal", "input_text", "output_text")

# The kind of media that each type of content part holds, under OpenAI's and vLLM's names.
_MEDIA_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_embeds", "image_pil"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("file", "input_file"), "file"),
}
# The keys under which a part has its image: OpenAI's, vLLM's, and the two of transformers.
_IMAGE_KEYS = ("image_url", "image_pil", "image", "url")


@dataclass(frozen=True, slots=True)
class Media:
    """Stands for an image, audio, a video or a file. Only an image's content is kept."""

    kind: str
    field: str = dataclasses.field(compare=False)
    # A URL, or from Python a file's bytes or a PIL image. Only a model that reads it checks it.
    source: object = dataclasses.field(default=None, repr=False)


ContentPart: TypeAlias = str | Media


@dataclass(frozen=True, slots=True)
class PastCall:
    """A call to a tool that the assistant made earlier in the conversation."""

    name: str
    arguments: str | Mapping[str, Any]  # OpenAI's clients send a string of JSON.
    sent: Mapping[str, Any]  # the whole call, since a template may read or print any key of it

    @classmethod
    def of(cls, call_id: str, name: str, arguments: str) -> Self:
        """Makes a call with the keys that OpenAI's clients send, in their order."""
        return cls(name, arguments, sent={"id": call_id, "type": "function", "function": {}})

    @property
    def id(self) -> str:
        """The id by which a result refers to the call, or an empty string."""
        return str(self.sent.get("id", ""))

    def as_dict(self, reader: JsonReader | None = None) -> dict[str, Any]:
        """Writes the call in OpenAI's shape. With a `reader`, its arguments are parsed."""
        arguments = self.arguments
        if reader is not None and isinstance(arguments, str):
            arguments = _parse_arguments(arguments, reader)
        function = {**self.sent["function"], "name": self.name, "arguments": arguments}
        return {**self.sent, "function": function}


@dataclass(frozen=True, slots=True)
class Message:
    """One checked message of a conversation."""

    role: str
    parts: tuple[ContentPart, ...]
    calls: tuple[PastCall, ...]
    # Every key but `tool_calls`, in the caller's order, since a template may read or print any.
    # `role` and `content` only hold their places here.
    keys: Mapping[str, Any]
    field: str = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls,
        role: str,
        parts: Sequence[ContentPart],
        field: str,
        calls: Sequence[PastCall] = (),
        **other_keys: str,
    ) -> Self:
        """Makes a message from checked parts, without empty keys or empty texts among media."""
        kept = tuple(filter(None, parts)) if _has_media(parts) else (_joined(parts),)
        keys: dict[str, Any] = {"role": None, "content": None}
        keys |= {key: value for key, value in other_keys.items() if value}
        return cls(role=role, parts=kept, calls=tuple(calls), keys=keys, field=field)

    @property
    def text(self) -> str:
        """The content as a model of text reads it, with a note in the place of any media."""
        return _joined(self.parts)

    @property
    def media(self) -> list[Media]:
        """The parts that are not text."""
        return [part for part in self.parts if isinstance(part, Media)]

    @property
    def images(self) -> list[Media]:
        """The images that came with their content, unlike one that is named by a file's id."""
        return [part for part in self.media if _is_image(part)]

    @property
    def answered_call_id(self) -> str:
        """The id of the call whose result this is, or an empty string."""
        return str(self.keys.get("tool_call_id", ""))

    @property
    def has_reasoning(self) -> bool:
        """Whether earlier reasoning comes with the message, under a key or within its text."""
        if any(self.keys.get(key) for key in REASONING_KEYS):
            return True
        return "</think>" in self.text

    def without_reasoning(self) -> Self:
        """Returns a copy that lacks the key `reasoning`."""
        keys = {key: value for key, value in self.keys.items() if key != "reasoning"}
        return replace(self, keys=keys)

    def as_dict(self) -> dict[str, Any]:
        """Writes the message in OpenAI's shape, which `read_message` reads back unchanged."""
        content: object = self.text
        if _has_media(self.parts):
            content = [_part_as_dict(part) for part in self.parts]
        return self.with_content(content)

    def for_template(self, reader: JsonReader, stand_ins: Iterator[str] | None) -> dict[str, Any]:
        """Writes the message with a string of content, and with its calls' arguments parsed."""
        if stand_ins is None or not _has_media(self.parts):
            return self.with_content(self.text, reader)
        # As in transformers, nothing comes between an image and the text around it.
        pieces: list[str] = []
        for is_image, run in itertools.groupby(self.parts, _is_image):
            if is_image:
                pieces += [next(stand_ins) for _ in run]
            else:
                pieces.append(_joined(list(run), _TEXT_AND_IMAGES))
        return self.with_content("".join(pieces), reader)

    def with_content(self, content: object, reader: JsonReader | None = None) -> dict[str, Any]:
        """Writes the message in OpenAI's shape, with this as its content."""
        written = {**self.keys, "role": self.role, "content": content}
        if self.calls:
            written["tool_calls"] = [call.as_dict(reader) for call in self.calls]
        return written


@dataclass(frozen=True, slots=True)
class Conversation(Sequence[MessageDict]):
    """The checked messages of a chat.

    Indexing or iterating gives them in OpenAI's shape, so a conversation can stand wherever a
    caller's own list of messages can.
    """

    messages: tuple[Message, ...]
    field: str = "messages"

    @classmethod
    def read(cls, messages: object) -> "Conversation":
        """Checks a list of messages in OpenAI's shape. A conversation is returned as it is."""
        if isinstance(messages, Conversation):
            return messages
        listed = checks.items("messages", messages, MAX_CHAT_ITEMS)
        read = (read_message(f"messages[{index}]", each) for index, each in enumerate(listed))
        return cls(tuple(read))

    def __len__(self) -> int:
        return len(self.messages)

    def __iter__(self) -> Iterator[MessageDict]:
        return (message.as_dict() for message in self.messages)

    @overload
    def __getitem__(self, index: int) -> MessageDict: ...

    @overload
    def __getitem__(self, index: slice) -> "Conversation": ...

    def __getitem__(self, index: int | slice) -> "MessageDict | Conversation":
        if isinstance(index, slice):
            return Conversation(self.messages[index], self.field)
        return self.messages[index].as_dict()

    def followed_by(self, message: Message) -> "Conversation":
        """Returns a copy with one more message."""
        return Conversation((*self.messages, message), self.field)

    @property
    def images(self) -> list[Media]:
        """The images of all the messages, in order."""
        return [image for message in self.messages for image in message.images]

    def for_template(self, stand_ins: Iterator[str] | None = None) -> list[MessageDict]:
        """Writes the messages as a template takes them.

        For a model that reads images, `stand_ins` gives the word that holds each one's place.
        """
        reader = JsonReader()  # Its limit is on all the arguments together.
        return [message.for_template(reader, stand_ins) for message in self.messages]

    def media_notes(self, reads_images: bool) -> tuple[str, ...]:
        """Returns what a reply should tell its caller about the media that was left out."""
        parts = (part for message in self.messages for part in _left_out(message, reads_images))
        counts = Counter(part.kind for part in parts)
        return tuple(
            f"This model reads only {_readable(reads_images)}, so it saw a note in place of "
            f"{count} {kind} {'part' if count == 1 else 'parts'} of the conversation."
            for kind, count in counts.items()
        )

    def check(self) -> None:
        """Refuses a conversation that is empty or too long."""
        checks.items(self.field, self.messages, MAX_CHAT_ITEMS)
        if not self.messages:
            raise InvalidRequestError(self.field, "must not be empty.")

    def check_media(self, continues_last: bool, reads_images: bool) -> None:
        """Refuses a conversation that asks the model about media which it cannot read.

        An agent sends its whole history at every step, so refusing a screenshot that a tool once
        returned would end its work. Only media in the question that is still open is refused.
        """
        finished = self.messages[:-1] if continues_last else self.messages
        spoken = (each for each in reversed(finished) if each.role in ("user", "assistant"))
        last = next(spoken, None)
        if last is None or last.role != "user":
            return
        for media in _left_out(last, reads_images):
            problem = (
                f"the newest user turn has {media.kind} content; "
                f"this model reads only {_readable(reads_images)}."
            )
            raise InvalidRequestError(media.field, problem)


def _left_out(message: Message, reads_images: bool) -> list[Media]:
    """Returns the media of a message that a model cannot read."""
    return [part for part in message.media if not (reads_images and _is_image(part))]


def _readable(reads_images: bool) -> str:
    return _TEXT_AND_IMAGES if reads_images else "text"


def read_message(field: str, message: object) -> Message:
    """Checks one message in OpenAI's shape."""
    if not isinstance(message, checks.MAPPINGS):
        raise InvalidRequestError(field, "each message must be an object.")
    # Templates ask whether a key is there, and clients send null for one that is not.
    keys = {key: value for key, value in message.items() if value is not None}
    role = checks.text(f"{field}.role", keys.get("role"), _MAX_ROLE_CHARS, empty=False)
    role = _ROLE_ALIASES.get(role, role)
    content = keys.get("content") or keys.get("refusal") or keys.get("content", "")
    parts = _read_parts(f"{field}.content", content)

    calls = []
    if "tool_calls" in keys:
        for index, call in enumerate(checks.items(f"{field}.tool_calls", keys.pop("tool_calls"))):
            calls.append(_read_call(f"{field}.tool_calls[{index}]", call))
    if "function_call" in keys:  # OpenAI's older form of a single call
        calls.append(_read_call(f"{field}.function_call", {"function": keys.pop("function_call")}))
    if calls and role != "assistant":
        raise InvalidRequestError(f"{field}.tool_calls", "only an assistant's message has calls.")

    keys["role"] = None
    keys["content"] = None
    return Message(role=role, parts=parts, calls=tuple(calls), keys=keys, field=field)


def _read_parts(field: str, content: object) -> tuple[ContentPart, ...]:
    if isinstance(content, str):
        return (checks.text(field, content),)
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(field, "must be a string or a list of parts.")
    parts = tuple(_read_part(f"{field}[{index}]", part) for index, part in enumerate(content))
    return parts if _has_media(parts) else (_joined(parts),)


def _read_part(field: str, part: object) -> ContentPart:
    if not isinstance(part, Mapping):
        return checks.text(field, part)
    kind = _media_kind(part)
    if kind is not None:
        return read_image(field, part) if kind == "image" else Media(kind, field)
    if part.get("type") not in _TEXT_PARTS:
        raise InvalidRequestError(field, "a part must be text, an image, audio or a file.")
    key = "refusal" if part["type"] == "refusal" else "text"
    return checks.text(f"{field}.{key}", part.get(key))


def read_image(field: str, part: Mapping[str, Any]) -> Media:
    """Reads the part of a chat or of a Responses item that holds an image."""
    source = _source_of(part)
    return Media("image", field, checks.text(field, source) if isinstance(source, str) else source)


def _source_of(part: Mapping[str, Any]) -> object:
    source = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    # Any other JSON is no image, and may be nested too deep to be stored.
    return None if isinstance(source, Mapping | list) else source


def _read_call(field: str, call: object) -> PastCall:
    if not (
        isinstance(call, checks.MAPPINGS) and isinstance(call.get("function"), checks.MAPPINGS)
    ):
        raise InvalidRequestError(field, "each call must have a function.")
    name = checks.text(f"{field}.function.name", call["function"].get("name") or "")
    arguments = call["function"].get("arguments")
    if arguments is None:
        arguments = {}
    elif not isinstance(arguments, str | Mapping):
        arguments = checks.dump_json(f"{field}.function.arguments", arguments)
    sent = {key: value for key, value in call.items() if value is not None}
    sent.setdefault("type", "function")
    return PastCall(name, arguments, sent)


def _parse_arguments(arguments: str, reader: JsonReader) -> str | Mapping[str, Any]:
    """Returns the object that a call's arguments spell, or their text if they spell none.

    What a model wrote earlier may have been cut short, or be no JSON object at all. That must not
    end the conversation.
    """
    if not arguments:
        return {}
    try:
        parsed = reader.read("arguments", arguments)
        # JSON that parses may still be too deep, or hold NaN or half of a surrogate pair.
        if arguments.count("{") + arguments.count("[") + _ARGUMENTS_DEPTH >= MAX_JSON_DEPTH:
            checks.json_size("arguments", parsed, len(arguments), _ARGUMENTS_DEPTH)
        checks.dump_json("arguments", parsed)
    except InvalidRequestError:
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def _has_media(parts: Sequence[ContentPart]) -> bool:
    return any(isinstance(part, Media) for part in parts)


def _is_image(part: ContentPart) -> bool:
    return isinstance(part, Media) and part.source is not None


def _joined(parts: Sequence[ContentPart], readable: str = "text") -> str:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    texts = [part if isinstance(part, str) else _media_note(part.kind, readable) for part in parts]
    return "\n".join(texts)


def _part_as_dict(part: ContentPart) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.source is None:
        return {"type": part.kind}
    return {"type": "image_url", "image_url": {"url": part.source}}


def _media_kind(part: object) -> str | None:
    part_type = part.get("type") if isinstance(part, Mapping) else None
    return _MEDIA_PARTS.get(part_type) if isinstance(part_type, str) else None


def _media_note(kind: str, readable: str = "text") -> str:
    return f"[{kind} left out: this model reads only {readable}]"


@dataclass(frozen=True, slots=True)
class Chat:
    """A prompt that a chat template renders: messages, tools, and how to answer them.

    Its values may come straight from a user. `normalize` checks them.
    """

    messages: Sequence[MessageDict]  # a `Conversation`, or a caller's own list
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # leaves the last message open; no generation prompt
    template_kwargs: Mapping[str, Any] | None = None
    template: str | None = None  # Jinja source. Never take it from the network.
    # As OpenAI's. With None, tools may have any shape; calls are read, and nothing is enforced.
    tool_choice: str | Mapping[str, Any] | None = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    # True: reasoning is given apart, and a constraint binds after it. False: it is part of the
    # text. None: it is given apart, but a constraint binds at once, so that the whole text fits.
    # An effort, a thinking budget or `Preparer.always_splits_reasoning` makes it True.
    split_reasoning: bool | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    echo: bool = False  # an answer starts with the last message, if that is of the same role


def normalize(chat: Chat) -> Chat:
    """Checks a chat, and returns a copy whose messages are a `Conversation`.

    Normalising twice changes nothing, so a client may do it before a gateway does.
    """
    conversation = Conversation.read(chat.messages)
    continues_last = checks.flag("continue_final_message", chat.continue_final_message)
    wants_prompt = checks.flag("add_generation_prompt", chat.add_generation_prompt)
    conversation.check()
    return replace(
        chat,
        messages=conversation,
        tools=_objects("tools", chat.tools),
        documents=_objects("documents", chat.documents),
        echo=checks.flag("echo", chat.echo),
        add_generation_prompt=wants_prompt and not continues_last,
        continue_final_message=continues_last,
        reasoning_effort=check_effort("reasoning_effort", chat.reasoning_effort),
        template_kwargs=check_template_kwargs(chat.template_kwargs),
    )


def check_effort(field: str, effort: object) -> str | None:
    """Returns a reasoning effort if it is None or one of `EFFORTS`, and refuses it otherwise."""
    if effort is None:
        return None
    if effort not in EFFORTS:
        raise InvalidRequestError(field, f"must be one of {', '.join(EFFORTS)}.")
    return str(effort)


def check_template_kwargs(values: object) -> Mapping[str, Any]:
    """Returns the variables for a template, unless one would replace what the chat sets."""
    field = "chat_template_kwargs"
    if values is None:
        return {}
    if not (isinstance(values, Mapping) and all(isinstance(key, str) for key in values)):
        raise InvalidRequestError(field, "must be an object.")
    for name in _RESERVED_VARIABLES:
        if name in values:
            raise InvalidRequestError(field, f"must not set {name}.")
    return values


def _objects(field: str, value: object) -> list[Mapping[str, Any]] | None:
    """Checks a list of objects, and returns None in the place of an empty one."""
    listed = [] if value is None else list(checks.items(field, value, MAX_CHAT_ITEMS))
    if not all(isinstance(item, Mapping) for item in listed):
        raise InvalidRequestError(field, f"each {field.removesuffix('s')} must be an object.")
    return listed or None


def chat_size(chat: Chat, limit: int) -> int:
    """Estimates the characters that a prompt will have of `chat`, and stops once past `limit`."""
    size = (
        checks.json_size("tools", chat.tools, limit)
        + checks.json_size("documents", chat.documents, limit)
        + checks.json_size("chat_template_kwargs", chat.template_kwargs, limit)
    )
    if not isinstance(chat.messages, list | tuple | Conversation):
        return size + checks.json_size("messages", chat.messages, limit)
    messages = chat.messages.messages if isinstance(chat.messages, Conversation) else chat.messages
    for message in messages:
        if size > limit:
            break
        size += _message_size(message, limit - size)
    return size


def _message_size(message: object, limit: int) -> int:
    """Measures a message without the bytes of its media, which never reach the prompt."""
    if isinstance(message, Message):
        if len(message.keys) == 2 and not message.calls:  # It has only a role and content.
            return _BARE_MESSAGE_SIZE + len(message.role) + len(message.text)
        return checks.json_size("messages", message.with_content(message.text), limit)
    if not (
        isinstance(message, checks.MAPPINGS) and isinstance(message.get("content"), list | tuple)
    ):
        return checks.json_size("messages", message, limit)
    size = checks.json_size("messages", {**message, "content": None}, limit)
    for part in message["content"]:
        if size > limit:
            break
        kind = _media_kind(part)
        shown = part if kind is None else _media_note(kind)
        size += checks.json_size("messages", shown, limit - size)
    return size


def image_sources(chat: Chat) -> list[object]:
    """Returns the source of each of a chat's images. Nothing need have checked the chat yet."""
    if isinstance(chat.messages, Conversation):
        return [image.source for image in chat.messages.images]
    messages = chat.messages if isinstance(chat.messages, Sequence) else ()
    contents = (each.get("content") for each in messages if isinstance(each, checks.MAPPINGS))
    lists = (content for content in contents if isinstance(content, list | tuple))
    return [_source_of(part) for parts in lists for part in parts if _media_kind(part) == "image"]


def echo_of(chat: Chat) -> str:
    """Returns what `Chat.echo` puts before an answer."""
    last = read_message("messages", chat.messages[-1])
    is_new_turn = chat.add_generation_prompt and not chat.continue_final_message
    if is_new_turn and last.role != "assistant":
        return ""
    return last.text
