"""A backend that says what a test tells it to, and an observer that remembers what it hears."""

import asyncio
from dataclasses import dataclass, field

from warmfleet.core.spec import FleetSpec
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.generation import EndReason, Priority, Start
from warmfleet.wire.lora import NoAdapters


class ScriptedCall:
    worker = 7
    attempts = ()
    num_preemptions = 0

    def __init__(self, submission, sink):
        self.submission = submission
        self.sink = sink
        self.open = {choice.index for choice in submission.choices}
        self.cancelled = set()
        self._started = False

    def cancel(self, choice=None):
        stopped = self.open if choice is None else self.open & {choice}
        self.cancelled |= stopped
        self.open = self.open - stopped

    def start(self):
        if self.open and not self._started:
            self._started = True
            report = CacheReport(miss_new=len(self.submission.prompt))
            self.sink.on_start(Start(self.submission.key, report, 0.0, 0.0))

    def say(self, token_ids, choice=0):
        self.start()
        for token_id in token_ids:
            if choice in self.open:
                self.sink.on_token(choice, int(token_id), None)

    def end(self, reason=EndReason.LENGTH, choice=0):
        self.start()
        if choice in self.open:
            self.open.remove(choice)
            self.sink.on_end(choice, reason)

    async def play(self, token_ids):
        """Gives every choice these tokens, with time for a reader to take each."""
        for token_id in token_ids:
            for choice in list(self.open):
                self.say([token_id], choice)
            await asyncio.sleep(0.002)
        for choice in list(self.open):
            self.end(choice=choice)


class ScriptedBackend:
    """Answers each submission with `answer(submission)`, or with nothing while that is None."""

    enable_prefix_caching = True
    adapters = NoAdapters()

    def __init__(self, answer=None, max_model_len=8192):
        self.spec = FleetSpec("scripted", "float32", "none", 16, 1, max_model_len)
        self.answer = answer
        self.calls = []
        self.idle_calls = []  # which prepare a next turn, and get no answer
        self._tasks = []

    def submit(self, submission, sink):
        call = ScriptedCall(submission, sink)
        if submission.priority is Priority.IDLE:
            self.idle_calls.append(call)
            return call
        self.calls.append(call)
        if self.answer is not None:
            self._tasks.append(asyncio.create_task(call.play(self.answer(submission))))
        return call

    async def call(self, index):
        await until(lambda: len(self.calls) > index)
        return self.calls[index]


@dataclass
class Heard:
    refusals: list = field(default_factory=list)
    reports: list = field(default_factory=list)
    ttfts: list = field(default_factory=list)
    gaps: list = field(default_factory=list)
    records: list = field(default_factory=list)

    def on_refused(self, reason, tenant=None):
        self.refusals.append(reason)

    def on_started(self, start, hashes, num_prompt_tokens):
        self.reports.append(start.report)

    def on_first_token(self, ttft_s):
        self.ttfts.append(ttft_s)

    def on_token(self, gap_s):
        self.gaps.append(gap_s)

    def on_finished(self, record):
        self.records.append(record)

    @property
    def outcomes(self):
        return [record.outcome for record in self.records]


async def until(condition, timeout_s=30):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)
