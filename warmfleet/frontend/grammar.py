"""Puts a constraint in llguidance's format, and refuses one that is wrong or costs too much."""

import atexit
import contextlib
import json
import os
import re
import selectors
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import CancelledError

from llguidance import LLMatcher

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend import grammar_trial, limits
from warmfleet.frontend.constraints import FIELD
from warmfleet.frontend.params import StructuredOutputsParams

# Unbounded whitespace lets a weak model pad an answer until its tokens run out.
_JSON_WHITESPACE = r"[ \n\t]{1,40}"
_MAX_VERDICTS = 64
_MAX_IDLE_TRIALS = 2
_POLL_S = 0.05

_lock = threading.Lock()
_verdicts: OrderedDict[str, str] = OrderedDict()  # by grammar, the last used last
_idle: list["_Trial"] = []


def compile_grammar(constraint: StructuredOutputsParams, left: threading.Event | None) -> str:
    """Takes a constraint that `validate` returned. Gives up once `left` is set."""
    kind = next(name for name in ("json", "regex", "choice") if getattr(constraint, name))
    try:
        grammar = _translate(constraint)
    except ValueError as error:
        reason = _reason(str(error))
    else:
        if not (reason := _verdict(grammar, left)):
            return grammar
    raise InvalidRequestError(f"{FIELD}.{kind}", f"cannot be enforced: {reason}.")


def _translate(constraint: StructuredOutputsParams) -> str:
    if isinstance(schema := constraint.json, str):
        return LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": _JSON_WHITESPACE})
    if constraint.regex is not None:
        return LLMatcher.grammar_from_regex(constraint.regex)
    choices = (json.dumps(choice, ensure_ascii=False) for choice in constraint.choice or ())
    source = " | ".join(choices).replace("\x7f", "\\u007f")  # Lark wants it escaped.
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {source}")


def _reason(message: str) -> str:
    """After a quotation of a wrong pattern comes a line that says what is wrong with it."""
    found = re.search(r"^error: (.*)", message, re.MULTILINE)
    return (found[1] if found else message.partition("\n")[0])[:300].strip(" .")


def _verdict(grammar: str, left: threading.Event | None) -> str:
    """Why the grammar is refused, or nothing."""
    with _lock:
        if grammar in _verdicts:
            _verdicts.move_to_end(grammar)
            return _verdicts[grammar]
        trial = _idle.pop() if _idle else None
    if trial is None or not trial.is_alive():
        trial = _Trial()
    try:
        message = trial.run(grammar, left)
    except BaseException:
        trial.close()
        raise
    with _lock:
        if message is not None and len(_idle) < _MAX_IDLE_TRIALS:
            _idle.append(trial)
        else:
            trial.close()
        if message is None:  # Not remembered, since the kernel may have ended it for other reasons.
            limit = f"{limits.MAX_COMPILE_S:g} s or {limits.MAX_COMPILE_BYTES // 2**20} MiB"
            return f"compiling it takes more than {limit}, the limit"
        reason = _verdicts[grammar] = _reason(message)
        if len(_verdicts) > _MAX_VERDICTS:
            _verdicts.popitem(last=False)
    return reason


class _Trial:
    """A running `grammar_trial`. It ends by itself when this process does."""

    def __init__(self) -> None:
        bounds = str(limits.MAX_COMPILE_S), str(limits.MAX_COMPILE_BYTES)
        self._process = subprocess.Popen(
            [sys.executable, "-P", grammar_trial.__file__, *bounds],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # A panic would quote the user's text.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # out of the reach of Ctrl-C
        )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, grammar: str, left: threading.Event | None) -> str | None:
        """llguidance's error, if any. None if the process passed a limit."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        stdin.write(json.dumps(grammar).encode() + b"\n")
        stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(stdout, selectors.EVENT_READ)
            while not selector.select(_POLL_S):
                if left is not None and left.is_set():
                    raise CancelledError
        if (line := stdout.readline()).endswith(b"\n"):
            return str(json.loads(line))
        if (status := self._process.wait()) > 0:
            raise RuntimeError(f"{grammar_trial.__file__} ended with status {status}.")
        return None

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)  # Two processes must not share one.
