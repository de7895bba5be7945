"""Turns a position among a prompt's tokens into a character offset within one of its parts."""

import json
from collections.abc import Mapping

from warmfleet.frontend.conversation import content_text
from warmfleet.frontend.request import Chat, Prepared
from warmfleet.frontend.tokenizer import Tokenizer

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
