"""Compiles a constraint into llguidance's format, and refuses one that it cannot enforce."""

import functools
import json
import re

from llguidance import LLMatcher

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.constraints import FIELD
from warmfleet.frontend.params import StructuredOutputsParams

# Unbounded whitespace lets a weak model pad an answer until its tokens run out.
_JSON_WHITESPACE = r"[ \n\t]{1,40}"


def compile_grammar(constraint: StructuredOutputsParams) -> str:
    """Takes a constraint that `validate` returned. It may take a second."""
    if constraint.json is not None:
        return _compile("json", str(constraint.json))
    if constraint.regex is not None:
        return _compile("regex", constraint.regex)
    choices = (json.dumps(choice, ensure_ascii=False) for choice in constraint.choice or ())
    return _compile(
        "choice", " | ".join(choices).replace("\x7f", "\\u007f")
    )  # Lark wants it escaped.


@functools.lru_cache(maxsize=64)
def _compile(kind: str, source: str) -> str:
    try:
        grammar = _translate(kind, source)
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    except ValueError as error:
        failed, messages = True, [str(error)]
    if failed:
        # After a quotation of a wrong pattern comes a line that says what is wrong with it.
        found = re.search(r"^error: (.*)", messages[0], re.MULTILINE)
        reason = (found[1] if found else messages[0].partition("\n")[0])[:300].strip(" .")
        raise InvalidRequestError(f"{FIELD}.{kind}", f"cannot be enforced: {reason}.")
    return grammar


def _translate(kind: str, source: str) -> str:
    if kind == "json":
        return LLMatcher.grammar_from_json_schema(source, {"whitespace_pattern": _JSON_WHITESPACE})
    if kind == "regex":
        return LLMatcher.grammar_from_regex(source)
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {source}")
