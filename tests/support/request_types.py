"""Walks the request types of a client's package, and finds the fields that change nothing.

Each field is set to a few values of its type, inside the smallest body that can hold it. It is
heeded if two of those bodies have different outcomes, or if one is refused by the field's name.
"""

import functools
import json
import re
import types
import typing
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

_SCALARS = {
    str: ["one", "two"],
    bool: [True, False],
    int: [2, 1],
    float: [0.5, 0.25],
    type(None): [],
}
_OBJECTS = [{"type": "object", "properties": {name: {"type": "string"}}} for name in "ab"]


@dataclass(frozen=True)
class Refused:
    field: str

    def names(self, name):
        return name in re.findall(r"\w+", self.field)


@functools.cache
def _fields(kind):
    """The type of each field, and the names of the required ones."""
    marked = get_type_hints(kind, include_extras=True)
    required = [name for name, hint in marked.items() if get_origin(hint) is typing.Required]
    return get_type_hints(kind), required


def _forms(hint):
    """Each type that a value may have, after the number of lists that it stands in."""
    origin = get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return [form for member in get_args(hint) for form in _forms(member)]
    if origin in (None, typing.Literal) or issubclass(origin, Mapping):
        return [(0, hint)]
    return [(depth + 1, inner) for depth, inner in _forms(get_args(hint)[0])]


def _listed(depth, value):
    return _listed(depth - 1, [value]) if depth else value


def _samples(hint):
    for depth, kind in _forms(hint):
        if is_typeddict(kind):
            values = [_smallest(kind)]
        elif get_origin(kind) is typing.Literal:
            values = get_args(kind)[:4]
        else:
            values = _SCALARS.get(kind, _OBJECTS)
        yield from (_listed(depth, value) for value in values)


def _smallest(kind):
    hints, required = _fields(kind)
    return {name: next(_samples(hints[name])) for name in required}


class FieldWalk:
    """`ask` gives a body's outcome. `complete` adds what a field needs around it to matter.

    A field is labelled by its object's `type` or `role`, or else by the field that holds the
    object: `function_call.status`, `reasoning.summary`, `body.user`. One whose label fits a pattern
    of `skipped` is not tried, nor is anything inside it.
    """

    def __init__(self, ask, complete, skipped):
        self._skipped = skipped
        self._ask = functools.cache(lambda text: ask(json.loads(text)))
        self._complete = complete
        self._visited = set()
        self._is_heeded = defaultdict(bool)

    def unheeded(self, root):
        self._visit(root, ("body",), lambda body: body)
        return {label for label, is_heeded in self._is_heeded.items() if not is_heeded}

    def _visit(self, kind, trail, embed):
        """Returns whether any field of `kind` is heeded. `embed` puts an object in its body.

        `trail` has the names of the fields that lead to the object.
        """
        hints, _ = _fields(kind)
        base = _smallest(kind)
        tag = "message" if "role" in base else base.get("type", trail[-1])

        def body_with(name, *value):
            changed = base | ({name: value[0]} if value else {})
            return embed(self._complete(tag, name, changed))

        plain = self._outcome(body_with(None))
        if isinstance(plain, Refused):  # So none of its fields is ignored.
            assert any(map(plain.names, trail)), (kind, plain)
            return plain.names(trail[-1])
        for name, hint in hints.items():
            if any(fnmatch(f"{tag}.{name}", pattern) for pattern in self._skipped):
                continue
            samples = list(_samples(hint))
            if name in ("type", "role") and len(samples) == 1:
                continue
            outcomes = [self._outcome(body_with(name, value)) for value in samples]
            outcomes.append(self._outcome(body_with(name)))
            refusals = [each for each in outcomes if isinstance(each, Refused)]
            served = {each for each in outcomes if not isinstance(each, Refused)}
            is_heeded = len(served) > 1 or any(each.names(name) for each in refusals)
            # An object with no required field may be refused as a whole once it has any.
            is_heeded |= not base and any(each.names(trail[-1]) for each in refusals)
            for depth, inner in _forms(hint):
                place = (kind, name, inner)
                if is_typeddict(inner) and place not in self._visited:
                    self._visited.add(place)

                    def embed_inner(value, name=name, depth=depth):
                        return body_with(name, _listed(depth, value))

                    is_heeded |= self._visit(inner, (*trail, name), embed_inner)
            self._is_heeded[f"{tag}.{name}"] |= is_heeded
        return any(self._is_heeded.get(f"{tag}.{name}") for name in hints)

    def _outcome(self, body):
        return self._ask(json.dumps(body))
