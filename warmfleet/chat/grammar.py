"""Puts a constraint in llguidance's format, and refuses one that is wrong or costs too much."""

import atexit
import contextlib
import hashlib
import json
import os
import re
import selectors
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import CancelledError
from typing import TypeAlias

from llguidance import LLMatcher

from warmfleet.api import limits
from warmfleet.api.constraints import FIELD
from warmfleet.api.params import StructuredOutputsParams
from warmfleet.chat import grammar_trial
from warmfleet.chat.answer_grammar import ANSWER, JSON_WHITESPACE, AnswerFrame
from warmfleet.chat.grammar_rules import literal
from warmfleet.core.errors import InvalidRequestError

_MAX_VERDICTS = 64
_MAX_IDLE_TRIALS = 2
_POLL_S = 0.05
_SCHEMA_PLACE = re.compile(r"^at \d+\(\d+\): failed to compile JSON schema: ")
_KINDS = ("json", "regex", "choice", "grammar")

_Question: TypeAlias = tuple[str, bool]  # these two as in `grammar_trial`
_Verdict: TypeAlias = tuple[str, str]

_lock = threading.Lock()
_verdicts: OrderedDict[bytes, _Verdict] = (
    OrderedDict()
)  # by the question's digest, the last used last
_idle: list["_TrialProcess"] = []


def compile_grammar(
    constraint: StructuredOutputsParams | None,
    frame: AnswerFrame | None,
    left: threading.Event | None,
) -> str | None:
    """Returns the grammar for a worker: a valid constraint, inside the frame of a chat's answer.

    Either may be missing. It gives up once `left` is set.
    """
    field, grammar = "tools", None
    try:
        if constraint is not None:
            kind = next(name for name in _KINDS if getattr(constraint, name))
            field = f"{FIELD}.{kind}"
            grammar = _tried(_translate(constraint), kind == "grammar", left)
        if frame is not None:
            field = "tools" if frame.tools else field
            grammar = _tightest(frame, grammar, left)
    except ValueError as error:
        raise InvalidRequestError(field, f"cannot be enforced: {_reason(str(error))}.") from None
    return grammar


def _tightest(frame: AnswerFrame, inner: str | None, left: threading.Event | None) -> str:
    """Returns the first of the frame's grammars that llguidance accepts."""
    if strict_schemas := frame.strict_schemas():
        _tried(f"start: %json {strict_schemas}", False, left)
    refusal = None
    for tools in frame.ever_looser_tools():
        try:
            return _tried(_framed(frame.write(tools), inner), False, left)
        except (ValueError, InvalidRequestError) as error:
            refusal = error
    assert refusal
    raise refusal


def _translate(constraint: StructuredOutputsParams) -> str:
    if isinstance(schema := constraint.json, str):
        return LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": JSON_WHITESPACE})
    if constraint.regex is not None:
        return LLMatcher.grammar_from_regex(constraint.regex)
    if constraint.grammar is not None:
        return constraint.grammar
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, constraint.choice or ()))}"


def _framed(frame: str, inner: str | None) -> str:
    if inner is None:
        return frame
    [own] = json.loads(inner)["grammars"] if inner.startswith("{") else [{"lark_grammar": inner}]
    return json.dumps({"grammars": [{"lark_grammar": frame}, own | {"name": ANSWER}]})


def _reason(message: str) -> str:
    """Returns the cause of a refusal of llguidance's, in one line."""
    # After a quotation of a wrong pattern comes a line that says what is wrong with it.
    if found := re.search(r"^error: (.*)", message, re.MULTILINE):
        cause = f"in a pattern, {found[1]}"
    else:  # A schema's place in our own grammar would mean nothing to the caller.
        cause = _SCHEMA_PLACE.sub("", message.partition("\n")[0])
    return cause[:300].strip(" .")


def _tried(source: str, is_ebnf: bool, left: threading.Event | None) -> str:
    """The grammar for a worker. Raises `ValueError` with why it is refused."""
    grammar, error = _verdict((source, is_ebnf), left)
    if error:
        raise ValueError(error)
    return grammar or source


def _verdict(question: _Question, left: threading.Event | None) -> _Verdict:
    key = hashlib.sha256(json.dumps(question).encode()).digest()
    with _lock:
        if key in _verdicts:
            _verdicts.move_to_end(key)
            return _verdicts[key]
        trial = _idle.pop() if _idle else None
    if trial is None or not trial.is_alive():
        trial = _TrialProcess()
    try:
        verdict = trial.run(question, left)
    except BaseException:
        trial.close()
        raise
    with _lock:
        if verdict is not None and len(_idle) < _MAX_IDLE_TRIALS:
            _idle.append(trial)
        else:
            trial.close()
        if verdict is None:  # Not remembered, since the kernel may have ended it for other reasons.
            limit = f"{limits.MAX_COMPILE_S:g} s or {limits.MAX_COMPILE_BYTES // 2**20} MiB"
            return "", f"compiling it takes more than {limit}, the limit, or it nests too deeply"
        _verdicts[key] = verdict
        if len(_verdicts) > _MAX_VERDICTS:
            _verdicts.popitem(last=False)
    return verdict


class _TrialProcess:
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

    def run(self, question: _Question, left: threading.Event | None) -> _Verdict | None:
        """None if the process passed a limit."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        stdin.write(json.dumps(question).encode() + b"\n")
        stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(stdout, selectors.EVENT_READ)
            while not selector.select(_POLL_S):
                if left is not None and left.is_set():
                    raise CancelledError
        if (line := stdout.readline()).endswith(b"\n"):
            converted, error = json.loads(line)
            return converted, _reason(error)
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
