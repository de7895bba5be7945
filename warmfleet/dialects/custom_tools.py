"""Serves OpenAI's `custom` tools, whose input is free text, with models that know only functions.

The model is shown a strict function with one string parameter, and calls it in its own format:

    {"name": "apply_patch", "arguments": {"input": "*** Begin Patch\\n..."}}

The client gets that string as the call's `input`. A grammar becomes the parameter's `pattern`.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from warmfleet.api import checks
from warmfleet.api.limits import MAX_CONSTRAINT_CHARS, MAX_REGEX_CHARS
from warmfleet.dialects.json_body import Json, one_of, optional_string, present, string
from warmfleet.dialects.lark_regex import regex_of_lark

_PARAMETER = "input"

# The start of the arguments, up to the quote that opens the input: `{"input": "`.
_BEFORE_INPUT = re.compile(r'\s*\{\s*"[^"\\]*"\s*:\s*"')
_MAX_HEAD_CHARS = 256
# Characters and whole escapes. The first half of a surrogate pair waits for what follows it.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])[^"\\]{4}|\\u[^"\\]{4}(?:\\u[^"\\]{4}|(?=[^\\]|\\[^u])))*+'
)
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]|\\.')


@dataclass(slots=True)
class CustomTools:
    """Rewrites the custom tools of one request as functions, and remembers which they were."""

    names: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def as_function(self, where: str, tool: object) -> object:
        """Rewrites an entry of chat's `tools` if it is a custom tool, and leaves any other."""
        if not (isinstance(tool, dict) and tool.get("type") == "custom"):
            return tool
        where = f"{where}.custom"
        custom = present(where, tool.get("custom"))
        name = string(where, custom, "name")
        self.names.add(name)
        parameters = {
            "type": "object",
            "properties": {_PARAMETER: self._input_schema(f"{where}.format", name, custom)},
            "required": [_PARAMETER],
        }
        function = {
            "name": name,
            "description": optional_string(where, custom, "description"),
            "parameters": parameters,
            "strict": True,
        }
        return {"type": "function", "function": function}

    def _input_schema(self, where: str, name: str, custom: Json) -> Json:
        """Returns the schema of the one parameter, with the tool's grammar as its pattern."""
        schema = {"type": "string", "description": "The tool's whole input, as plain text."}
        shape = present(where, custom.get("format", {"type": "text"}))
        if one_of(f"{where}.type", shape.get("type"), ("text", "grammar")) == "text":
            return schema
        where = f"{where}.grammar"
        syntax, source = read_grammar(where, present(where, shape.get("grammar")))
        schema["description"] += f" It must fit this {syntax} grammar:\n{source}"
        regex = source if syntax == "regex" else regex_of_lark(source)
        pattern = f"^(?:{regex})$"
        if regex is not None and len(pattern) <= MAX_REGEX_CHARS:
            return schema | {"pattern": pattern}
        self.notes.append(
            f"tools: the grammar of {name[:100]!r} is shown to the model but not enforced, since "
            f"it cannot be written as a regular expression of {MAX_REGEX_CHARS} characters."
        )
        return schema


def read_grammar(where: str, grammar: Json) -> tuple[str, str]:
    """Checks the grammar of a custom tool, and returns its syntax and its definition."""
    syntax = one_of(f"{where}.syntax", grammar.get("syntax"), ("lark", "regex"))
    definition = checks.text(f"{where}.definition", grammar.get("definition"), MAX_CONSTRAINT_CHARS)
    return syntax, definition


def function_choice(choice: object) -> Any:
    """Rewrites chat's `tool_choice` so that it names custom tools as the functions they become."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(listed)} as allowed}:
            tools = [_named_function(each) for each in listed]
            return {"type": "allowed_tools", "allowed_tools": {**allowed, "tools": tools}}
    return _named_function(choice)


def _named_function(choice: object) -> object:
    match choice:
        case {"type": "custom", "custom": named}:
            return {"type": "function", "function": named}
    return choice


def arguments_of_input(text: str) -> str:
    """Writes an earlier call's input as the arguments that the model wrote for it."""
    return json.dumps({_PARAMETER: text}, ensure_ascii=False)


class CustomInputReader:
    """Takes a custom tool's input out of a call's arguments, piece by piece as they are written."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_inside = False  # The input's opening quote has been read.
        self._is_done = False

    def feed(self, arguments: str) -> str:
        """Returns the text that the next piece of the arguments adds to the input."""
        if self._is_done:
            return ""
        self._unread += arguments
        if not self._is_inside:
            head = _BEFORE_INPUT.match(self._unread, 0, _MAX_HEAD_CHARS)
            if head is None:
                return ""
            self._is_inside = True
            self._unread = self._unread[head.end() :]
        # An escape that the piece cuts in two stays unread until the next piece completes it.
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]
        self._is_done = self._unread.startswith('"')
        return _ESCAPE.sub(_unescape, whole[0])


def _unescape(escape: re.Match[str]) -> str:
    """Returns the text that one of JSON's escapes, or a run of its `\\u` escapes, stands for."""
    try:
        text: str = json.loads(f'"{escape[0]}"')
    except ValueError:  # JSON has no such escape, so the model meant the backslash itself.
        return escape[0]
    return text.encode(errors="replace").decode()  # Half of a surrogate pair is not text.
