"""Digests each part of a chat, in the order that its template showed them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson
from xxhash import xxh3_64_intdigest as digest

from warmfleet.advice import parts
from warmfleet.advice.parts import PART, ROLES
from warmfleet.api.conversation import content_text
from warmfleet.api.request import Chat
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.frontend.prepared import Prepared

# Turns a position among a prompt's tokens into a character offset within one of its parts.

_LANDMARK_TOKENS = 6  # are enough text to recognise a place by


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
        return content_text(item.get("content") or "")
    return json.dumps(item, ensure_ascii=False, default=_as_json)


def _as_json(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


def _nearest_start(text: str, piece: str, position: int) -> int | None:
    """Returns the start of the occurrence of `piece` in `text` that is nearest to `position`."""
    position = max(position, 0)
    earlier = text.rfind(piece, 0, position + len(piece))
    later = text.find(piece, position)
    starts = [start for start in (earlier, later) if start >= 0]
    return min(starts, key=lambda start: abs(start - position), default=None)


# Digests each part of a chat, in the order that its template showed them.

_ROLES = {name: ROLES.index(name) for name in ROLES[parts.SYSTEM :]} | {"developer": parts.SYSTEM}
_ANCHOR_CHARS = 24
_UNESCAPED = re.compile(r"[\w ,.]+")
_MAX_JSON_CHARS = 2**16  # Parsing holds the interpreter's lock.
_MAX_SEARCHED_CHARS = 2**24  # in vain, for messages that a template does not show as they are


def outline(prepared: Prepared, root: bytes) -> bytes:
    """Nothing for a prompt that is not a whole chat."""
    chat, text = prepared.request.prompt, prepared.prompt_text
    if not (isinstance(chat, Chat) and text) or prepared.request.params.truncate_prompt_tokens:
        return b""
    seed = int.from_bytes(root[:8])
    lists = [
        _listed(role, items, text, seed)
        for role, items in ((parts.TOOLS, chat.tools), (parts.DOCUMENTS, chat.documents))
        if items
    ]
    lists.sort(reverse=True)
    rows, cursor, searched = [], 0, 0
    for message in chat.messages:
        role = _ROLES.get(message["role"], parts.OTHER)
        content = content_text(message.get("content") or "")
        said, meant, anchor = _spellings(content, message.get("tool_calls"))
        start = end = cursor
        # A template may trim a message, or cut reasoning off its head.
        for piece in (anchor, anchor[-_ANCHOR_CHARS:]) if searched < _MAX_SEARCHED_CHARS else ():
            if (at := text.find(piece, cursor)) >= 0:
                start, end = at, at + len(piece)
                break
            searched += len(text) - cursor
        while lists and (lists[-1][0] < start if lists[-1][0] >= 0 else role != parts.SYSTEM):
            rows.append(lists.pop()[1])
        value = digest(said, seed ^ role)
        meaning = value if meant is said else digest(meant, seed ^ role)
        shown = digest(text[cursor:end].encode(), seed)
        has_reasoning = role == parts.ASSISTANT and _has_reasoning(message, content)
        rows.append(PART.pack(role, value, meaning, shown, len(said), has_reasoning))
        cursor = end
    return b"".join([*rows, *(packed for _, packed in reversed(lists))])


def _listed(role: int, items: Sequence[Any], text: str, seed: int) -> tuple[int, bytes]:
    """Where the text has them, or -1, and their parts."""
    rows = []
    for item in items:
        said, meant = _json(item), _json(item, orjson.OPT_SORT_KEYS)
        rows.append(PART.pack(role, digest(said, seed), digest(meant, seed), 0, len(said), False))
    first = items[0].get("function") or items[0]
    phrases = _UNESCAPED.findall(max(_strings(first), key=len, default="")[: 8 * _ANCHOR_CHARS])
    anchor = max(phrases, key=len, default="").strip()
    return text.find(anchor) if anchor else -1, b"".join(rows)


def _strings(item: object) -> Iterator[str]:
    values = item.values() if isinstance(item, Mapping) else ()
    return (value for value in values if isinstance(value, str))


def _spellings(content: str, calls: Sequence[Any] | None) -> tuple[bytes, bytes, str]:
    """A message as it is, the same with sorted JSON, and the last text that must be shown of it."""
    said = meant = content.encode()
    anchor = content.strip()
    if (value := _parsed(anchor)) is not anchor:
        meant = _json(value, orjson.OPT_SORT_KEYS)
    if calls:
        functions = [call["function"] for call in calls]
        plain = [(each.get("name"), _parsed(each.get("arguments"))) for each in functions]
        said, meant = said + _json(plain), meant + _json(plain, orjson.OPT_SORT_KEYS)
        anchor = anchor or str(plain[0][0])
    return said, meant, anchor


def _parsed(value: object) -> object:
    """What a string of JSON holds. Anything else is left as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")) and len(value) <= _MAX_JSON_CHARS:
        try:
            return orjson.loads(value)
        except orjson.JSONDecodeError:
            pass
    return value


def _json(value: object, option: int = 0) -> bytes:
    try:
        return orjson.dumps(value, _plain, option)
    except TypeError:  # An integer of over 64 bits, say. Its rendering still shows a change.
        return b"?"


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)


def _has_reasoning(message: Mapping[str, Any], content: str) -> bool:
    given = message.get("reasoning") or message.get("reasoning_content") or message.get("thinking")
    return bool(given) or "</think>" in content
