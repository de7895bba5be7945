"""Carries a chat's images through the repairs of its history, and hands them to the template.

The repairs join, move and wrap a message's content as one string. So an image travels in that
string as a *stand-in*, a word that no caller can guess. Only at the end is the string cut into the
list of parts that templates take:

    "Compare <stand-in 0> with <stand-in 1>"
    [text "Compare ", image, text " with ", image]

The stand-ins' numbers then tell the order in which the prompt shows the images.
"""

import re
import secrets
from collections.abc import Collection, Iterator
from typing import Any

from warmfleet.api.conversation import MessageDict
from warmfleet.chat.pairing import pair_results
from warmfleet.chat.repairs import History, with_results

_SECRET = f"Image{secrets.token_hex(16)}"
_STAND_IN = re.compile(rf"{_SECRET}n(\d+)x")

_MOVED = "[image shown below]"
_MOVED_HEAD = "The images from above:"


def stand_in(number: int) -> str:
    """Returns the word that holds the place of a conversation's image with this number."""
    return f"{_SECRET}n{number}x"


def images_as_user(messages: History, shown_roles: Collection[str]) -> Iterator[MessageDict]:
    """Has the user show the images of the roles whose images the template would drop.

    They come in a message of their own. It follows all the results of a turn's calls, since
    nothing may stand between those.
    """
    for message, results in with_results(pair_results(messages)):
        moved: list[str] = []
        for each in (message, *results):
            numbers = [] if each["role"] in shown_roles else _STAND_IN.findall(each["content"])
            moved += [stand_in(int(number)) for number in numbers]
            yield {**each, "content": _STAND_IN.sub(_MOVED, each["content"])} if numbers else each
        if moved:
            yield {"role": "user", "content": "".join([_MOVED_HEAD, *moved])}


def images_as_parts(fitted: History) -> list[MessageDict]:
    """Turns each content that has stand-ins into a list of texts and images."""
    return [
        {**message, "content": _parts(text)} if _SECRET in (text := _text(message)) else message
        for message in fitted
    ]


def image_order(fitted: History) -> tuple[int, ...]:
    """Returns the numbers of the images, in the order in which a fitted history has them."""
    return tuple(int(number) for each in fitted for number in _STAND_IN.findall(_text(each)))


def _text(message: MessageDict) -> str:
    """Returns a fitted message's content, which a repair may have made None or a list of one."""
    content = message["content"] or ""
    return content if isinstance(content, str) else str(content[0]["text"])


def _parts(text: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    # Texts and the stand-ins' numbers take turns.
    for position, piece in enumerate(_STAND_IN.split(text)):
        if position % 2:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts
