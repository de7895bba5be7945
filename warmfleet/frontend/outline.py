"""Relates a rendered prompt to the messages, tools and documents that it was made of.

The advice on cache misses needs this twice. `outline` digests each of those parts, so that the
first one that differs between two prompts can be found. `char_offset` then says where in that part
the prompt stopped matching the cache.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
from xxhash import xxh3_64_intdigest as digest

from warmfleet.advice import parts
from warmfleet.advice.parts import PART, ROLES
from warmfleet.api.conversation import Chat, Conversation, Message, read_message
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.frontend.prepared import Prepared

_ROLE_NUMBERS = {name: ROLES.index(name) for name in ROLES[parts.SYSTEM :]}
_ANCHOR_CHARS = 24
_UNESCAPED = re.compile(r"[\w ,.]+")  # reads the same whether or not a template writes it as JSON
_MAX_JSON_CHARS = 2**16  # Parsing holds the interpreter's lock.
_MAX_SEARCHED_CHARS = 2**24  # in vain, for messages that a template does not show as they are
_LANDMARK_TOKENS = 6  # are enough text to recognise a place by


def outline(prepared: Prepared, root: bytes) -> bytes:
    """Packs an `advice.parts.Part` for each part of a chat, in the order that the prompt has them.

    The digests are seeded with `root`. A prompt that is not a whole chat has an empty outline.
    """
    chat = prepared.request.prompt
    text = prepared.prompt_text
    if not (isinstance(chat, Chat) and text) or prepared.request.params.truncate_prompt_tokens:
        return b""
    seed = int.from_bytes(root[:8])
    lists = [
        _digest_list(role, items, text, seed)
        for role, items in ((parts.TOOLS, chat.tools), (parts.DOCUMENTS, chat.documents))
        if items
    ]
    lists.sort()

    finder = _MessageFinder(text)
    image_digests = (image.digest for image in prepared.prompt.images)
    packed = []
    for message in Conversation.read(chat.messages).messages:
        role = _ROLE_NUMBERS.get(message.role, parts.OTHER)
        forms = _forms_of(message)
        around_images = 0
        if prepared.prompt.images and message.images:
            around_images = digest(forms.sent, seed ^ role)
            forms = _with_images(forms, message, image_digests)
        previous_end = finder.end
        start = finder.advance_to(forms.anchor)
        while lists and lists[0].precedes(start, role):
            packed.append(lists.pop(0).packed)

        value = digest(forms.sent, seed ^ role)
        meaning = value if forms.canonical is forms.sent else digest(forms.canonical, seed ^ role)
        shown = digest(text[previous_end : finder.end].encode(), seed)
        has_reasoning = role == parts.ASSISTANT and message.has_reasoning
        part = (role, value, meaning, shown, len(forms.sent), has_reasoning, around_images)
        packed.append(PART.pack(*part))
    packed += [each.packed for each in lists]
    return b"".join(packed)


class _MessageFinder:
    """Finds the messages in a rendered prompt, one after another."""

    def __init__(self, text: str) -> None:
        self.end = 0  # of the last message that was found
        self._text = text
        self._num_searched_chars = 0

    def advance_to(self, anchor: str) -> int:
        """Moves past the next `anchor` and returns its start. With none, it stays where it is."""
        if self._num_searched_chars >= _MAX_SEARCHED_CHARS:
            return self.end
        # Searching for a long text takes long to set up, and it is nearly always where it begins.
        start = self._text.find(anchor[:_ANCHOR_CHARS], self.end)
        if start >= 0 and self._text.startswith(anchor, start):
            self.end = start + len(anchor)
            return start
        # A template may trim a message, or cut reasoning off its head, so its tail is tried too.
        for piece in (anchor, anchor[-_ANCHOR_CHARS:]):
            start = self._text.find(piece, self.end)
            if start >= 0:
                self.end = start + len(piece)
                return start
            self._num_searched_chars += len(self._text) - self.end
        return self.end


@dataclass(frozen=True, slots=True, order=True)
class _DigestedList:
    """The parts of all the tools, or of all the documents."""

    position: int  # in the prompt's text, or -1 if the list was not found there
    packed: bytes

    def precedes(self, start: int, role: int) -> bool:
        """Tells whether the prompt has this list before the message that begins at `start`."""
        if self.position < 0:  # Most templates show it right after the system prompt.
            return role != parts.SYSTEM
        return self.position < start


def _digest_list(role: int, items: Sequence[Any], text: str, seed: int) -> _DigestedList:
    packed = []
    for item in items:
        sent = _json(item)
        canonical = _json(item, orjson.OPT_SORT_KEYS)
        value = digest(sent, seed)
        meaning = digest(canonical, seed)
        packed.append(PART.pack(role, value, meaning, 0, len(sent), False, 0))
    anchor = _plain_phrase(items[0].get("function") or items[0])
    return _DigestedList(text.find(anchor) if anchor else -1, b"".join(packed))


def _plain_phrase(item: object) -> str:
    """Returns a phrase of a tool or a document by which to find it in the prompt."""
    values = item.values() if isinstance(item, Mapping) else ()
    longest = max((value for value in values if isinstance(value, str)), key=len, default="")
    phrases = _UNESCAPED.findall(longest[: 8 * _ANCHOR_CHARS])
    return str(max(phrases, key=len, default="")).strip()


@dataclass(slots=True)
class _MessageForms:
    """The forms of a message that are digested or searched for."""

    sent: bytes
    canonical: bytes  # the same, with the keys of any JSON in it sorted
    anchor: str  # the last text that the prompt must show of it


def _forms_of(message: Message) -> _MessageForms:
    text = message.text
    sent = text.encode()
    anchor = text.strip()
    parsed = _parsed(anchor)
    canonical = sent if parsed is anchor else _json(parsed, orjson.OPT_SORT_KEYS)
    if message.calls:
        calls = [(call.name, _parsed(call.arguments)) for call in message.calls]
        sent += _json(calls)
        canonical += _json(calls, orjson.OPT_SORT_KEYS)
        anchor = anchor or message.calls[0].name
    return _MessageForms(sent=sent, canonical=canonical, anchor=anchor)


def _with_images(forms: _MessageForms, message: Message, digests: Iterator[bytes]) -> _MessageForms:
    """Adds the digests of a message's images, which cut its text in the prompt."""
    images = b"".join(next(digests) for _ in message.images)
    texts = [part.strip() for part in message.parts if isinstance(part, str)]
    anchor = texts[-1] if texts else ""
    return _MessageForms(forms.sent + images, forms.canonical + images, anchor)


