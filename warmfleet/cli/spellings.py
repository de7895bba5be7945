"""Fits typer to vLLM's users: reads flags as `vllm serve` does, and groups them in `--help`."""

import json
import logging
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from typer.core import TyperCommand

from warmfleet.cli.options import HEADINGS, JSON_METAVAR
from warmfleet.core.errors import ConfigError

# No value of these changes an answer here. True for those that take one.
_IGNORED = {
    "--async-scheduling": False,
    "--disable-custom-all-reduce": False,
    "--disable-log-requests": False,
    "--disable-log-stats": False,
    "--disable-uvicorn-access-log": False,
    "--distributed-executor-backend": True,
    "--enable-chunked-prefill": False,
    "--enable-log-requests": False,
    "--enable-prompt-tokens-details": False,
    "--enable-tokenizer-info-endpoint": False,
    "--guided-decoding-backend": True,
    "--max-cpu-loras": True,
    "--no-enable-log-requests": False,
    "--swap-space": True,
    "--uvicorn-log-level": True,
}

_INDENT = " " * 6

_log = logging.getLogger(__name__)


class GroupedHelp(TyperCommand):
    """Lists flags under headings, each on a line of its own, with its meaning below it."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Writes the arguments and the flags, in place of typer's two columns."""
        groups: dict[str, list[str]] = {title: [] for title in ("Arguments", "Options", *HEADINGS)}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record:
                plain_title = f"{parameter.param_type_name.title()}s"  # Arguments or Options
                title = getattr(parameter, "rich_help_panel", None) or plain_title
                groups[title] += _help_lines(*record, formatter.width)
        for title, lines in groups.items():
            if lines:
                formatter.write("\n".join(["", f"{title}:", *lines, ""]))


def _help_lines(names: str, record: str, width: int) -> list[str]:
    """Returns the lines of one flag: its names, its meaning, and its variable and default."""
    # typer ends a record with the variable and the default, in brackets after two spaces.
    meaning, _, facts = record.partition("  [")
    if facts:
        facts = "[" + re.sub(r"default: \((.*)\)", r"default: \1", facts)
    wrap = textwrap.TextWrapper(width, _INDENT, _INDENT, break_on_hyphens=False).wrap
    return [f"  {names}", *wrap(meaning), *wrap(facts)]


class VllmSpellings(GroupedHelp):
    """Rewrites a command line from vLLM's spellings to typer's, before typer parses it.

    --max_num_seqs 8                     becomes   --max-num-seqs 8
    --api-key a b                        becomes   --api-key a --api-key b
    --speculative-config.method ngram    becomes   --speculative-config='{"method": "ngram"}'
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Has typer parse the rewritten command line."""
        return super().parse_args(ctx, _CommandLine(self.params).rewrite(args))


@dataclass(frozen=True, slots=True)
class _BareWord:
    """Holds a word that is either an argument, or a further value of the flag before it."""

    text: str
    repeatable_flag: str | None


class _CommandLine:
    """Sorts the words of one command line into flags, JSON objects and bare words."""

    def __init__(self, parameters: list[Any]) -> None:
        options = [each for each in parameters if each.param_type_name == "option"]
        self._options = {flag: option for option in options for flag in option.opts}
        self._arguments = [each.name for each in parameters if each.param_type_name == "argument"]
        runs_engine = "--max-num-seqs" in self._options
        self._ignored = _IGNORED if runs_engine else {}
        self._flags: list[str] = []  # with their values
        self._objects: dict[str, dict[str, Any]] = {}  # by flag
        self._bare_words: list[_BareWord] = []
        self._repeatable_flag: str | None = None  # the last flag, if it takes several values

    def rewrite(self, args: list[str]) -> list[str]:
        """Returns the command line in typer's spelling."""
        rest = iter(args)
        for word in rest:
            if word == "--":
                self._bare_words += [_BareWord(text, None) for text in rest]
            elif word == "-" or not word.startswith("-"):
                self._bare_words.append(_BareWord(word, self._repeatable_flag))
            else:
                lacking_value = self._take_flag(word, rest)
                if lacking_value is not None:
                    return [lacking_value]  # typer then says what is missing.
        self._flags += [f"{flag}={json.dumps(keys)}" for flag, keys in self._objects.items()]
        return self._with_bare_words()

    def _take_flag(self, word: str, rest: Iterator[str]) -> str | None:
        """Takes a flag and its value. Returns the flag if the line ends before its value."""
        name, equals, value = word.partition("=")
        flag, dot, key_path = name.partition(".")
        flag = flag.replace("_", "-")
        option = self._options.get(flag)
        takes_object = option is not None and option.metavar == JSON_METAVAR
        if not takes_object:
            flag += dot + key_path  # typer will refuse a dot in any other flag.
        wants_value = not option.is_flag if option else self._ignored.get(flag, False)
        words = [flag + equals + value]
        if wants_value and not equals:
            following = next(rest, None)
            if following is None:
                return flag
            value = following
            words.append(value)
        if flag in self._ignored:
            _log.warning("%s does nothing here.", flag)
        elif option and takes_object:
            _add_keys(self._objects.setdefault(option.opts[0], {}), flag, key_path, value)
        else:
            self._flags += words
        self._repeatable_flag = flag if option and option.multiple else None
        return None

    def _with_bare_words(self) -> list[str]:
        """Returns the flags and then the arguments, with each bare word given to one of them.

        A flag gets only the words that the arguments can spare: in `--api-key KEY MODEL`, MODEL is
        no key.
        """
        flags = list(self._flags)
        given = {flag.partition("=")[0] for flag in flags}
        num_wanted = sum(f"--{name}" not in given for name in self._arguments)
        num_spare = len(self._bare_words) - num_wanted
        arguments = []
        for word in self._bare_words:
            if word.repeatable_flag is not None and num_spare > 0:
                flags += [word.repeatable_flag, word.text]
                num_spare -= 1
            else:
                arguments.append(word.text)
        return [*flags, "--", *arguments]


def _add_keys(keys: dict[str, Any], flag: str, path: str, text: str) -> None:
    """Sets the key at the dotted `path`. With no path, `text` is an object of several keys."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text  # A word such as `ngram` needs no quotes.
    if not path:
        if not isinstance(value, dict):
            raise ConfigError(f"""{flag} takes a JSON object, such as '{{"name": true}}'.""")
        keys.update(value)
        return
    *parents, name = path.split(".")
    for parent in parents:
        if not isinstance(keys.get(parent), dict):
            keys[parent] = {}
        keys = keys[parent]
    keys[name] = value
