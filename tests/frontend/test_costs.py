"""What one request, or one tenant, may cost a gateway."""

import asyncio
import threading

import numpy as np
import psutil
import pytest

from support.scripted import ScriptedBackend, until
from warmfleet import InvalidRequestError, OverloadedError, SamplingParams
from warmfleet import StructuredOutputsParams as Constraint
from warmfleet.api import limits
from warmfleet.api.request import Request
from warmfleet.core.options import GatewayOptions
from warmfleet.frontend.budget import Budget
from warmfleet.frontend.fairness import WorkQueues
from warmfleet.frontend.frontend import Frontend
from warmfleet.models import open_checkpoint
from warmfleet.wire.generation import Logprobs

WORD = 1000
PATTERNS = {f"p{i}": {"pattern": f"(?i){i}" + r"\p{Any}" * 290} for i in range(4)}
SLOW = SamplingParams(structured_outputs=Constraint(json={"properties": PATTERNS}))


@pytest.fixture(scope="module")
def checkpoint(tiny_model):
    return open_checkpoint(tiny_model)


@pytest.fixture
def backend():
    return ScriptedBackend(max_model_len=2**17)


@pytest.fixture
def frontend(backend, checkpoint):
    return Frontend(backend, checkpoint, GatewayOptions(max_queued_requests=8))


def busy_trials():
    trials = [p for p in psutil.Process().children() if p.status() == psutil.STATUS_RUNNING]
    return [trial for trial in trials if "grammar_trial" in " ".join(trial.cmdline())]


async def test_compiling_ends_at_its_limit_or_when_the_caller_leaves(frontend):
    leaving = asyncio.create_task(frontend.start(Request("Hi", SLOW)))
    await until(busy_trials)
    [trial] = busy_trials()
    trial.suspend()  # so that its own limit cannot be what ends it
    leaving.cancel()
    await until(lambda: not trial.is_running())
    with pytest.raises(InvalidRequestError, match="compiling it takes more than 1 s"):
        await frontend.start(Request("Hi", SLOW))
    plain = SamplingParams(structured_outputs=Constraint(regex="after all"))
    assert (await frontend.start(Request("Hi", plain))).prepared.sampling.grammar


async def test_a_full_lane_holds_up_no_other_and_stays_full_when_its_caller_leaves():
    queues, release, began = WorkQueues(), threading.Event(), threading.Event()
    slow = asyncio.create_task(
        queues.run("a", "parse", False, lambda: began.set() or release.wait())
    )
    await until(began.is_set)
    slow.cancel()
    behind = asyncio.create_task(queues.run("a", "parse", False, release.is_set))
    assert await queues.run("b", "parse", False, lambda: "another tenant")
    assert await queues.run("a", "reply", False, lambda: "another lane")
    release.set()
    assert await behind


def test_a_tenant_s_calls_and_bytes_are_bounded_and_small_calls_always_fit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENANT_CALLS", 2)
    budget = Budget()
    with budget.open("a") as small:
        with budget.open("a") as large, budget.open("b") as other:
            for account in (large, other):
                account.hold(limits.SMALL_BYTES + limits.MAX_TENANT_BYTES)
            small.hold(limits.SMALL_BYTES)
            with pytest.raises(OverloadedError, match="bytes"):
                small.hold(1)
            with pytest.raises(OverloadedError, match="2 calls"):
                budget.open("a")
        small.hold(limits.MAX_TENANT_BYTES)


async def test_a_text_that_is_far_too_long_is_never_tokenised_whole(frontend, monkeypatch):
    sizes = []

    def encode(texts):
        sizes.extend(map(len, texts))
        return [np.zeros(len(text), np.int32) for text in texts]

    monkeypatch.setattr(frontend.preparer.tokenizer, "encode_each", encode)
    for text, problem in [("1" * 2**20, "more than 262144"), ("é" * (2**20 + 1), "2097152 bytes")]:
        with pytest.raises(InvalidRequestError, match=f"maximum context length is.*{problem}"):
            await frontend.tokenize(Request(text))
    assert max(sizes) <= 2**15 and sum(sizes) < 2**19


async def test_a_long_list_of_prompts_takes_half_the_queue_and_is_served(frontend, backend):
    starting = asyncio.create_task(frontend.start_all([Request([i]) for i in range(20)]))
    for number in range(20):
        call = await backend.call(number)
        assert frontend.num_queued <= 4
        call.say([WORD])
    assert [each.prepared.tokens.tolist() for each in await starting] == [[i] for i in range(20)]
    assert len({call.submission.sampling.seed for call in backend.calls}) == 20


async def test_a_list_runs_only_if_all_is_valid_and_stops_with_its_caller(frontend, backend):
    with pytest.raises(InvalidRequestError):
        await frontend.start_all([Request("Hi")] * 19 + [Request("")])
    assert not backend.calls
    starting = asyncio.create_task(frontend.start_all([Request("Hi")] * 20))
    await backend.call(0)
    starting.cancel()
    await asyncio.wait([starting])
    assert [call.cancelled for call in backend.calls] == [{0}] * 3
    assert frontend.num_active == frontend.num_queued == 0


@pytest.mark.parametrize(
    "too_large",
    [
        Request([WORD] * 1000, SamplingParams(n=128, prompt_logprobs=20), repeats_prompt=True),
        Request([WORD] * 30_000, SamplingParams(prompt_logprobs=20)),
        Request("-" * 70_000, SamplingParams(n=128, echo=True)),
    ],
)
async def test_a_reply_that_must_pass_the_limit_is_refused_at_once(frontend, backend, too_large):
    with pytest.raises(InvalidRequestError, match=f"limit of {limits.MAX_REPLY_BYTES} bytes"):
        await frontend.start(too_large, frontend.budget.open(""))
    assert not backend.calls
    assert await frontend.start(too_large)  # as in an `LLM`, whose memory is its caller's


@pytest.mark.parametrize("is_read", [False, True])
async def test_a_reply_may_grow_to_the_limit_less_what_was_read(
    frontend, backend, monkeypatch, is_read
):
    monkeypatch.setattr(limits, "MAX_REPLY_BYTES", 10_000)
    request = Request("Hi", SamplingParams(logprobs=20))
    generation = await frontend.start(request, frontend.budget.open(""))
    [call], scores = backend.calls, np.zeros((1, 20), np.float32)
    call.start()
    for _ in range(16):
        if call.open:
            call.sink.on_token(0, WORD, Logprobs(scores[:, 0], np.full((1, 20), WORD), scores))
        if is_read:
            await anext(generation)
    assert bool(call.cancelled) == isinstance(generation.error, InvalidRequestError) != is_read
