"""Generates seeded traces of typical traffic: chats, agents, scans, and a mix that shifts."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, cycle

import numpy as np

from warmfleet.core.arrays import Words
from warmfleet.simulator.options import Workload
from warmfleet.simulator.trace import MOONCAKE_BLOCK_SIZE, Trace, TraceRequest, chain

NUM_REQUESTS = 12_000

_REQUESTS_PER_S = 3.0
_OUTPUT_TOKENS_PER_S = 30  # A turn cannot begin before the last answer has arrived.
_MAX_CONTEXT_TOKENS = 100_000


def generate(
    workload: Workload,
    num_requests: int = NUM_REQUESTS,
    block_size: int = MOONCAKE_BLOCK_SIZE,
    seed: int = 0,
) -> Trace:
    """Returns a trace of about three requests a second, with prompts of thousands of tokens.

    - chat: conversations under a few system prompts, most of them short, with pauses to think.
    - agent: long loops of tool calls in quick succession, whose context is compacted when full.
    - scan: chats, beside a job that reads documents once and one that loops over a corpus.
    - shifting: chats, questions on popular documents, agents, then other documents, in turn.
    """
    traffic = _Traffic(block_size, seed)
    match workload:
        case "chat":
            phases = [traffic.chats()]
        case "agent":
            phases = [traffic.agents()]
        case "scan":
            phases = [traffic.chats_and_scans()]
        case "shifting":
            phases = [traffic.chats(), traffic.questions(), traffic.agents(), traffic.questions()]
    requests: list[TraceRequest] = []
    later_s: list[float] = []  # a heap of the arrivals after `now_s`
    now_s = 0.0
    for number, session in enumerate(phases, 1):
        # A session's turns are made at once. A phase ends when its share of them has arrived.
        while len(requests) - len(later_s) < num_requests * number / len(phases):
            turns = list(session(now_s))
            requests += turns
            now_s += traffic.random.exponential(len(turns) / _REQUESTS_PER_S)
            for turn in turns:
                heapq.heappush(later_s, turn.arrival_s)
            while later_s and later_s[0] <= now_s:
                heapq.heappop(later_s)
    return Trace(block_size, Trace.of(block_size, requests).requests[:num_requests])


@dataclass(frozen=True, slots=True)
class _Text:
    """Stands for a text by its length and its blocks."""

    num_tokens: int = 0
    ids: Words = field(default_factory=lambda: np.empty(0, np.uint64))  # of its full blocks


_Session = Callable[[float], Iterator[TraceRequest]]  # one user's requests, from a start time


class _Traffic:
    """Makes sessions of each kind, from one random stream and one supply of block ids."""

    def __init__(self, block_size: int, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self._block_size = block_size
        self._next_id = 0

    def chats(self) -> _Session:
        """Returns sessions that each hold a conversation under one of 12 system prompts."""
        systems = [self._extend(_Text(), self._around(1200)) for _ in range(12)]

        def session(now_s: float) -> Iterator[TraceRequest]:
            text = self._extend(self._popular(systems), self._around(2500, spread=1.1))
            chance_to_stay = self.random.beta(2, 1.5)  # Some users go on for long, most do not.
            while text.num_tokens < _MAX_CONTEXT_TOKENS:
                request, text = self._ask(now_s, text, self._around(300))
                yield request
                if self.random.random() > chance_to_stay:
                    return
                now_s += request.num_output_tokens / _OUTPUT_TOKENS_PER_S + self._around(
                    60, spread=1.0
                )
                text = self._extend(text, self._around(250, spread=1.2))

        return session

    def agents(self) -> _Session:
        """Returns sessions that each work on a task in a loop of tool calls."""
        toolsets = [self._extend(_Text(), self._around(6000, spread=0.4)) for _ in range(5)]

        def session(now_s: float) -> Iterator[TraceRequest]:
            task = self._extend(self._popular(toolsets), self._around(1500))
            text = task
            for _ in range(self._around(15)):
                request, text = self._ask(now_s, text, self._around(150))
                yield request
                now_s += request.num_output_tokens / _OUTPUT_TOKENS_PER_S + self._around(
                    5, spread=1.3
                )
                text = self._extend(text, self._around(900, spread=1.1))
                if text.num_tokens > _MAX_CONTEXT_TOKENS / 2:  # The agent sums its history up.
                    text = self._extend(task, self._around(2000))

        return session

    def questions(self) -> _Session:
        """Returns sessions that each ask once about one of 600 documents, some of them popular."""
        documents = [self._extend(_Text(), self._around(8000)) for _ in range(600)]
        return self._one_shots(self._popular(documents) for _ in count())

    def chats_and_scans(self) -> _Session:
        """Returns sessions that each chat, read a new document, or read the next of a corpus."""
        fresh = self._one_shots(self._extend(_Text(), self._around(15000)) for _ in count())
        corpus = [self._extend(_Text(), self._around(8000)) for _ in range(250)]
        loop = self._one_shots(cycle(corpus))
        sessions = [self.chats(), fresh, loop]
        return lambda now_s: sessions[self.random.integers(len(sessions))](now_s)

    def _one_shots(self, documents: Iterator[_Text]) -> _Session:
        """Returns sessions that each ask one short question about the next of `documents`."""

        def session(now_s: float) -> Iterator[TraceRequest]:
            prompt = self._extend(next(documents), self._around(100))
            request, _ = self._ask(now_s, prompt, self._around(150))
            yield request

        return session

    def _ask(self, now_s: float, prompt: _Text, num_output: int) -> tuple[TraceRequest, _Text]:
        """Returns a request, and its prompt with the answer added."""
        answered = self._extend(prompt, num_output)
        # The last token of an output never enters the model, so it fills no block.
        written = answered.ids[: (answered.num_tokens - 1) // self._block_size]
        return TraceRequest(now_s, prompt.num_tokens, num_output, chain(written)), answered

    def _extend(self, text: _Text, num_tokens: int) -> _Text:
        """Returns `text`, followed by tokens that nothing else has."""
        total = text.num_tokens + num_tokens
        first = self._next_id
        self._next_id += total // self._block_size - len(text.ids)
        return _Text(total, np.append(text.ids, np.arange(first, self._next_id, dtype=np.uint64)))

    def _around(self, median: float, spread: float = 0.7) -> int:
        """Draws a log-normal count of 1 or more, cut off at three deviations."""
        deviations = max(-3.0, min(3.0, self.random.normal()))
        return math.ceil(median * math.exp(spread * deviations))

    def _popular(self, texts: list[_Text]) -> _Text:
        """Draws one of `texts`, by Zipf's law."""
        return texts[int((len(texts) + 1) ** self.random.random()) - 1]
