"""The record that is stored for a response: a list of parts, each one JSON object.

The parts are the response, the settings that it repeats, the tools that its conversation loaded
(if there are any), and then each message of the whole conversation. So a record needs no earlier
one, and the store keeps the parts that several records share only once.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from warmfleet.api.checks import JsonReader
from warmfleet.api.conversation import Message, read_message
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.responses_tools import OfferedTool


@dataclass(frozen=True, slots=True)
class StoredConversation:
    """What a later response inherits through `previous_response_id`."""

    messages: list[Message]
    tools: dict[str, OfferedTool]  # those that input items loaded, by the name the model sees


def write_record(response: Json, settings: Json, conversation: StoredConversation) -> list[bytes]:
    """Returns the parts to store. `response` may hold the settings too."""
    own = {name: value for name, value in response.items() if name not in settings}
    parts = [own, settings]
    if conversation.tools:
        parts.append({"tools": {name: asdict(tool) for name, tool in conversation.tools.items()}})
    parts += [message.as_dict() for message in conversation.messages]
    return [encode(part) for part in parts]


def stored_response(record: Sequence[bytes]) -> bytes:
    """Returns the response's body, by joining the two objects that hold it."""
    response, settings = record[:2]
    return b"%b,%b" % (response.removesuffix(b"}"), settings.removeprefix(b"{"))


def stored_conversation(field: str, record: Sequence[bytes]) -> StoredConversation:
    """Reads the conversation back. `field` is the one that names the record."""
    reader = JsonReader()
    parts = [reader.read(field, part) for part in record[2:]]
    tools = {}
    if parts and "role" not in parts[0]:
        tools = {name: OfferedTool(**tool) for name, tool in parts.pop(0)["tools"].items()}
    return StoredConversation([read_message(field, part) for part in parts], tools)
