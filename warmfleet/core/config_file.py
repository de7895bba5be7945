"""Reads `--config` files: a YAML (or JSON) mapping from option names to values."""

import contextlib
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from warmfleet.core.errors import ConfigError
from warmfleet.core.options import Options, ServeOptions
from warmfleet.core.tenants import MAX_TENANT_KEYS, MAX_TENANTS
from warmfleet.core.textfile import read_text

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 2**20
MAX_MODELS = 64

# The options that map names to settings, with the most names that each may have.
_SECTIONS = {"tenants": MAX_TENANTS, "models": MAX_MODELS}
_MAX_SETTINGS = 128  # of one name in a section
_NULLS = ("", "~", "null", "Null", "NULL")
_MAX_OBJECT_DEPTH = 32
_VARIABLE = re.compile(r"\$\{.+\}|^\$\(.+\)$|^\$[A-Z_][A-Z0-9_]*$")

_Group = TypeVar("_Group", bound=Options)
_log = logging.getLogger(__name__)


class SettingError(ConfigError):
    """A value is wrong. `place` leads to it in a config file, as ("tenants", "search") does."""

    def __init__(self, message: str, *place: str) -> None:
        super().__init__(message)
        self.place = place


@dataclass(frozen=True, slots=True)
class _Member:
    """Holds the value of one `name: value`, and how the file has it."""

    written_name: str
    node: yaml.Node
    where: str  # the file and the line, for messages


@dataclass(frozen=True, slots=True)
class OptionSources:
    """Says where a command's options came from. Of those, only the config file can change."""

    group: type[Options]
    config: Path | None
    given: Mapping[str, object]  # by flags, variables and arguments

    def read(self) -> Options:
        """Returns the options, with what the file holds now for those that were not `given`."""
        in_file = read_config(self.config, self.group) if self.config else {}
        with self.naming_lines():
            return parse_placed(self.group, {**in_file, **self.given})

    @contextlib.contextmanager
    def naming_lines(self) -> Iterator[None]:
        """Adds the file and the line to a `SettingError` about a value from the file."""
        try:
            yield
        except SettingError as error:
            if self.config is None or not error.place or error.place[0] in self.given:
                raise
            where = _find(self.config, _top_members(self.config), error.place)
            if where is None:
                raise
            raise ConfigError(f"{where}: {error}") from None


def read_config(path: Path, group: type[Options]) -> dict[str, Any]:
    """Returns the file's values for `group`, after checking them.

    One file may serve `serve`, `gateway` and `batch` alike, so `serve`'s other options are skipped.
    """
    members = _top_members(path)
    values = _read_options(path, members, group.key_names())
    version = values.pop("version", str(CONFIG_VERSION))
    if version != str(CONFIG_VERSION):
        raise ConfigError(
            f"{path} has format version {version}; this release reads version {CONFIG_VERSION}."
        )
    others = ServeOptions.model_fields.keys() - group.model_fields.keys()
    values = with_lists({name: values[name] for name in values if name not in others}, group)
    try:
        parse_placed(group, values)
    except SettingError as error:
        raise ConfigError(f"{_find(path, members, error.place) or path}: {error}") from None
    return values


def parse_placed(group: type[_Group], values: Mapping[str, object]) -> _Group:
    """Does as `group.parse`, but raises a `SettingError`, which knows the wrong value's place."""
    try:
        return group.parse(values)
    except ConfigError as error:
        message = str(error)
    try:
        group.model_validate(values)
    except ValidationError as error:
        raise SettingError(message, *map(str, error.errors()[0]["loc"])) from None
    raise SettingError(message)


def option_name(written_name: str) -> str:
    """Returns the option that a file means, with dashes or underscores or by vLLM's name."""
    return ServeOptions.own_name(written_name.lstrip("-").replace("-", "_"))


def with_lists(values: Mapping[str, Any], group: type[Options]) -> dict[str, Any]:
    """Returns `values`, with a list for each single value of an option that takes a list."""
    lists = {name for name, field in group.model_fields.items() if field.default == []}
    return {
        name: [value] if name in lists and isinstance(value, str) else value
        for name, value in values.items()
    }


