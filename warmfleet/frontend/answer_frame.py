"""Says what a chat's answer must fit, and what may be given up if that cannot be enforced."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from warmfleet.frontend.answer_grammar import write_answer
from warmfleet.frontend.constraints import check_schema
from warmfleet.frontend.formats import AnswerShape
from warmfleet.frontend.loose_schemas import LOOSENINGS
from warmfleet.frontend.params import StructuredOutputsParams
from warmfleet.frontend.schemas import embedded
from warmfleet.frontend.tools import Schema, ToolUse


@dataclass(frozen=True, slots=True)
class AnswerFrame:
    """The reasoning and the calls that a grammar allows, around the caller's own constraint.

    A strict tool is enforced exactly, or the request is refused. Any other tool's schema is only
    advice to the model, which clients fill with whatever their schema library writes. It is
    enforced as far as it can be, and never stands in the way of a call.
    """

    shape: AnswerShape
    tools: ToolUse | None  # whose calls are enforced
    answer: StructuredOutputsParams | None
    may_think: bool
    special: Mapping[str, int]  # the id of each special token, by its text

    def strict_schemas(self) -> str | None:
        """Returns the strict tools' schemas as one, for llguidance to judge.

        It names any keyword that cannot be enforced, also where a call is not JSON and so it would
        not see the schema otherwise.
        """
        if self.tools is None or not self.tools.strict:
            return None
        schemas = self.tools.schemas
        return _checked([schemas[name] for name in schemas if name in self.tools.strict])

    def ever_looser_tools(self) -> Iterator[ToolUse | None]:
        """Yields the tools as they are, then with less and less of those that are not strict."""
        tools = self.tools
        yield tools
        if tools is None:
            return
        previous = tools.schemas
        for loosen in LOOSENINGS:
            schemas = {
                name: schema if name in tools.strict else loosen(schema)
                for name, schema in tools.schemas.items()
            }
            if schemas != previous:
                yield replace(tools, schemas=schemas)
            previous = schemas

    def write(self, tools: ToolUse | None) -> str:
        """Returns the grammar, in Lark, for one of `ever_looser_tools`.

        Raises `InvalidRequestError` for schemas past a limit, and `ValueError` for other faults.
        """
        if tools is not None:
            _checked(list(tools.schemas.values()))
        return write_answer(self.shape, tools, self.answer, self.may_think, self.special)


def _checked(schemas: list[Schema]) -> str:
    """Returns the union of the schemas as JSON, if it is within the limits on a schema's size."""
    options = [embedded(schema, f"tool{index}") for index, schema in enumerate(schemas)]
    return check_schema("tools", {"anyOf": options})
