import asyncio
import threading

import pytest

from support.scripted import Heard, ScriptedBackend, until
from warmfleet import InvalidRequestError, OverloadedError, SamplingParams
from warmfleet.api.request import Chat, Request
from warmfleet.core.memo import MemoTable
from warmfleet.core.options import GatewayOptions
from warmfleet.core.ownership import ForgetOrder, Owner, TenantShare
from warmfleet.frontend.admission import NoQuotas, RequestQueue
from warmfleet.frontend.frontend import Frontend
from warmfleet.models import open_checkpoint
from warmfleet.wire.generation import Priority

CHAT = Chat([{"role": "user", "content": f"Turn {turn}. " + "word " * 700} for turn in range(3)])


class Weighted(NoQuotas):
    def share_of(self, tenant):
        return TenantShare(3.0 if tenant == "heavy" else 1.0)


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture
def frontend(tiny_model, backend, heard):
    checkpoint = open_checkpoint(tiny_model)
    return Frontend(backend, checkpoint, GatewayOptions(), [heard], quotas=Weighted())


def request_of(tenant, **params):
    return Request(CHAT, SamplingParams(**params), tenant=tenant)


async def test_a_submission_names_its_owner_and_its_share(frontend, backend):
    with await frontend.start(request_of("heavy", cache_salt="s")):
        [call] = backend.calls
    assert call.submission.owner == Owner.of("heavy", "s")
    assert call.submission.share.weight == 3
    assert not call.submission.keeps_nothing


async def test_forgetting_ends_and_drops_one_scope_and_leaves_the_others(frontend, backend):
    scopes = [("a", "x"), ("a", "y"), ("b", "x")]
    running = [await frontend.start(request_of(tenant, cache_salt=salt)) for tenant, salt in scopes]
    for call in backend.calls:
        call.say([5])

    counts = frontend.forget(ForgetOrder.of("a", "x"))
    assert counts["requests_in_flight"] == counts["advice_prompts"] == 1
    assert counts["remembered_hashes"] > 0
    assert counts["tokenizer_pieces"] > 0
    with pytest.raises(InvalidRequestError, match="order to forget"):
        await running[0].result()
    assert [bool(call.open) for call in backend.calls] == [False, True, True]
    assert not any(frontend.forget(ForgetOrder.of("a", "x")).values())

    assert frontend.forget(ForgetOrder.of(salt="x")) == counts
    assert frontend.forget(ForgetOrder.of("a")) == counts
    assert frontend.preparer.memos.num_bytes == 0


async def test_a_request_that_is_being_prepared_is_ended_and_stores_nothing(
    frontend, backend, monkeypatch
):
    began, release = threading.Event(), threading.Event()
    render = frontend.preparer.template.render

    def slow_render(*arguments):
        began.set()
        release.wait(30)
        return render(*arguments)

    monkeypatch.setattr(frontend.preparer.template, "render", slow_render)
    starting = asyncio.create_task(frontend.start(request_of("a")))
    await until(began.is_set)
    assert frontend.forget(ForgetOrder.of("a"))["requests_in_flight"] == 1
    release.set()
    with pytest.raises(InvalidRequestError, match="order to forget"):
        await starting
    assert not backend.calls
    assert frontend.preparer.memos.num_bytes == frontend.num_active == 0


async def test_a_request_may_ask_that_nothing_is_kept(frontend, backend, heard):
    generation = await frontend.start(request_of("a", cache_store=False, cache_retention_s=60))
    [call] = backend.calls
    call.say(range(10, 60))
    call.end()
    await generation.result()
    assert call.submission.keeps_nothing
    assert call.submission.keep is None
    assert len(call.submission.hashes)  # It may still reuse what is cached.
    assert not len(heard.records[0].hashes)
    assert not any(frontend.forget(ForgetOrder()).values())


async def test_no_piece_is_kept_when_prefix_caching_is_off(tiny_model, backend):
    backend.enable_prefix_caching = False
    memos = MemoTable(2**20)
    frontend = Frontend(backend, open_checkpoint(tiny_model), GatewayOptions(), memos=memos)
    with await frontend.start(request_of("")):
        assert memos.num_bytes == frontend.preparer.memos.num_bytes == 0


def test_a_full_table_takes_from_the_tenant_that_holds_the_most():
    table = MemoTable(2**16)
    small, flood = table.memo_of(Owner.of("small")), table.memo_of(Owner.of("flood"))
    small.put("tokenizer_pieces", b"kept", bytes(1000))
    for number in range(200):
        flood.put("tokenizer_pieces", b"%d" % number, bytes(1000))
        assert flood.get("tokenizer_pieces", b"0")  # In use, so it is never the oldest.
        assert table.num_bytes <= 2**16
    assert flood.get("tokenizer_pieces", b"1") is None
    assert small.get("tokenizer_pieces", b"kept")
    assert flood.get("tokenizer_pieces", b"kept") is None
    assert table.memo_of(Owner.of("small", "salt")).get("tokenizer_pieces", b"kept") is None


def test_a_flood_leaves_other_tenants_their_part_of_the_queue():
    queue = RequestQueue(8, Weighted())

    def fill(tenant):
        before = queue.num_queued
        with pytest.raises(OverloadedError):
            for _ in range(100):
                queue.check_room(tenant, Priority.ONLINE)
                queue.add(tenant)
        return queue.num_queued - before

    assert [fill(tenant) for tenant in ("flood", "heavy", "third", "fourth")] == [8, 6, 2, 0]
