"""Finds which message, tool or document is the first to differ between two chats, and how.

No text is kept. A chat is a list of *parts*, each of which is a few digests of one message, tool
or document, in the order in which the chat's template shows them.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfleet.advice.causes import Difference
from warmfleet.wire.advice import Cause

# A part's `role` is a position here. The last stands for any other role of a message.
ROLES = ("tools", "documents", "system", "user", "assistant", "tool", "")
TOOLS = ROLES.index("tools")
DOCUMENTS = ROLES.index("documents")
SYSTEM = ROLES.index("system")  # Roles from this one on are those of messages.
ASSISTANT = ROLES.index("assistant")
OTHER = ROLES.index("")

PART = struct.Struct("<BQQQI?Q")  # packs the fields of a `Part`
_MEANING = np.dtype(
    {
        "names": ["meaning"],
        "formats": ["<u8"],
        "offsets": [struct.calcsize("<BQ")],
        "itemsize": PART.size,
    }
)


class Part(NamedTuple):
    """Stands for one message, tool or document of a chat."""

    role: int
    value: int  # a digest of what the caller sent
    meaning: int  # the same, but equal for JSON that differs only in key order and spacing
    shown: int  # for a message, of the rendered text from the end of the one before to its own
    num_bytes: int
    has_reasoning: bool
    around_images: int  # a digest of all but the images of a message that has some, and else 0


def first_difference(new_parts: bytes, old_parts: bytes) -> Difference | None:
    """Returns the first part of the new chat that is to blame for a miss.

    Returns None if there is no such part, or if either prompt is not a chat.
    """
    new = _unpack(new_parts)
    old = _unpack(old_parts)
    if not (new and old):
        return None
    index = _count_equal_messages(_messages(new), _messages(old))
    for role in _lists_to_check(new, old, index):
        difference = _difference_in_list(new, old, role)
        if difference is not None:
            return difference
    return _difference_in_message(new, old, index)


def meanings(parts: bytes) -> NDArray[np.uint64]:
    """Returns the `meaning` of each of a chat's packed parts."""
    return np.frombuffer(parts, _MEANING)["meaning"]


def _unpack(parts: bytes) -> list[Part]:
    return list(map(Part._make, PART.iter_unpack(parts)))


def _messages(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if part.role >= SYSTEM]


def _count_equal_messages(new: Sequence[Part], old: Sequence[Part]) -> int:
    """Counts the leading messages that were both sent alike and rendered alike."""
    for index, (ours, theirs) in enumerate(zip(new, old, strict=False)):
        if ours.value != theirs.value or ours.shown != theirs.shown:
            return index
    return min(len(new), len(old))


def _lists_to_check(new: Sequence[Part], old: Sequence[Part], index: int) -> list[int]:
    """Returns which of `TOOLS` and `DOCUMENTS` may be to blame, ahead of message `index`.

    They are blamed only where the rendered text begins to differ, since a template may show two
    spellings of one alike.
    """
    ahead_in_new = _lists_before(new, index)
    ahead_in_old = _lists_before(old, index)
    roles = list(dict.fromkeys([*ahead_in_new, *ahead_in_old]))
    new_messages = _messages(new)
    old_messages = _messages(old)
    if index == min(len(new_messages), len(old_messages)):
        return roles
    ours = new_messages[index]
    theirs = old_messages[index]
    if ours.shown == theirs.shown:
        return []
    # A template that shows the tools after the system message has them first in a chat with no
    # such message. If just one chat has it, the message comes first, whatever the tools do.
    if ours.role == SYSTEM and theirs.role != SYSTEM and not ahead_in_new:
        return []
    if theirs.role == SYSTEM and ours.role != SYSTEM and not ahead_in_old:
        return []
    if ours.value == theirs.value and not theirs.has_reasoning:
        # The message is the same but is rendered otherwise, so it may hold either list.
        return list(dict.fromkeys([*roles, TOOLS, DOCUMENTS]))
    return roles


def _lists_before(parts: Sequence[Part], index: int) -> list[int]:
    """Returns the roles of the parts between message `index` and the one before it."""
    roles = []
    num_messages = 0
    for part in parts:
        if part.role >= SYSTEM:
            num_messages += 1
        elif num_messages == index:
            roles.append(part.role)
    return roles


def _difference_in_list(new: list[Part], old: list[Part], role: int) -> Difference | None:
    """Returns the first difference between two chats' tools, or between their documents."""
    ours = [part for part in new if part.role == role]
    theirs = [part for part in old if part.role == role]
    index = _first_other_value(ours, theirs)
    if index is None:
        return None
    difference = Difference(_cause(ours[index:], theirs[index:]), ROLES[role], index)
    if index == len(ours):
        return difference
    return _with_sizes(difference, new, old, ours[index])


def _difference_in_message(new: list[Part], old: list[Part], index: int) -> Difference | None:
    """Says how message `index` of the new chat differs, or returns None if it has no such one."""
    ours = _messages(new)
    theirs = _messages(old)
    if index == len(ours):
        return None
    part = ours[index]
    cause: Cause
    if index == len(theirs):
        cause = "answer" if part.role == ASSISTANT else "inserted"
    elif part.value == theirs[index].value:
        cause = "reasoning" if theirs[index].has_reasoning else "rendering"
    else:
        cause = _cause(ours[index:], theirs[index:])
    difference = _with_sizes(Difference(cause, "messages", index, ROLES[part.role]), new, old, part)
    if index + 1 == len(theirs) < len(ours):
        # The old prompt's answer is none of its parts, and may be what follows.
        return replace(difference, lone_bytes=None)
    return difference


def _first_other_value(new: Sequence[Part], old: Sequence[Part]) -> int | None:
    """Returns the first position at which two lists differ, or None if they are equal."""
    for index, (ours, theirs) in enumerate(zip(new, old, strict=False)):
        if ours.value != theirs.value:
            return index
    return None if len(new) == len(old) else min(len(new), len(old))


def _cause(new: Sequence[Part], old: Sequence[Part]) -> Cause:
    """Names the edit that makes two lists differ in their first parts."""
    if not (new and old):
        return "inserted" if new else "removed"
    if new[0].meaning == old[0].meaning:
        return "key_order"
    new_came_later = any(part.meaning == new[0].meaning for part in old)
    old_comes_later = any(part.meaning == old[0].meaning for part in new)
    # Whatever else has changed, a system message is no edit of a turn.
    if new[0].role == SYSTEM and old[0].role != SYSTEM and not new_came_later:
        return "inserted"
    if old[0].role == SYSTEM and new[0].role != SYSTEM and not old_comes_later:
        return "removed"
    if new_came_later:
        return "reordered" if old_comes_later else "removed"
    if old_comes_later:
        return "inserted"
    has_same_text = new[0].around_images and new[0].around_images == old[0].around_images
    return "image" if has_same_text else "changed"


def _with_sizes(found: Difference, new: list[Part], old: list[Part], first: Part) -> Difference:
    """Adds how much of the new chat, from its part `first` on, the old chat had too."""
    known = {part.meaning for part in old}
    same = sum(part.num_bytes for part in new[new.index(first) :] if part.meaning in known)
    is_lone = found.cause == "changed" and not same
    return replace(found, same_bytes=same, lone_bytes=first.num_bytes if is_lone else None)
