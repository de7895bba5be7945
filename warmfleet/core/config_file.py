"""Reads `--config` files: a YAML (or JSON) mapping from option names to values."""

import contextlib
import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from warmfleet.core.errors import ConfigError
from warmfleet.core.options import Options, ServeOptions
from warmfleet.core.textfile import read_text

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 2**20

_NULLS = ("", "~", "null", "Null", "NULL")
_MAX_OBJECT_DEPTH = 32
_VARIABLE = re.compile(r"\$\{.+\}|^\$\(.+\)$|^\$[A-Z_][A-Z0-9_]*$")

_log = logging.getLogger(__name__)


def read_config(path: Path, group: type[Options]) -> dict[str, Any]:
    """Returns the file's values for `group`, after checking them.

    One file may serve `serve`, `gateway` and `batch` alike, so `serve`'s other options are skipped.
    """
    values = _read_mapping(path, group.key_names())
    version = values.pop("version", str(CONFIG_VERSION))
    if version != str(CONFIG_VERSION):
        raise ConfigError(
            f"{path} has format version {version}; this release reads version {CONFIG_VERSION}."
        )
    others = ServeOptions.model_fields.keys() - group.model_fields.keys()
    values = {name: value for name, value in values.items() if name not in others}
    for name, value in values.items():
        field = group.model_fields.get(name)
        # An option that takes a list may be given a single value.
        if field and field.default == [] and isinstance(value, str):
            values[name] = [value]
    try:
        group.parse(values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return values


def _read_mapping(path: Path, key_names: Collection[str]) -> dict[str, Any]:
    """Returns the file's values by option name. `key_names` are the options that hold keys.

    Scalars stay text for the options to convert: YAML would read a key `0123` as 83.
    """
    root = _parse_yaml(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines of the form `option: value`.")
    values: dict[str, Any] = {}
    for label, node in root.value:
        where = f"{path}, line {label.start_mark.line + 1}"
        written_name = _text(where, label)
        name = ServeOptions.own_name(written_name.lstrip("-").replace("-", "_"))
        if name in values:
            raise ConfigError(f"{where}: {name!r} is set twice.")
        if isinstance(node, yaml.MappingNode) and name in ServeOptions.object_names():
            values[name] = _json_value(where, node, set())
            continue
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        texts = [_text(where, item) for item in items]
        if name in key_names:
            _check_keys(f"{where}: {written_name}", name, items)
        elif any(map(_VARIABLE.search, texts)):
            _log.warning("%s: variables are not expanded, so %s is that text.", where, written_name)
        if isinstance(node, yaml.SequenceNode):
            values[name] = texts
        elif not _is_null(node):
            values[name] = texts[0]
    return values


def _parse_yaml(path: Path) -> yaml.Node | None:
    """Returns the file's tree of nodes, which know their lines, or None for an empty file."""
    if path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is larger than the {MAX_CONFIG_BYTES} bytes of a config file.")
    try:
        text = read_text(path).expandtabs(2)  # PyYAML refuses tabs.
        root: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise ConfigError(f"{path} is not valid YAML.") from None
    return root


def _check_keys(subject: str, name: str, items: list[yaml.ScalarNode]) -> None:
    """Refuses the values of a key option that would leave a gateway less closed than was meant."""
    if not items or any(map(_is_null, items)):
        raise ConfigError(
            f"{subject} is set, but a key is missing from it; "
            "put a key that starts with !, & or # in quotes."
        )
    # The variable's name would be the key, and anybody could guess that.
    if any(_VARIABLE.search(item.value) for item in items):
        raise ConfigError(
            f"{subject} names a variable, but a config file expands none; "
            f"write the key itself, or set WARMFLEET_{name.upper()}."
        )


def _json_value(where: str, node: yaml.Node, seen: set[yaml.Node], depth: int = 0) -> Any:
    """Reads a part of an option that is an object. Here `false` and `0.5` have their types."""
    # A few aliases of aliases would unfold to more values than memory holds.
    if node in seen or depth > _MAX_OBJECT_DEPTH:
        raise ConfigError(f"{where}: an object cannot use a YAML alias, or be nested so deep.")
    seen.add(node)
    if isinstance(node, yaml.SequenceNode):
        return [_json_value(where, item, seen, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        members = {}
        for key, value in node.value:
            name = _text(where, key)
            if name in members:
                raise ConfigError(f"{where}: {name!r} is set twice.")
            members[name] = _json_value(where, value, seen, depth + 1)
        return members
    text = _text(where, node)
    if isinstance(node, yaml.ScalarNode) and not node.style:  # It is not in quotes.
        with contextlib.suppress(yaml.YAMLError, ValueError):
            typed = yaml.safe_load(text)
            if isinstance(typed, int | float) or text in _NULLS:
                return typed
    return text


def _is_null(node: yaml.ScalarNode) -> bool:
    """Tells whether a scalar is YAML's null, which in quotes it is not."""
    return not node.style and node.value in _NULLS


def _text(where: str, node: yaml.Node) -> str:
    """Returns a scalar's text, and refuses any other node."""
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError(f"{where}: an option takes a value or a list, and cannot be nested.")
    try:
        # JSON escapes an emoji as two halves, which PyYAML leaves apart.
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise ConfigError(f"{where}: an escape stands for half a character.") from None