def _parsed(value: object) -> object:
    """Returns what a string of JSON holds, and any other value as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")) and len(value) <= _MAX_JSON_CHARS:
        try:
            return orjson.loads(value)
        except orjson.JSONDecodeError:
            pass
    return value


def _json(value: object, option: int = 0) -> bytes:
    try:
        return orjson.dumps(value, _as_json_value, option)
    except TypeError:  # An integer of over 64 bits, say. Its rendering still shows a change.
        return b"?"


def _as_json_value(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


def char_offset(prepared: Prepared, tokenizer: Tokenizer, where: str, token: int) -> int | None:
    """Returns how many characters of the part `where` come before the prompt's token `token`.

    A token ahead of the part gives 0, and one behind it gives the part's length. The result is
    None for a prompt of token ids, and when the template has rewritten the part beyond recognition.
    """
    rendered = prepared.prompt_text
    part = _text_of_part(prepared, where)
    if not rendered or not part or prepared.request.params.truncate_prompt_tokens:
        return None

    # A token may end inside a character, which then decodes to U+FFFD.
    before = tokenizer.decode(prepared.tokens[:token]).rstrip("\ufffd")
    landmark = tokenizer.decode(prepared.tokens[token : token + _LANDMARK_TOKENS]).strip("\ufffd")

    # Decoding does not always give the text back: a tokenizer may add a start token, or normalise
    # accents. So the decoded length is an estimate, and the landmark corrects it.
    position = _nearest_start(rendered, landmark, len(before))
    if position is None:
        position = len(before)

    shown = part.strip()  # Many templates trim a message.
    start = _nearest_start(rendered, shown, position - len(shown) // 2)
    if start is None:
        # The template escaped or indented the part. The landmark may still be in it as it is.
        return part.index(landmark) if landmark and part.count(landmark) == 1 else None
    if position <= start:
        return 0
    num_trimmed = len(part) - len(part.lstrip())
    return num_trimmed + min(position - start, len(shown))


def _text_of_part(prepared: Prepared, where: str) -> str | None:
    """Returns the text that an offset counts in: a message's content, or a tool's JSON."""
    chat = prepared.request.prompt
    if not isinstance(chat, Chat):
        return chat if isinstance(chat, str) else None
    field, _, index = where.removesuffix("]").partition("[")
    lists = {"messages": chat.messages, "tools": chat.tools, "documents": chat.documents}
    items = lists.get(field)
    # A tool that was removed from the end of its list has no text in this prompt.
    if not items or int(index) >= len(items):
        return None
    item = items[int(index)]
    if field == "messages":
        message = read_message(where, item)
        if prepared.prompt.images and message.images:  # An offset counts only in its texts.
            return "\n".join(part for part in message.parts if isinstance(part, str))
        return message.text
    return json.dumps(item, ensure_ascii=False, default=_as_json_value)


def _nearest_start(text: str, piece: str, position: int) -> int | None:
    """Returns the start of the occurrence of `piece` in `text` that is nearest to `position`."""
    position = max(position, 0)
    earlier = text.rfind(piece, 0, position + len(piece))
    later = text.find(piece, position)
    starts = [start for start in (earlier, later) if start >= 0]
    return min(starts, key=lambda start: abs(start - position), default=None)
