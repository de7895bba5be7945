"""A runner with no model. Its KV holds a digest of each token's whole context, which it checks.

A read of a block that is unwritten, stale or another prefix's raises `BadRead`, which no engine
catches. `expected_tokens` says what a sequence must get, however it was scheduled.
"""

import copy
import dataclasses
import functools
import hashlib

import numpy as np

from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.spec import FULL_ONLY, FleetSpec
from warmfleet.models.lora import Adapter
from warmfleet.models.lora_fitting import AdapterRoom
from warmfleet.models.vision import Vision
from warmfleet.wire.generation import ImageSpan, Logprobs
from warmfleet.workers.runner.base import FinishedLaunch, RunnerInfo
from warmfleet.workers.runner.plan import StepResult

VOCAB_SIZE = 1000
PLACEHOLDER = 999
_MASK = 2**64 - 1
_BASE = 0x9E3779B97F4A7C15


class BadRead(BaseException):
    pass


def _next_state(state, token_id):
    return (state * _BASE + int(token_id) + 1) & _MASK


def fake_adapter(number):
    """Its digest is a number, which changes the state that a sequence starts from."""
    return Adapter(str(number), {})


def fake_image(start, length, seed=0):
    """Its file is its "embeddings", which a `FakeRunner` takes for token ids."""
    file = np.random.default_rng(seed).integers(0, PLACEHOLDER, length, np.int32).tobytes()
    return ImageSpan(start, length, hashlib.sha256(file).digest(), file=file)


def as_seen(submission):
    """Returns its prompt, with the tokens that its fake images stand for."""
    prompt = submission.prompt.copy()
    for image in submission.images:
        prompt[image.start : image.end] = np.frombuffer(image.file, np.int32)
    return prompt


class FakeTower:
    """It counts the files that it has encoded. `before_encode(is_wanted)` may wait, or raise."""

    def __init__(self, is_two_way=False, row_bytes=4):
        layers = frozenset([0] if is_two_way else [])
        self.vision = Vision(PLACEHOLDER, PLACEHOLDER, two_way_layers=layers)
        self.row_bytes = row_bytes
        self.encoded = []
        self.before_encode = lambda is_wanted: None

    def encode(self, file, is_wanted):
        self.before_encode(is_wanted)
        if len(file) % 4:
            raise InvalidRequestError("image", "is damaged")
        self.encoded.append(file)
        return np.frombuffer(file, np.int32).astype(np.float32).reshape(1, -1, 1)

    def set_num_threads(self, num_threads):
        pass


def state_of(token_ids, adapter=""):
    state = 1 + int(adapter or 0)
    for token_id in token_ids:
        state = _next_state(state, token_id)
    return state


def logits_of(state, vocab_size=VOCAB_SIZE):
    """From -4 to 4."""
    mixed = np.arange(1, 2 * vocab_size, 2, dtype=np.uint64) * np.uint64(_BASE) ^ np.uint64(state)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0x94D049BB133111EB)
    return (mixed >> np.uint64(40)).astype(np.float32) / 2**21 - 4


def _pick(logits, temperature, seed, choice, position):
    if temperature:
        key = state_of([seed, choice, position])
        logits = logits / np.float32(temperature) + logits_of(key, len(logits))
    return int(logits.argmax())


def expected_tokens(prompt, sampling, choice=0, vocab_size=VOCAB_SIZE, adapter=""):
    """One sequence's whole answer, worked out plainly. It knows no grammar."""
    state, output = state_of(prompt, adapter), []
    while len(output) < sampling.max_tokens:
        logits, biases = logits_of(state, vocab_size), np.zeros(vocab_size)
        if (penalty := np.float32(sampling.repetition_penalty)) != 1:
            seen = sorted({*map(int, prompt), *output})
            logits[seen] = np.where(
                logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty
            )
        for token_id, bias in sampling.logit_bias:
            biases[token_id] = bias
        counts = np.bincount(np.array(output, int), minlength=vocab_size)
        biases -= sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
        if len(output) < sampling.min_tokens:
            biases[list(sampling.stop_token_ids)] = -np.inf
        logits += biases.astype(np.float32)
        position = len(prompt) + len(output)
        output.append(_pick(logits, sampling.temperature, sampling.seed, choice, position))
        if output[-1] in sampling.stop_token_ids:
            break
        state = _next_state(state, output[-1])
    return output


def _logprobs(logits, token_ids, num_top):
    logits = np.array(logits, np.float32)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    top_ids = np.argsort(-logprobs, axis=1)[:, :num_top].astype(np.int32)
    chosen = logprobs[np.arange(len(logits)), token_ids]
    return Logprobs(chosen, top_ids, np.take_along_axis(logprobs, top_ids, 1))


def expected_logprobs(token_ids, start, num_top, vocab_size=VOCAB_SIZE):
    """Of `token_ids[start:]`, each after the tokens before it."""
    state, logits = state_of(token_ids[:start]), []
    for token_id in token_ids[start:]:
        logits.append(logits_of(state, vocab_size))
        state = _next_state(state, token_id)
    targets = np.array(token_ids[start:], int)
    return _logprobs(np.reshape(logits, (-1, vocab_size)), targets, num_top)


