"""Turns a trace of agents' sessions into smaller chats, and replays them against a server.

A trace has only lengths and hashes, so the text is random words. Each chat grows as its session
did, and is cut back where the session's history was edited. The server's own answers go into the
history, as an agent's do.
"""

import asyncio
import collections
import contextlib
import json
import random
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx
import numpy as np

TRACE_BLOCK_TOKENS = 512
MESSAGE_TOKENS = 5  # about what a template adds to a message
CACHED_SHARE = 0.8  # A turn that repeats so much of an earlier one is a "cached turn".
# With a space before it, each is one token in any common vocabulary.
_WORDS = """
    the of and to in is that for it with as on be at by this from or an are not but have all one
    file line test code name type value error list call run time data path text class read write
    open close first last next new old left right small large each other same more less make use
"""


@dataclass(frozen=True)
class Turn:
    """Holds one request of a session, in tokens of the smaller chat."""

    session: int
    at_ms: float  # in the trace, since its session began
    num_kept: int  # of the history before it
    num_prompt: int
    num_output: int

    @property
    def is_cached(self):
        """Whether a cache that forgot nothing would have most of it, whatever this server has."""
        return self.num_kept >= CACHED_SHARE * self.num_prompt


def read_turns(path, num_sessions, num_turns, scale, skip=0):
    """Returns the first turns of the first sessions that have so many, as if all began together.

    Lengths are divided by `scale`, and `skip` such sessions are passed over.
    """
    lines_of = collections.defaultdict(list)
    with open(path) as lines:
        for line in map(json.loads, lines):
            lines_of[line["session"]].append(line)
    long_enough = [lines for lines in lines_of.values() if len(lines) >= num_turns]
    chosen = long_enough[skip : skip + num_sessions]
    if len(chosen) < num_sessions:
        raise SystemExit(f"{path} has only {len(long_enough)} sessions of {num_turns} turns.")
    turns = [turn for lines in chosen for turn in _turns_of(lines[:num_turns], scale)]
    return sorted(turns, key=lambda turn: turn.at_ms)


def count_tokens(turns):
    """Returns the tokens of all sessions together, each at its longest."""
    longest = collections.Counter()
    for turn in turns:
        longest[turn.session] = max(longest[turn.session], turn.num_prompt + turn.num_output)
    return longest.total()


