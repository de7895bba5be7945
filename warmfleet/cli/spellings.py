"""Reads a command line as `vllm serve` would, where that differs from typer's way."""

import json
import logging
from typing import Any

from warmfleet.cli.help import GroupedHelp
from warmfleet.cli.options import JSON_METAVAR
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

_log = logging.getLogger(__name__)


class VllmSpellings(GroupedHelp):
    """A flag may have underscores, and one that can be repeated may have several values.

    A flag that takes a JSON object may be given key by key: `--speculative-config.method ngram`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if each.param_type_name == "option"]
        known: dict[str, Any] = {flag: each for each in options for flag in each.opts}
        ignored = _IGNORED if "--max-num-seqs" in known else {}
        flags: list[str] = []
        words: list[tuple[str | None, str]] = []  # each with the flag that it may be a value of
        objects: dict[str, dict[str, Any]] = {}  # by flag
        open_flag, rest = None, iter(args)
        for word in rest:
            if word == "--":
                words += [(None, each) for each in rest]
            elif word == "-" or not word.startswith("-"):
                words.append((open_flag, word))
            else:
                flag, equals, value = word.partition("=")
                flag, dot, path = flag.partition(".")
                flag = flag.replace("_", "-")
                option = known.get(flag)
                takes_object = option is not None and option.metavar == JSON_METAVAR
                if not takes_object:
                    flag, path = flag + dot + path, ""
                wants_value = not option.is_flag if option else ignored.get(flag, False)
                given = [flag + equals + value]
                if wants_value and not equals:
                    if (following := next(rest, None)) is None:
                        return super().parse_args(ctx, given)  # which says what is missing
                    given.append(value := following)
                if flag in ignored:
                    _log.warning("%s does nothing here.", flag)
                elif option and takes_object:
                    _add_keys(objects.setdefault(option.opts[0], {}), flag, path, value)
                else:
                    flags += given
                open_flag = flag if option and option.multiple else None
        flags += [f"{flag}={json.dumps(keys)}" for flag, keys in objects.items()]
        return super().parse_args(ctx, self._with_words(flags, words))

    def _with_words(self, flags: list[str], words: list[tuple[str | None, str]]) -> list[str]:
        """The command's arguments come first: in `--api-key KEY MODEL`, MODEL is no key."""
        given = {flag.partition("=")[0] for flag in flags}
        wanted = [each.name for each in self.params if each.param_type_name == "argument"]
        num_wanted = sum(f"--{name}" not in given for name in wanted)
        num_spare = len(words) - num_wanted
        arguments = []
        for flag, word in words:
            if flag is not None and num_spare > 0:
                flags = [*flags, flag, word]
                num_spare -= 1
            else:
                arguments.append(word)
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
