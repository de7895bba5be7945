"""Drives an engine step by step, and checks the order of everything that it says."""

import itertools
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from support.fake_runner import FakeRunner, as_seen, expected_tokens
from warmfleet.cache.events import DISK, digest_of
from warmfleet.cache.hashing import chain_root, hash_blocks, hash_prompt, scope_span
from warmfleet.core.options import EngineOptions
from warmfleet.core.ownership import DEFAULT_SHARE, Owner
from warmfleet.core.spec import (
    FULL_ONLY,
    CacheGroups,
    FullAttentionGroup,
    RecurrentGroup,
    WindowGroup,
)
from warmfleet.wire.generation import Choice, ImageFile, Priority, Sampling, Submission
from warmfleet.wire.placement import CacheHint
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.kv.disk import RankDisk
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.kv.transfers import Pull
from warmfleet.workers.scheduler.drafter import GUESSED_TOKENS, Guesses

_keys = itertools.count(1)


def with_window(window, width):
    return CacheGroups.of(FullAttentionGroup(), WindowGroup(window, width))


def only_window(window, width):
    return CacheGroups.of(WindowGroup(window, width))


def with_state(width):
    return CacheGroups.of(FullAttentionGroup(), RecurrentGroup(width))


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 1000, count).tolist()


def make_submission(
    spec,
    prompt,
    max_tokens=4,
    n=1,
    choices=None,
    salt="",
    batch=False,
    hint=None,
    states_seed=False,
    adapter="",
    tenant="",
    share=DEFAULT_SHARE,
    keeps_nothing=False,
    **sampling,
):
    root, key = chain_root(spec.digest(), tenant, salt, adapter), next(_keys)
    return Submission(
        key,
        f"request-{key}",
        np.array(prompt, np.int32),
        root,
        hash_blocks(root, prompt, spec.block_size),
        Sampling(max_tokens, **sampling),
        tuple(map(Choice, range(n))) if choices is None else tuple(choices),
        Priority.BATCH if batch else Priority.ONLINE,
        hint=hint or CacheHint(),
        is_private=bool(tenant or salt),
        states_seed=states_seed,
        adapter=adapter,
        owner=Owner.of(tenant, salt),
        share=share,
        keeps_nothing=keeps_nothing,
    )


def with_images(submission, images, spec, tenant=""):
    spans = [scope_span(tenant, ""), *(image.hash_span() for image in images)]
    hashes = hash_prompt(spec.digest(), submission.prompt, spans, spec.block_size).hashes
    return replace(submission, images=tuple(images), hashes=hashes)


@dataclass
class Answer:
    submission: Submission
    open: set
    start: object = None
    failure: object = None
    tokens: dict = field(default_factory=lambda: defaultdict(list))
    logprobs: dict = field(default_factory=lambda: defaultdict(list))
    ends: dict = field(default_factory=dict)

    @property
    def report(self):
        return self.start.report

    def expected(self, choice=0):
        asked = self.submission
        return expected_tokens(as_seen(asked), asked.sampling, choice, adapter=asked.adapter)

    @property
    def is_right(self):
        """Every choice ended with the fake model's tokens."""
        return all(
            each.index in self.ends
            and [*each.generated, *self.tokens[each.index]] == self.expected(each.index)
            for each in self.submission.choices
        )


class Oracle:
    """A drafter that knows whole answers, and gets a share of their tokens wrong."""

    def __init__(self, wrong=0.15, seed=0):
        self.texts = []  # prompts with their answers
        self._wrong, self._rng = wrong, np.random.default_rng(seed)

    def guess(self, tokens, rows, lengths):
        token_ids = np.zeros((len(rows), GUESSED_TOKENS), np.int32)
        for guessed, row, length in zip(token_ids, rows, lengths, strict=True):
            known = tokens[row, :length].tolist()
            rest = next((text[length:] for text in self.texts if text[:length] == known), [])
            guessed[: len(rest)] = rest[:GUESSED_TOKENS]
        token_ids[self._rng.random(token_ids.shape) < self._wrong] = 20
        is_offered = np.arange(GUESSED_TOKENS) < self._rng.integers(0, 24, (len(rows), 1))
        return Guesses(token_ids, is_offered.astype(np.float32))

    def begin(self, *arguments):
        pass

    end = begin

    def forget(self, *arguments):
        return 0


