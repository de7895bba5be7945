"""The public surface as facts about each name, so that two releases can be compared.

A fact that ends in `!` is something that a caller must give. `python -m support.surface` prints
today's, to keep with a release.
"""

import asyncio
import dataclasses
import inspect
import json
import typing

import typer
from google.protobuf import descriptor_pb2
from prometheus_client.parser import text_string_to_metric_families

import warmfleet
from support.monitoring import fleet_status, scrape
from warmfleet.api.results import ModelInfo, Usage
from warmfleet.cli.main import app
from warmfleet.llm.keywords import LLMOptions
from warmfleet.proto import warmfleet_pb2

_PROTOCOLS = {"__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def surface():
    return {**dict(_python()), **dict(_commands()), **dict(_proto()), **dict(_observed())}


def _python():
    for kind in [*(getattr(warmfleet, name) for name in warmfleet.__all__), ModelInfo, Usage]:
        members = {name for name in dir(kind) if name[0] != "_" or name in _PROTOCOLS}
        members -= set(dir(Exception)) - {"__init__"}
        fields = set(typing.get_type_hints(kind))
        bases = [f"is {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, Exception)]
        yield f"class {kind.__name__}", sorted(members | fields) + bases
        for name in sorted(members):
            if inspect.isfunction(method := getattr(kind, name)):
                yield f"def {kind.__name__}.{name}", list(_arguments(method))
    for name, field in LLMOptions.model_fields.items():
        is_choice = typing.get_origin(field.annotation) is typing.Literal
        yield f"option {name}", list(typing.get_args(field.annotation)) if is_choice else []


def _arguments(method):
    if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
        yield "async"
    for position, each in enumerate(list(inspect.signature(method).parameters.values())[1:]):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield each.kind.description
            continue
        yield each.name if each.kind is each.KEYWORD_ONLY else f"{position}:{each.name}"
        yield f"{each.name}!" if each.default is each.empty else f"{each.name}={each.default!r}"


def _commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        flags = [each for each in command.params if each.opts[0].startswith("-")]
        facts = [word for each in flags for word in (*each.opts, *each.secondary_opts, each.envvar)]
        facts += [f"{each.opts[0]}!" for each in flags if each.required]
        for position, each in enumerate(each for each in command.params if each not in flags):
            facts += [f"argument {position}", each.required and f"argument {position}!"]
        yield f"warmfleet {name}".strip(), list(filter(None, facts))


def _proto():
    file = descriptor_pb2.FileDescriptorProto.FromString(warmfleet_pb2.DESCRIPTOR.serialized_pb)
    for service in file.service:
        calls = [
            f"{m.name}({m.input_type}) {'stream ' * m.server_streaming}{m.output_type}"
            for m in service.method
        ]
        yield f"service {file.package}.{service.name}", calls
    yield from _types(file.package, file.message_type, file.enum_type)


def _types(scope, messages, enums):
    for enum in enums:
        yield f"enum {scope}.{enum.name}", [f"{v.name}={v.number}" for v in enum.value]
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}", [_field(field) for field in message.field]
        yield from _types(name, message.nested_type, message.enum_type)


def _field(field):
    kind = field.type_name or field.Type.Name(field.type).removeprefix("TYPE_").lower()
    label = "repeated " if field.label == field.LABEL_REPEATED else ""
    return f"{'optional ' * field.proto3_optional}{label}{kind} {field.name}={field.number}"


def _observed():
    status = fleet_status(1)
    for family in text_string_to_metric_families(asyncio.run(scrape(status, 1))):
        labels = {label for sample in family.samples for label in sample.labels}
        yield f"metric {family.name}", [family.type, *sorted(labels)]
    yield "warmfleet status --json", sorted(set(key_paths(dataclasses.asdict(status))))


def key_paths(value, path=""):
    """Such as `.workers.stats.running`, for each key in a JSON value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from key_paths(item, path)


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