def _top_members(path: Path) -> dict[str, _Member]:
    root = _parse_yaml(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines of the form `option: value`.")
    return _members(path, root, are_options=True)


def _members(path: Path, mapping: yaml.MappingNode, are_options: bool) -> dict[str, _Member]:
    """Returns a mapping's members by name: as written, or else as `option_name` gives it."""
    members: dict[str, _Member] = {}
    for label, node in mapping.value:
        where = f"{path}, line {label.start_mark.line + 1}"
        written_name = _text(where, label)
        name = option_name(written_name) if are_options else written_name
        if name in members:
            raise ConfigError(f"{where}: {name!r} is set twice.")
        members[name] = _Member(written_name, node, where)
    return members


def _settings(path: Path, entry: _Member, depth: int = 0) -> dict[str, _Member]:
    """Returns the settings of one tenant or model, with those that YAML's `<<: *name` takes in."""
    node = entry.node
    if not isinstance(node, yaml.MappingNode) or depth > _MAX_OBJECT_DEPTH:
        raise ConfigError(f"{entry.where}: a name here must be followed by `setting: value` lines.")
    if len(node.value) > _MAX_SETTINGS:
        raise ConfigError(f"{entry.where}: there are more than {_MAX_SETTINGS} settings.")
    settings = _members(path, node, are_options=True)
    merged = settings.pop("<<", None)
    return settings if merged is None else _settings(path, merged, depth + 1) | settings


def _find(path: Path, members: Mapping[str, _Member], place: tuple[str, ...]) -> str | None:
    """Returns the line that comes closest to `place`, or None if the file lacks its option."""
    option = members.get(place[0]) if place else None
    if option is None:
        return None
    is_section = place[0] in _SECTIONS and isinstance(option.node, yaml.MappingNode)
    if not (is_section and len(place) > 1):
        return option.where
    assert isinstance(option.node, yaml.MappingNode)
    entry = _members(path, option.node, are_options=False).get(place[1], option)
    if len(place) == 2 or entry is option or not isinstance(entry.node, yaml.MappingNode):
        return entry.where
    return _settings(path, entry).get(option_name(place[2]), entry).where


def _read_options(
    path: Path, members: Mapping[str, _Member], key_names: Collection[str]
) -> dict[str, Any]:
    """Returns the values of `members`, but for the empty ones. `key_names` are those with keys.

    Scalars stay text for the options to convert: YAML would read a key `0123` as 83.
    """
    values: dict[str, Any] = {}
    for name, member in members.items():
        node = member.node
        where = member.where
        if name in _SECTIONS:
            values[name] = _read_section(path, name, member)
            continue
        if isinstance(node, yaml.MappingNode) and name in ServeOptions.object_names():
            values[name] = _json_value(where, node, set())
            continue
        items: list[Any] = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if name == "api_keys" and len(items) > MAX_TENANT_KEYS:
            raise ConfigError(f"{where}: a tenant may have at most {MAX_TENANT_KEYS} keys.")
        texts = [_text(where, item) for item in items]
        if name in key_names:
            _check_keys(f"{where}: {member.written_name}", name, items)
        elif any(map(_VARIABLE.search, texts)):
            problem = "%s: variables are not expanded, so %s is that text."
            _log.warning(problem, where, member.written_name)
        if isinstance(node, yaml.SequenceNode):
            values[name] = texts
        elif not _is_null(items[0]):
            values[name] = texts[0]
    return values


def _read_section(path: Path, section: str, member: _Member) -> dict[str, Any]:
    """Returns the settings of each name under `tenants` or `models`."""
    node = member.node
    # A file that is cut off here would otherwise need no key, or serve the default model.
    if not isinstance(node, yaml.MappingNode) or not node.value:
        problem = "must have indented lines below it, each a name with its settings"
        raise ConfigError(f"{member.where}: {section} {problem}.")
    if len(node.value) > _SECTIONS[section]:
        raise ConfigError(f"{member.where}: there may be at most {_SECTIONS[section]} {section}.")
    entries = {}
    for name, entry in _members(path, node, are_options=False).items():
        settings = _settings(path, entry)
        nested = next((settings[each] for each in _SECTIONS if each in settings), None)
        if nested is not None:
            raise ConfigError(f"{nested.where}: {nested.written_name} must not be indented.")
        entries[name] = _read_options(path, settings, key_names=["api_keys"])
        # A limit with no value would be none, and `{api-keys: a, b}` would lose its second key.
        for setting in settings.values():
            if section == "tenants" and setting.node.value == "":
                problem = "a setting has no value; write several keys as `[KEY, KEY]`"
                raise ConfigError(f"{setting.where}: {problem}.")
    return entries


def _parse_yaml(path: Path) -> yaml.Node | None:
    """Returns the file's tree of nodes, which know their lines, or None for an empty file."""
    if path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is larger than the {MAX_CONFIG_BYTES} bytes of a config file.")
    text = read_text(path)
    try:
        # PyYAML refuses tabs.
        root: yaml.Node | None = yaml.compose(text.expandtabs(2), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem or ""
        if problem.startswith("found undefined"):  # It goes on to quote what may be a key.
            problem = "put a value that starts with * or ! in quotes"
        elif "\t" in text or "\xa0" in text:
            problem += "; use plain spaces in place of the file's tabs or no-break spaces"
        raise ConfigError(f"{path}, line {line}, is not valid YAML: {problem}.") from None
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
        variable = "TENANTS" if name == "api_keys" else name.upper()
        raise ConfigError(
            f"{subject} names a variable, but a config file expands none; "
            f"write the key itself, or set WARMFLEET_{variable}."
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
