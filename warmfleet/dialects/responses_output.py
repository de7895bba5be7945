"""Writes the output items of a response, and the events in which a stream gives each."""

import abc

from warmfleet.chat.call_arguments import NOT_JSON, parse_json
from warmfleet.dialects.custom_tools import CustomInputReader
from warmfleet.dialects.json_body import Json
from warmfleet.dialects.transcript import Block


class OutputItem(abc.ABC):
    """Writes one block of an answer. The block grows while the model writes it."""

    id_prefix: str

    def __init__(self, block: Block, index: int) -> None:
        self._block = block
        self._index = index
        self._id = self.id_prefix + block.id

    def item(self, status: str) -> Json:
        """Returns the item as it stands now."""
        return {"id": self._id, "status": status, **self._fields(status)}

    def started(self) -> list[Json]:
        """Returns the events that announce the item, which is still empty."""
        return [self._event("output_item.added", item=self.item("in_progress"))]

    def grown(self, text: str) -> list[Json]:
        """Returns the events for the text that was just added to the block."""
        return []

    def stopped(self, item: Json) -> list[Json]:
        """Returns the events that end the item, given its final form."""
        return [self._event("output_item.done", item=item)]

    @abc.abstractmethod
    def _fields(self, status: str) -> Json:
        """Returns the fields that an item of this type has beside its id and status."""

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "output_index": self._index, **fields}

    def _inner_event(self, kind: str, **fields: object) -> Json:
        """Makes an event about something within the item."""
        return self._event(kind, item_id=self._id, **fields)


class _PartItem(OutputItem):
    """An item whose text is its one content part."""

    part_type: str

    def started(self) -> list[Json]:
        return [*super().started(), self._part_event("added")]

    def grown(self, text: str) -> list[Json]:
        return [self._text_event("delta", delta=text)]

    def stopped(self, item: Json) -> list[Json]:
        done = self._text_event("done", text=self._block.text)
        return [done, self._part_event("done"), *super().stopped(item)]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._block.text}

    def _content(self, status: str) -> list[Json]:
        return [] if status == "in_progress" else [self._part()]

    def _part_event(self, stage: str) -> Json:
        return self._inner_event(f"content_part.{stage}", content_index=0, part=self._part())

    def _text_event(self, stage: str, **fields: object) -> Json:
        return self._inner_event(f"{self.part_type}.{stage}", content_index=0, **fields)


class _MessageItem(_PartItem):
    """The text of the answer."""

    id_prefix = "msg_"
    part_type = "output_text"

    def _fields(self, status: str) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content(status)}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": []}

    def _text_event(self, stage: str, **fields: object) -> Json:
        return super()._text_event(stage, **fields, logprobs=[])


class _ReasoningItem(_PartItem):
    """The reasoning, which is given whole and has no summary."""

    id_prefix = "rs_"
    part_type = "reasoning_text"

    def _fields(self, status: str) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content(status)}


class _CallItem(OutputItem):
    """A call. `call_fields` are its type and the names of its tool."""

    def __init__(self, block: Block, index: int, call_fields: Json) -> None:
        super().__init__(block, index)
        self._head = {**call_fields, "call_id": call_id_of(block)}


class _FunctionCallItem(_CallItem):
    """A call to a function. Its arguments are streamed as the model writes them."""

    id_prefix = "fc_"

    def grown(self, text: str) -> list[Json]:
        return [self._inner_event("function_call_arguments.delta", delta=text)]

    def stopped(self, item: Json) -> list[Json]:
        whole = {"name": item["name"], "arguments": item["arguments"]}
        return [self._inner_event("function_call_arguments.done", **whole), *super().stopped(item)]

    def _fields(self, status: str) -> Json:
        return self._head | {"arguments": self._block.text}


class _CustomCallItem(_CallItem):
    """A call to a custom tool. Its input is taken out of the arguments that the model writes."""

    id_prefix = "ctc_"

    def __init__(self, block: Block, index: int, call_fields: Json) -> None:
        super().__init__(block, index, call_fields)
        self._reader = CustomInputReader()
        self._pieces: list[str] = []

    def grown(self, text: str) -> list[Json]:
        piece = self._reader.feed(text)
        if not piece:
            return []
        self._pieces.append(piece)
        return [self._inner_event("custom_tool_call_input.delta", delta=piece)]

    def stopped(self, item: Json) -> list[Json]:
        done = self._inner_event("custom_tool_call_input.done", input=item["input"])
        return [done, *super().stopped(item)]

    def _fields(self, status: str) -> Json:
        return self._head | {"input": "".join(self._pieces)}


class _SearchCallItem(_CallItem):
    """A call to the client's tool search. Its arguments are an object, and so are not streamed."""

    id_prefix = "tsc_"

    def _fields(self, status: str) -> Json:
        arguments = parse_json(self._block.text or "{}")
        return self._head | {"arguments": self._block.text if arguments is NOT_JSON else arguments}


_CALL_ITEMS: dict[str, type[_CallItem]] = {
    "function_call": _FunctionCallItem,
    "custom_tool_call": _CustomCallItem,
    "tool_search_call": _SearchCallItem,
}


def output_item(block: Block, index: int, call_fields: dict[str, Json]) -> OutputItem:
    """Returns the writer for the `index`th block. `call_fields` is as in `ResponsesBody`."""
    if block.kind == "text":
        return _MessageItem(block, index)
    if block.kind == "reasoning":
        return _ReasoningItem(block, index)
    fields = call_fields.get(block.name, {"type": "function_call", "name": block.name})
    item_class = _CALL_ITEMS[fields["type"]]
    return item_class(block, index, fields)


def call_id_of(block: Block) -> str:
    """Returns the id by which a client's result refers to a call."""
    return f"call_{block.id}"
