"""Writes tools, documents and calls for a template that cannot show them as they are."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from warmfleet.api.conversation import MessageDict
from warmfleet.chat import python_arguments
from warmfleet.chat.formats import ID, NAME, TAGGED, CallFormat, Syntax
from warmfleet.chat.repairs import History, arguments_text

Tool: TypeAlias = Mapping[str, Any]

_JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def with_tools_in_system(messages: History, tools: Sequence[Tool], form: CallFormat) -> History:
    """Lists the tools at the end of the system prompt, with an example of a call."""
    listed = "\n".join(map(_json, tools))
    example = _write_calls([{"function": {"name": "NAME", "arguments": "{...}"}}], form)
    text = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"
    return _with_system_text(messages, text)


def with_documents_in_system(messages: History, documents: Sequence[Mapping[str, Any]]) -> History:
    """Lists the documents at the end of the system prompt."""
    listed = "\n".join(map(_json, documents))
    return _with_system_text(messages, f"Use these documents:\n{listed}")


def _with_system_text(messages: History, text: str) -> History:
    first = messages[0]
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def calls_as_text(form: CallFormat, messages: History) -> Iterator[MessageDict]:
    """Writes the assistant's calls after its text, as the model would have written them."""
    for message in messages:
        if "tool_calls" not in message:
            yield message
            continue
        plain = dict(message)
        written = _write_calls(plain.pop("tool_calls"), form)
        yield plain | {"content": "\n".join(filter(None, [message["content"], written]))}


def _write_calls(calls: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    """Writes calls in the model's own format if that is JSON or Python, and else as tagged."""
    if form.syntax is Syntax.PYTHON:
        return python_arguments.write_calls(calls, form)
    # The other syntaxes belong to templates that write calls themselves. Any model's answer is
    # also read for calls in the tagged format.
    if form.syntax is not Syntax.OBJECT or ID in form.tail:
        form = TAGGED
    bodies = []
    for call in calls:
        quoted_name = _json(call["function"]["name"])
        head = form.head.replace(f'"{NAME}"', quoted_name)
        bodies.append(head + arguments_text(call["function"]) + form.tail)
    if form.bracket:
        return f"{form.opener}{form.bracket}{', '.join(bodies)}]{form.closer}"
    return (form.gap or "").join(form.opener + body + form.closer for body in bodies)


def with_optional_keys(tool: Tool) -> Tool:
    """Fills in the optional keys that templates read without looking whether they are there."""
    function = tool.get("function", tool)
    if not isinstance(function, Mapping):
        return tool
    function = {key: value for key, value in function.items() if value is not None}
    function.setdefault("description", "")
    function["parameters"] = _completed_schema(function.get("parameters") or {"type": "object"})
    return {"type": "function", "function": function}


def _completed_schema(schema: object) -> dict[str, Any]:
    """Gives every object in a schema its `properties`, and every property a description."""
    complete = dict(schema) if isinstance(schema, Mapping) else {}
    if isinstance(complete.get("properties"), Mapping):
        complete["properties"] = {
            name: {"description": "", **_completed_schema(each)}
            for name, each in complete["properties"].items()
        }
    elif complete.get("type") == "object":
        complete["properties"] = {}
    # gpt-oss's template adds the default of a choice to a string.
    is_choice = "enum" in complete or "oneOf" in complete
    if is_choice and not isinstance(complete.get("default", ""), str):
        complete["default"] = _json(complete["default"])
    return complete


def with_flat_parameters(tool: Tool) -> Tool:
    """Leaves each parameter a simple type, and puts the rest of its schema in its description."""
    function = with_optional_keys(tool).get("function")
    if not isinstance(function, Mapping):
        return tool
    rest = dict(function["parameters"])
    properties = rest.pop("properties", None)
    if not isinstance(properties, Mapping):
        properties = {}
    required = rest.pop("required", None)
    rest.pop("type", None)
    parameters = {
        "type": "object",
        "properties": {name: _flat_parameter(schema) for name, schema in properties.items()},
        "required": required if isinstance(required, list) else [],
    }
    description = _described(function["description"], rest)
    flat = {**function, "description": description, "parameters": parameters}
    return {"type": "function", "function": flat}


def _flat_parameter(schema: Mapping[str, Any]) -> dict[str, Any]:
    rest = dict(schema)
    description = rest.pop("description")
    simple_type = rest.pop("type") if rest.get("type") in _JSON_TYPES else "object"
    return {"type": simple_type, "description": _described(description, rest)}


def _described(description: object, schema: Mapping[str, Any]) -> str:
    """Returns a description, followed by what is left of its schema."""
    text = str(description or "")
    return f"{text} JSON schema: {_json(schema)}".lstrip() if schema else text