def _turns_of(lines, scale):
    previous = None
    num_history = 0
    for line in lines:
        num_kept = num_history
        if previous is not None:
            num_shared = _count_shared(previous["hash_ids"], line["hash_ids"])
            if num_shared < previous["input_length"] // TRACE_BLOCK_TOKENS:  # It was edited.
                num_kept = num_shared * TRACE_BLOCK_TOKENS // scale
        # A turn has at least a word, and the template's tokens for it and for the answer.
        num_prompt = max(line["input_length"] // scale, num_kept + 2 * MESSAGE_TOKENS + 1)
        num_output = max(1, line["output_length"] // scale)
        at_ms = line["timestamp"] - lines[0]["timestamp"]
        yield Turn(line["session"], at_ms, num_kept, num_prompt, num_output)
        previous = line
        num_history = num_prompt + num_output


def _count_shared(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class _Message(NamedTuple):
    role: str
    text: str
    num_tokens: int  # the template's included


class Chat:
    """Holds one session's history."""

    def __init__(self, session):
        self._random = random.Random(session)
        self._messages = []

    def ask(self, turn):
        """Adds the turn's question, and returns all messages."""
        # A user's message that the cut falls in keeps its beginning, and goes on with new words.
        room = turn.num_kept
        words = []
        for index, message in enumerate(self._messages):
            if message.num_tokens > room:
                start = index - index % 2  # of that exchange, since roles must alternate
                room += sum(each.num_tokens for each in self._messages[start:index])
                words = self._messages[start].text.split()[:room]
                del self._messages[start:]
                break
            room -= message.num_tokens
        num_tokens = turn.num_prompt - (turn.num_kept - room) - MESSAGE_TOKENS
        words += self._random.choices(_WORDS.split(), k=num_tokens - MESSAGE_TOKENS - len(words))
        self._messages.append(_Message("user", " ".join(words), num_tokens))
        return [{"role": each.role, "content": each.text} for each in self._messages]

    def hear(self, turn, answer):
        self._messages.append(_Message("assistant", answer, turn.num_output + MESSAGE_TOKENS))


@dataclass
class Replay:
    """Sends turns in their order, a few at a time. A session's turn waits for its last answer."""

    turns: list[Turn]
    model: str
    concurrency: int
    headers: dict[str, str] = field(default_factory=dict)

    async def run(self, url, limit_s=None):
        """Returns the figures. After `limit_s` it gives up, and they cover the turns so far."""
        self._unsent = list(self.turns)
        self._busy = set()  # sessions
        self._chats = {turn.session: Chat(turn.session) for turn in self.turns}
        self._records = []
        options = {"base_url": url, "headers": self.headers, "timeout": None, "trust_env": False}
        async with httpx.AsyncClient(**options) as client:
            await self._warm_up(client)
            began_s = time.perf_counter()
            users = asyncio.gather(*(self._take_turns(client) for _ in range(self.concurrency)))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(users, limit_s)
            return self._figures(time.perf_counter() - began_s)

    async def _warm_up(self, client):
        """Opens the connections and runs each worker once, with text that no session has."""
        asks = [[{"role": "user", "content": f"{n}. " * 8}] for n in range(self.concurrency)]
        await asyncio.gather(*(self._chat(client, f"w{n}", ask, 2) for n, ask in enumerate(asks)))

    async def _take_turns(self, client):
        # If every turn that is left is a busy session's, those who made them busy will send them.
        while turn := next((each for each in self._unsent if each.session not in self._busy), None):
            self._unsent.remove(turn)
            self._busy.add(turn.session)
            chat = self._chats[turn.session]
            answer, record = await self._chat(client, turn.session, chat.ask(turn), turn.num_output)
            chat.hear(turn, answer)
            self._records.append(record | {"is_cached": turn.is_cached})
            self._busy.remove(turn.session)

    async def _chat(self, client, session, messages, max_tokens):
        """Streams one answer. Returns its text, and its usage and time to first token."""
        body = {"model": self.model, "messages": messages, "max_tokens": max_tokens}
        body |= {"temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers = {"X-Session-ID": str(session)}  # A router may go by it. Ours does not.
        answer = ""
        record = {}
        sent_s = time.perf_counter()
        async with client.stream(
            "POST", "/v1/chat/completions", json=body, headers=headers
        ) as reply:
            if reply.is_error:
                raise RuntimeError(f"{reply.status_code}: {(await reply.aread()).decode()}")
            async for line in reply.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise RuntimeError(chunk["error"])
                for choice in chunk["choices"]:
                    text = choice["delta"].get("content") or ""
                    answer += text
                    # A chunk with only the role may come before the model has run.
                    if text or choice.get("finish_reason"):
                        record.setdefault("ttft_s", time.perf_counter() - sent_s)
                if usage := chunk.get("usage"):
                    details = usage.get("prompt_tokens_details") or {}
                    record["prompt_tokens"] = usage["prompt_tokens"]
                    record["cached_tokens"] = details.get("cached_tokens") or 0
                    record["output_tokens"] = usage["completion_tokens"]
        assert record["output_tokens"] == max_tokens, "The server does not follow `ignore_eos`."
        return answer, record

    def _figures(self, seconds):
        records = self._records
        prompt_tokens = sum(each["prompt_tokens"] for each in records)
        cached_ttfts_s = [each["ttft_s"] for each in records if each["is_cached"]] or [np.nan]
        return {
            "is_whole": len(records) == len(self.turns),
            "turns": len(records),
            "seconds": seconds,
            "turns_per_s": len(records) / seconds,
            "prompt_tokens": prompt_tokens,
            "hit_rate": sum(each["cached_tokens"] for each in records) / max(1, prompt_tokens),
            "cached_p50_s": float(np.median(cached_ttfts_s)),
            "cached_p95_s": float(np.percentile(cached_ttfts_s, 95)),
        }
