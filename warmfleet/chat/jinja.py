"""Runs a chat template in transformers' sandbox, with a bound on what it writes."""

from collections.abc import Mapping
from typing import Any

import jinja2

from warmfleet.api import checks
from warmfleet.core.errors import InvalidRequestError, past_context


class TemplateFailedError(InvalidRequestError):
    """The template raised an error, or tripped over what it was given."""


def compile_template(source: str) -> jinja2.Template:
    """Compiles a template, or finds it in transformers' cache. Raises `TemplateSyntaxError`."""
    # transformers' public functions render in one piece, which leaves no way to bound the output.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template: jinja2.Template = _compile_jinja_template(source)
    return template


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
