"""A program that tries grammars out, in a process that can be ended and that limits itself.

llguidance cannot be interrupted, and a pattern of a few hundred characters can take it a minute.
Each line in is a grammar as a JSON string, and each line out its error as one, empty if none.
"""

import json
import resource
import signal
import sys

from llguidance import LLMatcher


def main(max_cpu_s: float, max_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
        failed, messages = LLMatcher.validate_grammar_with_warnings(json.loads(line))
        print(json.dumps(messages[0] if failed else ""), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
