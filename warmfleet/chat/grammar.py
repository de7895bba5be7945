"""Puts a constraint in llguidance's format, and refuses one that is wrong or costs too much.

Compiling cannot be interrupted, so every grammar is first tried in a child process that has limits
on its time and memory (`grammar_trial`). Recent verdicts are remembered.
"""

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
from typing import NamedTuple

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


class _Question(NamedTuple):
    """Holds a grammar to try. It is a line of `grammar_trial`'s input."""

    source: str
    is_ebnf: bool = False


class _Verdict(NamedTuple):
    """Holds the result of a trial."""

    converted: str  # the grammar in Lark if it was EBNF, and otherwise empty
    error: str  # empty if it was accepted


_lock = threading.Lock()  # guards the two below
# By the question's digest, with the most recently used last.
_verdicts: OrderedDict[bytes, _Verdict] = OrderedDict()
_idle: list["_TrialProcess"] = []


def compile_grammar(
    constraint: StructuredOutputsParams | None,
    frame: AnswerFrame | None,
    left: threading.Event | None,
) -> str | None:
    """Returns the grammar for a worker: a valid constraint, inside the frame of a chat's answer.

    Either may be missing. It raises `CancelledError` once the client has `left`.
    """
    field = "tools"  # the one to blame for a refusal
    grammar = None
    try:
        if constraint is not None:
            kind = next(name for name in _KINDS if getattr(constraint, name))
            field = f"{FIELD}.{kind}"
            grammar = _tried(_Question(_translate(constraint), is_ebnf=kind == "grammar"), left)
        if frame is not None:
            if frame.tools:
                field = "tools"
            grammar = _tightest(frame, grammar, left)
    except ValueError as error:
        raise InvalidRequestError(field, f"cannot be enforced: {_reason(str(error))}.") from None
    return grammar


def _tightest(frame: AnswerFrame, inner: str | None, left: threading.Event | None) -> str:
    """Returns the first of the frame's grammars that llguidance accepts."""
    if strict_schemas := frame.strict_schemas():
        _tried(_Question(f"start: %json {strict_schemas}"), left)
    refusal = None
    for tools in frame.ever_looser_tools():
        try:
            return _tried(_Question(_framed(frame.write(tools), inner)), left)
        except (ValueError, InvalidRequestError) as error:
            refusal = error
    assert refusal
    raise refusal


def _translate(constraint: StructuredOutputsParams) -> str:
    """Returns a constraint as llguidance's source, or as it is if it is EBNF."""
    if isinstance(constraint.json, str):
        return LLMatcher.grammar_from_json_schema(
            constraint.json, {"whitespace_pattern": JSON_WHITESPACE}
        )
    if constraint.regex is not None:
        return LLMatcher.grammar_from_regex(constraint.regex)
    if constraint.grammar is not None:
        return constraint.grammar
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, constraint.choice or ()))}"


def _framed(frame: str, inner: str | None) -> str:
    """Joins a frame and the caller's grammar, which the frame refers to as `ANSWER`."""
    if inner is None:
        return frame
    if inner.startswith("{"):  # llguidance's own list of grammars, with one in it
        [own] = json.loads(inner)["grammars"]
    else:
        own = {"lark_grammar": inner}
    return json.dumps({"grammars": [{"lark_grammar": frame}, own | {"name": ANSWER}]})


def _reason(message: str) -> str:
    """Returns the cause of a refusal of llguidance's, in one line."""
    # After a quotation of a wrong pattern comes a line that says what is wrong with it.
    if found := re.search(r"^error: (.*)", message, re.MULTILINE):
        cause = f"in a pattern, {found[1]}"
    else:  # A schema's place in our own grammar would mean nothing to the caller.
        cause = _SCHEMA_PLACE.sub("", message.partition("\n")[0])
    return cause[:300].strip(" .")


def _tried(question: _Question, left: threading.Event | None) -> str:
    """Returns the grammar for a worker, or raises `ValueError` with why it is refused."""
    verdict = _verdict(question, left)
    if verdict.error:
        raise ValueError(verdict.error)
    return verdict.converted or question.source


def _verdict(question: _Question, left: threading.Event | None) -> _Verdict:
    """Returns a remembered verdict, or else gets one from an idle or a new trial process."""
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
            error = f"compiling it takes more than {limit}, the limit, or it nests too deeply"
            return _Verdict(converted="", error=error)
        _verdicts[key] = verdict
        if len(_verdicts) > _MAX_VERDICTS:
            _verdicts.popitem(last=False)
    return verdict


class _TrialProcess:
    """Runs one `grammar_trial` as a child, which ends by itself when this process does."""

    def __init__(self) -> None:
        bounds = [str(limits.MAX_COMPILE_S), str(limits.MAX_COMPILE_BYTES)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", grammar_trial.__file__, *bounds],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # A panic would quote the user's text.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # out of the reach of Ctrl-C
        )

    def is_alive(self) -> bool:
        """Tells whether the child can take another question."""
        return self._process.poll() is None

    def run(self, question: _Question, left: threading.Event | None) -> _Verdict | None:
        """Tries one grammar. Returns None if the child passed a limit, and so has ended."""
        stdin = self._process.stdin
        stdout = self._process.stdout
        assert stdin and stdout
        stdin.write(json.dumps(question).encode() + b"\n")
        stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(stdout, selectors.EVENT_READ)
            while not selector.select(_POLL_S):
                if left is not None and left.is_set():
                    raise CancelledError
        line = stdout.readline()
        if line.endswith(b"\n"):
            converted, error = json.loads(line)
            return _Verdict(converted, _reason(error))
        # A limit ends the process with a signal, which gives a negative status.
        status = self._process.wait()
        if status > 0:
            raise RuntimeError(f"{grammar_trial.__file__} ended with status {status}.")
        return None

    def close(self) -> None:
        """Kills the child, and waits for it."""
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_idle.clear)  # Two processes must not share one.
