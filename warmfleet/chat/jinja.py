"""Runs a chat template in transformers' sandbox, with a bound on what it writes."""

import functools
from collections.abc import Mapping
from types import BuiltinMethodType
from typing import Any

import jinja2
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from warmfleet.api import checks
from warmfleet.core.errors import InvalidRequestError, past_context

_DICT_ATTRIBUTES = frozenset(dir(dict))  # In Jinja these come before a key of the same name.
_HARMLESS_ATTRIBUTES: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"endswith", "lstrip", "replace", "rstrip", "split", "startswith", "strip"}),
    LoopContext: frozenset({"first", "index", "index0", "last"}),
}


class TemplateFailedError(InvalidRequestError):
    """The template raised an error, or tripped over what it was given."""


@functools.lru_cache(maxsize=32)
def compile_template(source: str) -> jinja2.Template:
    """Compiles a template as transformers does. Raises `TemplateSyntaxError`."""
    return _sandbox().from_string(source)


@functools.cache
def _sandbox() -> jinja2.Environment:
    """Returns a copy of transformers' sandbox, with its filters and options, and our shortcuts."""
    # transformers' public functions render in one piece, which leaves no way to bound the output.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    original: SandboxedEnvironment = _compile_jinja_template("").environment
    sandbox = original.overlay()
    shortcuts = _Shortcuts(original)
    # A compiled template calls these two on its environment.
    vars(sandbox).update(getattr=shortcuts.get_attribute, call=shortcuts.call)
    return sandbox


class _Shortcuts:
    """Answers what templates do for every message, and leaves all else to the sandbox.

    The sandbox examines each `message.role` and `text.strip()` anew, which is most of the time that
    a long chat takes to render. These few cases are ones that it always allows.
    """

    def __init__(self, sandbox: SandboxedEnvironment) -> None:
        self._sandbox = sandbox

    def get_attribute(self, value: Any, name: str) -> Any:
        """Evaluates `value.name`."""
        kind = type(value)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return value[name] if name in value else self._sandbox.undefined(obj=value, name=name)
        if name in _HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(value, name)
        if issubclass(kind, Namespace) and not name.startswith("_"):
            found = getattr(value, name, None)
            if type(found) in (bool, int, str):
                return found
        return self._sandbox.getattr(value, name)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Evaluates `function(...)`."""
        is_method = type(function) is BuiltinMethodType and type(function.__self__) in (str, dict)
        # Jinja adds the two keywords for functions that want its context.
        if is_method and keywords.keys() <= {"_loop_vars", "_block_vars"}:
            return function(*arguments)
        return self._sandbox.call(context, function, *arguments, **keywords)


def run_template(source: str, variables: Mapping[str, Any], max_chars: int) -> str:
    """Renders a template, and refuses the chat if that fails or writes more than `max_chars`."""
    parts = []
    size = 0
    try:
        for part in compile_template(source).generate(variables):
            parts.append(part)
            size += len(part)
            if size > max_chars:
                break
    except Exception as error:  # A template is a program, and odd messages can fail it in any way.
        reason = str(error)[:300].rstrip(".").encode(errors="replace").decode()
        raise TemplateFailedError("messages", f"the chat template failed: {reason}.") from None
    if size > max_chars:
        raise too_long(max_chars)
    return checks.text("messages", "".join(parts), empty=False)


def too_long(max_chars: int) -> InvalidRequestError:
    """Makes the refusal of a chat that has more characters than any context could hold."""
    return past_context("messages", f"{max_chars} characters", "the messages have more")
