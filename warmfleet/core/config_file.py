"""Reads `--config` files: a YAML (or JSON) mapping from option names to values."""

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
_VARIABLE = re.compile(r"\$\{.+\}|^\$\(.+\)$|^\$[A-Z_][A-Z0-9_]*$")

_log = logging.getLogger(__name__)


def read_config(path: Path, group: type[Options]) -> dict[str, Any]:
    """The file's values for `group`. One file may serve `serve`, `gateway` and `batch` alike."""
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
        if field and field.default == [] and isinstance(value, str):
            values[name] = [value]
    try:
        group.parse(values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return values


def _read_mapping(path: Path, key_names: Collection[str]) -> dict[str, Any]:
    """Scalars stay text for the options to convert: YAML would read a key `0123` as 83."""
    if path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is larger than the {MAX_CONFIG_BYTES} bytes of a config file.")
    try:
        root = yaml.compose(read_text(path).expandtabs(2), yaml.BaseLoader)  # PyYAML refuses tabs.
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise ConfigError(f"{path} is not valid YAML.") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines of the form `option: value`.")

    values: dict[str, Any] = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in (key, *items)):
            raise ConfigError(f"{where}: an option takes a value or a list, and cannot be nested.")
        name = ServeOptions.own_name(_text(where, key).lstrip("-").replace("-", "_"))
        if name in values:
            raise ConfigError(f"{where}: {name!r} is set twice.")
        texts = [_text(where, item) for item in items]
        if name in key_names and (not items or any(map(_is_null, items))):
            raise ConfigError(
                f"{where}: {key.value} is set, but a key is missing from it; "
                "put a key that starts with !, & or # in quotes."
            )
        if any(map(_VARIABLE.search, texts)):
            _log.warning("%s: variables are not expanded, so %s is that text.", where, key.value)
        if isinstance(node, yaml.SequenceNode):
            values[name] = texts
        elif not _is_null(node):
            values[name] = texts[0]
    return values


def _is_null(node: yaml.ScalarNode) -> bool:
    return not node.style and node.value in _NULLS


def _text(where: str, node: yaml.ScalarNode) -> str:
    """JSON escapes an emoji as two halves, which PyYAML leaves apart."""
    try:
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise ConfigError(f"{where}: an escape stands for half a character.") from None
