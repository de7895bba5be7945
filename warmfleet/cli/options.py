"""Turns a group of options into flags, `WARMFLEET_*` variables and `--config` keys."""

import functools
import inspect
import os
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BeforeValidator, SecretStr

from warmfleet.core.config_file import OptionSources
from warmfleet.core.errors import ConfigError
from warmfleet.core.options import (
    EngineOptions,
    FleetOptions,
    GatewayOptions,
    Options,
    PromptOptions,
    flag_of,
)

Command = Callable[..., None]

JSON_METAVAR = "<json>"  # what the help shows after a flag that takes an object

# In the help and in the manual, an option is listed under the first of these that has it.
HEADINGS: dict[str, type[Options]] = {
    "Engine": EngineOptions,
    "Fleet": FleetOptions,
    "Prompts": PromptOptions,
    "Gateway": GatewayOptions,
}


def variable_of(name: str) -> str:
    """Returns an option's environment variable."""
    return "WARMFLEET_" + name.upper()


def _heading_of(group: type[Options], name: str) -> str | None:
    """Returns the heading that lists an option, or None for one that is a command's own."""
    owner = next(base for base in group.__mro__ if name in inspect.get_annotations(base))
    return next((title for title, shared in HEADINGS.items() if issubclass(shared, owner)), None)


def with_options(group: type[Options]) -> Callable[[Command], Command]:
    """Gives a command one flag for each of `group`'s fields, and calls it with `options`.

    A flag beats a variable, which beats the config file. A parameter of the command that has a
    field's name, such as a positional `model`, beats them all when it is given. A command that
    wants to read its options again later takes a parameter `sources`.
    """

    def decorate(command: Command) -> Command:
        own = dict(inspect.signature(command, eval_str=True).parameters)
        del own["options"]
        wants_sources = own.pop("sources", None) is not None
        added = [_flag_parameter(group, name) for name in group.model_fields]

        @functools.wraps(command)
        def run(config: Path | None, **arguments: Any) -> None:
            _refuse_empty_keys(group)
            sources = OptionSources(group, config, _take_given(group, arguments))
            options = sources.read()
            options.warn()
            if wants_sources:
                arguments["sources"] = sources
            command(options=options, **arguments)

        # typer learns a command's flags from its signature.
        parameters = [*own.values(), *added, _CONFIG]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _refuse_empty_keys(group: type[Options]) -> None:
    """Refuses a key's variable that is empty, which typer would take for one that is unset."""
    names = [*group.key_names(), *group.model_fields.keys() & {"tenants"}]
    for variable in map(variable_of, names):
        if variable in os.environ and not os.environ[variable].strip():
            raise ConfigError(f"{variable} is set, but a key is missing from it.")


def _take_given(group: type[Options], arguments: dict[str, Any]) -> dict[str, object]:
    """Removes the group's flags from typer's `arguments`, and returns the options that are set."""
    given = {}
    for name in group.model_fields:
        flagged = arguments.pop(f"option_{name}")  # by the flag, or by the option's own variable
        for value in (*_other_variables(group, name), flagged, arguments.get(name)):
            if value is not None:  # The last one wins.
                given[name] = value
    return given


def _other_variables(group: type[Options], name: str) -> list[str]:
    """Returns the values of the variables that go by an option's other names."""
    values = (os.environ.get(variable_of(other)) for other in group.other_names(name))
    # Kubernetes sets `WARMFLEET_PORT=tcp://...` beside a Service called warmfleet.
    return [value for value in values if value and not value.startswith("tcp://")]


def _keyword(name: str, kind: Any, declaration: Any) -> inspect.Parameter:
    """Returns a parameter whose default is None, so that an absent flag yields to the file."""
    annotation = Annotated[kind | None, declaration]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _flag_type(group: type[Options], name: str) -> tuple[Any, str | None]:
    """Returns the type that typer reads an option as, and what the help shows for its value."""
    if name in group.object_names():
        return str, JSON_METAVAR
    field = group.model_fields[name]
    kind: Any = field.annotation
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    kind = {SecretStr: str, list[SecretStr]: list[str]}.get(kind, kind)
    if kind != list[str] and any(isinstance(each, BeforeValidator) for each in field.metadata):
        # The option reads more spellings than its type has, such as `8k` for an int.
        choices = "|".join(typing.get_args(kind))
        return str, f"<{choices or kind.__name__}>"
    return kind, None


def _flag_parameter(group: type[Options], name: str) -> inspect.Parameter:
    """Returns the parameter that has typer add an option's flags and its variable."""
    field = group.model_fields[name]
    kind, metavar = _flag_type(group, name)
    flag = flag_of(name)

    def keep_variable_whole(context: typer.Context, values: list[str] | None) -> list[str] | None:
        """Undoes typer's cutting of a variable at its spaces, which suits keys and not names."""
        source = context.get_parameter_source(f"option_{name}")
        is_cut = source is not None and source.name == "ENVIRONMENT"
        return [os.environ[variable_of(name)]] if is_cut else values

    is_list_of_names = kind == list[str] and name not in group.key_names()
    declaration = typer.Option(
        f"{flag}/--no-{flag[2:]}" if kind is bool else flag,
        *map(flag_of, group.other_names(name)),
        envvar=variable_of(name),
        metavar=metavar,
        callback=keep_variable_whole if is_list_of_names else None,
        help=field.description,
        show_default=False if field.default in (None, [], {}) else str(field.default).strip(),
        rich_help_panel=_heading_of(group, name),
    )
    return _keyword(f"option_{name}", kind, declaration)


_CONFIG = _keyword(
    "config",
    Path,
    typer.Option("--config", envvar=variable_of("config"), help="A YAML file of these options."),
)