class _LateLaunch:
    def __init__(self, runner, plan, earlier):
        self.runner, self.plan, self.earlier = runner, plan, earlier
        self.rules = self.outcome = None

    def sample(self, rules):
        try:
            self.runner.before_call()
        except Exception:
            self.runner.unfinished.remove(self)
            raise
        self.rules = copy.deepcopy(rules)

    def result(self):
        runner, plan, earlier, self.earlier = self.runner, self.plan, self.earlier, None
        if runner.unfinished.pop(0) is not self or self.rules is None:
            raise BadRead("a step was collected out of turn")
        if earlier is not None and earlier.outcome is None:  # It computes on what that left behind.
            runner.scribble(plan, 1)
            return StepResult(np.zeros(len(plan.sampling.rows), np.int32))
        token_ids = plan.token_ids.copy()
        for row, sampled_row in plan.carried:
            token_ids[row] = earlier.outcome.token_ids[sampled_row]
        plan = dataclasses.replace(plan, token_ids=token_ids)
        self.outcome = runner._sample(plan, runner._run(plan), self.rules)
        return self.outcome


class _PaddedBlocks:
    """As on a GPU, they are reached only by copies."""

    in_host = None

    def __init__(self, kv, block_bytes):
        self._used, self._block_bytes = kv.view(np.uint8).reshape(len(kv), -1), block_bytes

    def allocate(self, num_blocks):
        return np.empty((num_blocks, self._block_bytes), np.uint8)

    def read(self, block_ids, out, rows):
        out[rows] = 0
        out[rows, : self._used.shape[1]] = self._used[block_ids]

    def write(self, block_ids, data, rows):
        self._used[block_ids] = data[rows, : self._used.shape[1]]


