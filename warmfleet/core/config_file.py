"""Reads `--config` files: a YAML (or JSON) mapping from option names to values."""

from pathlib import Path
from typing import Any

import yaml

from warmfleet.core.errors import ConfigError
from warmfleet.core.options import Options, ServeOptions
from warmfleet.core.textfile import read_text

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 2**20

_NULLS = ("", "~", "null", "Null", "NULL")


def read_config(path: Path, group: type[Options]) -> dict[str, Any]:
    """The file's values for `group`. One file may serve `serve`, `gateway` and `batch` alike."""
    values = _read_mapping(path)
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


def _read_mapping(path: Path) -> dict[str, Any]:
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
        name = key.value.lstrip("-").replace("-", "_")
        if name in values:
            raise ConfigError(f"{where}: {name!r} is set twice.")
        if isinstance(node, yaml.SequenceNode):
            values[name] = [item.value for item in items]
        elif node.style or node.value not in _NULLS:
            values[name] = node.value
    return values