class ManualMover:
    """Makes a copy only when told to. A pull's address is a key of `peers`."""

    def __init__(self, store):
        self.store = store
        self.peers = {}
        self.jobs = []
        self.num_aborts = 0

    def offload(self, block_ids, host_blocks):
        return self._queue(lambda: self.store.offload(block_ids, host_blocks))

    def restore(self, host_blocks, block_ids):
        self._scribble(block_ids)
        return self._queue(lambda: self.store.restore(host_blocks, block_ids))

    def pull(self, source, hashes, block_ids):
        def copy():
            peer = self.peers[source.address]
            lease = peer.engine.lend(hashes).result()
            count = len(lease.places)
            self.store.write(block_ids[:count], peer.store.read(lease.tiers, lease.places))
            peer.engine.give_back(lease.id)
            return count

        def abort():
            self.num_aborts += 1

        return Pull(self._queue(copy, block_ids), abort)

    def pull_image_rows(self, address, name, num_rows):
        return self._queue(lambda: self.peers[address].engine.last_image_rows(name, num_rows))

    def finish(self, index=0, fail=False):
        copy, future, pulled_into = self.jobs.pop(index)
        if not fail:
            try:
                future.set_result(copy())
            except PermissionError as error:
                future.set_exception(error)
        elif pulled_into is None:
            future.set_exception(OSError("the copy failed"))
        else:
            self._scribble(pulled_into)
            future.set_result(0)

    def finish_all(self, fail=False):
        while self.jobs:
            self.finish(fail=fail)

    def _scribble(self, block_ids):
        self.store.write(block_ids, np.ones((len(block_ids), self.store.block_bytes), np.uint8))

    def _queue(self, copy, pulled_into=None):
        self.jobs.append((copy, Future(), pulled_into))
        return self.jobs[-1][1]


class ManualDisk:
    """Makes each call to a real disk one of a `ManualMover`'s jobs."""

    def __init__(self, disk, jobs):
        self._disk, self._jobs = disk, jobs
        self.id, self.take_events = disk.id, disk.take_events

    def __getattr__(self, name):
        def queue(*arguments):
            call = getattr(self._disk, name)
            self._jobs.append((lambda: call(*arguments).result(), Future(), None))
            return self._jobs[-1][1]

        return queue


class ManualThread:
    """Makes each call that is submitted to it one of a `ManualMover`'s jobs."""

    def __init__(self, jobs):
        self._jobs = jobs

    def submit(self, work, *arguments):
        def run():
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work(*arguments))
                except Exception as error:
                    outcome.set_exception(error)

        outcome = Future()
        self._jobs.append((run, Future(), None))
        return outcome