class FakeRunner:
    """`before_run(plan)` may sleep, or raise to fail the step. `block_bytes` pads the blocks.

    With `finishes_late`, a step touches its blocks only once its result is asked for. Then
    `before_call()` may also fail the call that launches or samples it.
    """

    def __init__(
        self,
        num_blocks=64,
        block_size=16,
        max_num_batched_tokens=256,
        max_model_len=4096,
        vocab_size=VOCAB_SIZE,
        block_bytes=None,
        before_run=None,
        finishes_late=False,
        groups=FULL_ONLY,
        max_loras=0,
    ):
        self.info = RunnerInfo(
            FleetSpec("fake", "uint64", "fake", block_size, 1, max_model_len, groups),
            vocab_size,
            num_blocks,
            block_bytes or block_size * 16,
            max_num_batched_tokens,
            "no model",
            finishes_late,
            AdapterRoom(max_loras, 8) if max_loras else None,
        )
        self._adapters = [None] * max_loras + [""]  # The last is NO_ADAPTER's.
        self.before_run = before_run
        self.before_call = lambda: None
        self.unfinished = []  # late steps, oldest first
        self.num_overlapped = 0  # steps launched while another was unfinished
        self.step_sizes = []  # tokens in each step that succeeded
        self._kv = np.zeros((num_blocks, block_size, 2), np.uint64)  # (token, state)

    def launch(self, plan):
        if not self.info.finishes_late:
            assert not len(plan.carried)
            return FinishedLaunch(functools.partial(self._sample, plan, self._run(plan)))
        self.before_call()
        earlier = self.unfinished[-1] if self.unfinished else None
        if len(self.unfinished) > 1 or (earlier.rules is None if earlier else len(plan.carried)):
            raise BadRead("a step was launched out of turn")
        self.num_overlapped += earlier is not None
        self.unfinished.append(_LateLaunch(self, plan, earlier))
        return self.unfinished[-1]

    def load_adapter(self, lora_slot, adapter):
        self._adapters[lora_slot] = adapter.digest

    def scribble(self, plan, value):
        for each in self._columns(plan):
            self._kv.reshape(-1, 2)[each.kv_slots] = value
        if plan.states:
            self._kv[plan.states.targets] = value

    def _columns(self, plan):
        """The plan of each kind of attention, with the full one first."""
        groups, size = self.info.spec.groups, self.info.spec.block_size
        windows = range(groups.tail_width if groups.window else 0)
        return [plan] * groups.has_full + [plan.for_column(column, size) for column in windows]

    def _run(self, plan):
        self._check_plan(plan)
        if plan.images is not None:
            token_ids = plan.token_ids.copy()
            token_ids[plan.images.rows] = plan.images.embeddings[0, :, 0]
            plan = dataclasses.replace(plan, token_ids=token_ids)
        flat, columns = self._kv.reshape(-1, 2), self._columns(plan)
        for source, target in plan.block_copies:
            self._kv[target] = self._kv[source]
        if plan.cleared_blocks is not None:
            self._kv[plan.cleared_blocks] = 0
        before = plan.states and self._kv[plan.states.sources]
        self.scribble(plan, 0)  # what a step that fails leaves behind
        if self.before_run is not None:
            self.before_run(plan)
        for number, each in enumerate(columns):
            flat[each.kv_slots, 0] = plan.token_ids + 2**20 * number
        # The second "layer": any token of the step can be read now, but no state yet.
        states = []
        for i, rows in enumerate(map(slice, plan.query_starts, plan.query_starts[1:])):
            adapter = "" if plan.adapters is None else self._adapters[plan.adapters[i]]
            if adapter is None:
                raise BadRead(f"sequence {i} has a LoRA slot with no adapter")
            states.append(self._states(columns[0], i, plan.positions[rows.start], adapter))
            for each in columns:
                flat[each.kv_slots[rows], 1] = states[i][rows.start - rows.stop :]
        for i, expected in enumerate(states):
            count, window = plan.query_starts[i + 1] - plan.query_starts[i], self._window
            for number, each in enumerate(columns):
                seen = expected if each is plan else expected[1 - window - count :]
                stored = self._stored(each, i)[-len(seen) :]
                if len(stored) < len(seen) or (stored[:, 1] != seen).any():
                    raise BadRead(f"sequence {i} read a position that is unwritten or another's")
                if (stored[:, 0] >> 20 != number).any():
                    raise BadRead(f"sequence {i} read another column")
            if plan.states:
                numbers = np.arange(plan.states.targets.shape[1], dtype=np.uint64)
                if len(expected) > count and (expected[-count - 1] ^ numbers != before[i].T).any():
                    raise BadRead(f"sequence {i} went on from a wrong state")
                self._kv[plan.states.targets[i]] = (expected[-1] ^ numbers)[:, None, None]
        self.step_sizes.append(len(plan.token_ids))
        starts = plan.query_starts
        return np.concatenate([each[starts[i] - starts[i + 1] :] for i, each in enumerate(states)])

    @property
    def _window(self):
        return self.info.spec.groups.window

    @property
    def blocks(self):
        return _PaddedBlocks(self._kv, self.info.block_bytes)

    def _check_plan(self, plan):
        info, lengths = self.info, np.diff(plan.query_starts)
        ends = np.repeat(plan.context_lens - plan.query_starts[1:], lengths)
        if not (
            lengths.min() > 0
            and len(plan.token_ids) <= info.max_num_batched_tokens
            and len(
                set(
                    written := np.concatenate(
                        [each.kv_slots for each in self._columns(plan)]
                    ).tolist()
                )
            )
            == len(written)
            and (plan.positions == ends + np.arange(len(ends))).all()
            and 0 <= plan.token_ids.min() <= plan.token_ids.max() < info.vocab_size
            and 0 <= plan.block_tables.min() <= plan.block_tables.max() < info.num_blocks
        ):
            raise BadRead(f"the plan is malformed: {plan}")

    def _stored(self, plan, i):
        return self._kv[plan.block_tables[i]].reshape(-1, 2)[: plan.context_lens[i]]

    def _states(self, plan, i, position, adapter):
        """Those that the tokens imply which sequence `i` finds through its table.

        With only a window to see, it trusts the first state in it.
        """
        query = plan.token_ids[plan.query_starts[i] : plan.query_starts[i + 1]]
        stored = self._stored(plan, i)[: -len(query)]
        known = np.array([state_of([], adapter)], np.uint64)
        is_cut = not self.info.spec.groups.has_full and position >= self._window
        if is_cut:
            known, stored = stored[1 - self._window :][:1, 1], stored[1 - self._window :][1:]
        tokens = np.append(stored[:, 0], query.astype(np.uint64))
        powers = np.cumprod(np.full(len(tokens), _BASE, np.uint64))
        inverses = np.cumprod(np.full(len(tokens), pow(_BASE, -1, 2**64), np.uint64))
        states = powers * (np.cumsum((tokens + np.uint64(1)) * inverses) + known)
        return np.append(known, states) if is_cut else states

    def _sample(self, plan, states, rules):
        sampling, vocab_size = plan.sampling, self.info.vocab_size
        raw = np.array([logits_of(each, vocab_size) for each in states[sampling.rows]], np.float32)
        logits = raw.copy()
        if (edits := rules.edits) is not None:
            old = logits[edits.rows, edits.token_ids]
            scaled = np.where(old > 0, old / edits.penalties, old * edits.penalties)
            logits[edits.rows, edits.token_ids] = scaled + edits.biases
        if (masks := rules.masks) is not None:
            assert masks.bits.shape == (len(masks.rows), -(-vocab_size // 32))
            allowed = np.unpackbits(masks.bits.view(np.uint8), 1, vocab_size, "little")
            logits[masks.rows] = np.where(allowed, logits[masks.rows], -np.inf)
        settings = sampling.temperatures, sampling.seeds, sampling.choices, sampling.positions
        token_ids = np.array(list(map(_pick, logits, *settings)), np.int32)
        logprobs = scores = None
        if (rows := sampling.logprob_rows) is not None:
            logprobs = _logprobs(raw[rows], token_ids[rows], sampling.num_top_logprobs)
        if (scoring := plan.scoring) is not None:
            scored = [logits_of(each, vocab_size) for each in states[scoring.rows]]
            scores = _logprobs(scored, scoring.target_ids, scoring.num_top_logprobs)
        return StepResult(token_ids, logprobs, scores)
