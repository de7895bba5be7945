"""The record that is stored for a response: a list of parts, each one JSON object.

The parts are the response, the settings that it repeats, the tools that its conversation loaded,
and then each message of the whole conversation. So a record needs no earlier one, and the store
keeps the parts that several records share only once.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from warmfleet.dialects.responses_tools import OfferedTool
from warmfleet.frontend.json_reader import JsonReader
from warmfleet.openai_api.codec import Json, encode


@dataclass(frozen=True, slots=True)
class StoredConversation:
    """What a later response inherits through `previous_response_id`."""

    messages: list[Json]
    tools: dict[str, OfferedTool]  # those that input items loaded, by the name the model sees


def write_record(response: Json, settings: Json, conversation: StoredConversation) -> list[bytes]:
    """Returns the parts to store. `response` may hold the settings too."""
    own = {name: value for name, value in response.items() if name not in settings}
    parts = [own, settings]
    if conversation.tools:
        parts.append({"tools": {name: asdict(tool) for name, tool in conversation.tools.items()}})
    return [encode(part) for part in (*parts, *conversation.messages)]


def stored_response(record: Sequence[bytes]) -> bytes:
    """Returns the response's body, by joining the two objects that hold it."""
    response, settings = record[:2]
    return b"%b,%b" % (response[:-1], settings[1:])


def stored_conversation(field: str, record: Sequence[bytes]) -> StoredConversation:
    """Reads the conversation back. `field` is named if it is too large to read."""
    reader = JsonReader()
    parts = [reader.read(field, part) for part in record[2:]]
    tools = parts.pop(0)["tools"] if parts and "role" not in parts[0] else {}
    return StoredConversation(parts, {name: OfferedTool(**tool) for name, tool in tools.items()})
