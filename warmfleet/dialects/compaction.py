"""`/v1/responses/compact`: has the model summarise a conversation, so that it can go on for longer.

The reply is one `compaction` item, which a client sends in place of the conversation. It holds the
system messages and the user's latest messages word for word, and then the summary.
"""

import json
import secrets
from dataclasses import replace

from warmfleet.api.conversation import Chat, Conversation, Message
from warmfleet.core.errors import GenerationError, InvalidRequestError
from warmfleet.dialects.json_body import Json
from warmfleet.dialects.responses import ResponsesTranslation, responses_usage
from warmfleet.dialects.retention import granted
from warmfleet.dialects.transcript import PARAGRAPH, pack_text, text_of
from warmfleet.dialects.translation import Origin, own_fields

_MAX_SUMMARY_TOKENS = 4096
# The user's own words may take a quarter of the conversation's size, and always this much.
_MIN_KEPT_CHARS = 1024

_REQUEST = (
    "Write a summary of this conversation for an assistant that will continue it and cannot see "
    "it. State the goal, what has been decided and done, the names, values and results that will "
    "be needed, and what remains to do. Call no tool, and write only the summary."
)
_SUMMARY_HEAD = "The conversation so far was shortened. This is a summary of it:"


class CompactionTranslation(ResponsesTranslation):
    """Asks for the summary in a last message, so that the cached conversation is reused."""

    path = "/v1/responses/compact"

    def __init__(self, body: Json, origin: Origin) -> None:
        if not body.get("model"):
            raise InvalidRequestError("model", "is missing.")
        if body.get("stream"):
            raise InvalidRequestError("stream", "is not implemented for a compaction.")
        fixed = {"store": False, "tool_choice": "none", "generate": True, "text": None}
        defaults = {"max_output_tokens": _MAX_SUMMARY_TOKENS}
        super().__init__(defaults | body | fixed, origin)
        [request] = self.call.requests
        assert isinstance(request.prompt, Chat)
        conversation = Conversation.read(request.prompt.messages)
        chat = replace(
            request.prompt,
            messages=conversation.followed_by(Message.of("user", [_REQUEST], conversation.field)),
            # Unasked thinking could use up the little room that a long conversation leaves.
            reasoning_effort=request.prompt.reasoning_effort or "none",
        )
        self.call.requests = [replace(request, prompt=chat)]

    def answer(self) -> Json:
        end = self.end
        assert end and end.usage and end.cache_report
        summary = PARAGRAPH.join(block.text for block in self.blocks if block.kind == "text")
        if not summary.strip():  # The client would throw its history away, and get nothing for it.
            raise GenerationError("The model wrote no summary, so nothing was compacted.")
        if end.reason == "length":
            self.add_notes(["The summary was cut short by the limit on its length."])
        messages = _kept_messages(self._body.conversation.messages)
        messages.append({"role": "user", "content": f"{_SUMMARY_HEAD}\n{summary.strip()}"})
        item = {
            "id": f"cmp_{secrets.token_hex(12)}",
            "type": "compaction",
            "encrypted_content": pack_text(json.dumps(messages, ensure_ascii=False)),
        }
        return {
            **self._head,
            "object": "response.compaction",
            "output": [item],
            "usage": responses_usage(end),
            **own_fields(end.cache_report, end.cache_advice, end.weights_version),
            **granted(end.usage),
            **self.call.notes_field(),
        }


def _kept_messages(messages: list[Message]) -> list[Json]:
    """Returns each distinct system message, and as many of the user's last messages as fit."""
    texts: dict[str, list[str]] = {"system": [], "user": []}
    for message in messages:
        text = text_of(message.parts)
        # The new summary covers an earlier one.
        if message.role in texts and text and not text.startswith(_SUMMARY_HEAD):
            texts[message.role].append(text)
    as_text = [message.with_content(message.text) for message in messages]
    size = len(json.dumps(as_text, ensure_ascii=False))
    room = max(size // 4, _MIN_KEPT_CHARS)
    latest: list[Json] = []
    for text in reversed(texts["user"]):
        room -= len(text)
        if room < 0:
            break
        latest.append({"role": "user", "content": text})
    system = [{"role": "system", "content": text} for text in dict.fromkeys(texts["system"])]
    return system + latest[::-1]
