"""Tries grammars out, as a program of its own that can be killed and that limits itself.

llguidance cannot be interrupted, and a pattern of a few hundred characters can take it a minute.
Lines are JSON. In comes a grammar, and whether it is a user's EBNF. Out goes that EBNF as Lark, and
the error; either may be empty.
"""

import json
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, grammar_from

_STACK_BYTES = 7 * 2**20  # less than a worker's thread has, so that what overflows does so here
# A worker's time grows with the square of a grammar's depth. This ends it at about 250 rules.
_EBNF_STACK_BYTES = 2**20


def _verdict(grammar: str, is_ebnf: bool) -> tuple[str, str]:
    """Compiles a grammar. Returns its form in Lark if it was EBNF, and its error if it has one."""
    if is_ebnf:
        try:
            grammar = "%llguidance {}\n" + grammar_from("ebnf", grammar)
        except ValueError as error:
            return "", str(error)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    converted = grammar if is_ebnf else ""
    return converted, messages[0] if failed else ""


def main(max_cpu_s: float, max_bytes: int) -> None:
    """Answers each line of standard input, with `max_cpu_s` for each, until the input ends."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    threading.stack_size(_EBNF_STACK_BYTES)
    small_stack = ThreadPoolExecutor(1)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
        grammar, is_ebnf = json.loads(line)
        if is_ebnf:
            verdict = small_stack.submit(_verdict, grammar, is_ebnf).result()
        else:
            verdict = _verdict(grammar, is_ebnf)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