class Driver:
    """Keywords are `EngineOptions`; without a runner, the sizes among them go to a `FakeRunner`."""

    def __init__(
        self,
        runner=None,
        host_blocks=0,
        grammars=None,
        finishes_late=False,
        groups=FULL_ONLY,
        drafter=None,
        tower=None,
        **options,
    ):
        sizes = ("num_blocks", "block_size", "max_num_batched_tokens", "max_model_len", "max_loras")
        sized = {k: options[k] for k in sizes if k in options}
        self.runner = runner or FakeRunner(finishes_late=finishes_late, groups=groups, **sized)
        self.spec = self.runner.info.spec
        self.store = BlockStore(self.runner, host_blocks * self.runner.info.block_bytes / 2**30)
        self.mover = ManualMover(self.store)
        self.disk = RankDisk.open(self.store, EngineOptions(**options))
        self.now_s = 0.0
        self.engine = Engine(
            self.runner,
            EngineOptions(**options),
            self.mover,
            self.store.num_host_blocks,
            grammars=grammars,
            drafter=drafter,
            tower=tower,
            disk=self.disk and ManualDisk(self.disk, self.mover.jobs),
            clock=lambda: self.now_s,
        )
        if tower is not None:
            self.engine._tower_queue._thread = ManualThread(self.mover.jobs)
        self.answers = {}
        self.sent_files = []
        self.index = set()  # (hash, tier), from the events
        self.on_disk = set()  # hashes, likewise
        self.unsettled = set()

    @property
    def stats(self):
        return self.engine.stats()

    def submit(self, prompt, max_tokens=4, **settings):
        return self.send(make_submission(self.spec, prompt, max_tokens, **settings))

    def send(self, submission):
        answer = Answer(submission, {choice.index for choice in submission.choices})
        self.answers[submission.key] = answer
        # As on the wire, the files stay behind.
        images = tuple(replace(image, file=b"") for image in submission.images)
        self.engine.submit(replace(submission, images=images) if images else submission)
        return answer

    def cancel(self, answer, choice=None):
        self.engine.cancel(answer.submission.key, choice)
        answer.open -= answer.open if choice is None else {choice}

    def step(self):
        self._read(self.engine.step())
        self.engine.check_invariants()
        self.read_news()

    def run(self, limit=5000):
        """Steps, and makes each copy, until nothing is left to do."""
        for _ in range(limit):
            self.step()
            if not (self.engine.is_busy or self.mover.jobs):
                assert not any(answer.open for answer in self.answers.values()), "it is stuck"
                assert not self.unsettled
                return
            self.mover.finish_all()
        raise AssertionError("it does not end")

    def generate(self, prompt, max_tokens=4, **settings):
        answer = self.submit(prompt, max_tokens, **settings)
        self.run()
        return answer

    def forget(self, order, **limits):
        """Returns the counts, once the disk has forgotten too. Other requests go on meanwhile."""
        self.engine.forget(order, done := Future(), **limits)
        self.step()
        while not done.done():
            self.mover.finish_all()
            self.step()
        return done.result()

    def read_news(self):
        news = self.engine.take_news(digest=True)
        if news.is_snapshot:
            self.index.clear()
        for block_hash, kind in zip(news.events.hashes, news.events.kinds.tolist(), strict=True):
            entry = (block_hash.tobytes(), kind // 2)
            if kind // 2 == DISK:
                (self.on_disk.discard if kind % 2 else self.on_disk.add)(entry[0])
                continue
            assert (entry in self.index) == kind % 2
            self.index ^= {entry}
        snapshot = self.engine.take_news(snapshot=True).events
        stored = zip(snapshot.hashes, snapshot.kinds.tolist(), strict=True)
        assert self.index == {(block_hash.tobytes(), kind // 2) for block_hash, kind in stored}
        assert news.digest == digest_of(snapshot)
        self.unsettled.update(news.accepted)
        for key in news.settled:
            self.unsettled.remove(key)

    def _read(self, output):
        for start in output.starts:
            answer = self.answers[start.key]
            assert answer.start is None and answer.open
            answer.start = start
        columns = output.keys.tolist(), output.choices.tolist(), output.token_ids.tolist()
        for row, (key, choice, token_id) in enumerate(zip(*columns, strict=True)):
            answer = self.answers[key]
            assert answer.start is not None and choice in answer.open
            answer.tokens[choice].append(token_id)
            if row in output.logprobs:
                answer.logprobs[choice].append(output.logprobs[row])
        for end in output.ends:
            answer = self.answers[end.key]
            assert answer.start is not None
            answer.open.remove(end.choice)
            answer.ends[end.choice] = end.reason
        for failure in output.failures:
            answer = self.answers[failure.key]
            answer.failure, answer.open = failure, set()
        for wanted in output.wanted_images:
            file = self.answers[wanted.key].submission.images[wanted.index].file
            self.sent_files.append(file)
            answer = ImageFile(wanted.key, wanted.index, file)
            ManualThread(self.mover.jobs).submit(self.engine.add_image_file, answer)


def assert_drafts_change_nothing(runner, prompts, num_tokens=24):
    """On a runner with a model: the same tokens and log-probabilities, bit for bit."""
    cases = [{"temperature": 0.8, "seed": 3, "repetition_penalty": 1.2, "n": 2}, {}]
    oracle, answers = Oracle(), []
    for options in ({"speculation": "off"}, {"drafter": oracle}):
        driver = Driver(runner, max_num_seqs=8, **options)
        pairs = zip(prompts, itertools.cycle(cases))
        answers.append([driver.submit(p, num_tokens, logprobs=2, **case) for p, case in pairs])
        driver.run()
        for prompt, answer in zip(prompts, answers[0], strict=True):
            oracle.texts += [prompt + text for text in answer.tokens.values()]
    for plain, drafted in zip(*answers, strict=True):
        assert drafted.tokens == plain.tokens
        for choice, expected in plain.logprobs.items():
            ours, theirs = ([e.top for e in each] for each in (drafted.logprobs[choice], expected))
            np.testing.assert_array_equal(ours, theirs)
    assert 0 < driver.stats.accepted_tokens < driver.stats.drafted_tokens
