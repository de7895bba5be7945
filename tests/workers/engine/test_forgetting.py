"""Forgetting on one worker, and requests that keep nothing. The fake runner checks every read."""

import dataclasses
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

from support.engines import Driver, make_submission, only_window, tokens, with_state, with_window
from support.fake_runner import FakeRunner
from support.families import family_folder
from support.heads import use_plain_torch
from support.stepping import small_options
from support.wired import Wired
from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgetOrder, Owner, PastForget
from warmfleet.core.spec import FULL_ONLY
from warmfleet.wire.generation import Keep
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.kv.disk_format import HEADER_BYTES, Deletion, read_provenance
from warmfleet.workers.start.build import build_runner

PROMPT = tokens(16 * 4 + 1)
ALICE = ForgetOrder.of("alice")
KINDS = [FULL_ONLY, with_window(20, width=2), only_window(20, width=1), with_state(width=2)]
every_kind = pytest.mark.parametrize("groups", KINDS)


def reused(driver, prompt=PROMPT, **caller):
    """Asks without leaving a trace."""
    answer = driver.generate(prompt, 1, keeps_nothing=True, **caller)
    assert answer.is_right
    return answer.report.num_cached_tokens


def owners_on_disk(path):
    return {read_provenance(file.read_bytes()[:HEADER_BYTES]).owner for file in path.glob("*/*")}


def tenants_in_memory(driver):
    return {*driver.stats.blocks_by_tenant, *driver.stats.host_blocks_by_tenant}


@pytest.mark.parametrize(
    ("order", "left"),
    [
        (ForgetOrder.of("alice"), [0, 0, 64, 64]),
        (ForgetOrder.of("alice", ""), [0, 64, 64, 64]),
        (ForgetOrder.of(salt="pepper"), [64, 0, 64, 0]),
        (ForgetOrder.of("carol"), [64, 64, 64, 64]),
    ],
)
def test_each_tier_loses_what_the_order_covers_and_nothing_else(order, left, tmp_path):
    callers = [
        {"tenant": name, "salt": salt} for name in ("alice", "bob") for salt in ("", "pepper")
    ]
    small = Driver(num_blocks=8, host_blocks=32)
    stored = Driver(disk_cache_dir=tmp_path)
    for driver in (small, stored):
        for caller in callers:
            driver.generate(PROMPT, 1, **caller)
    num_gone = left.count(0)

    held = len(small.index)
    counts = small.forget(order)
    assert counts["device_blocks"] + counts["host_blocks"] == held - len(small.index)
    assert counts["host_blocks"] >= 4 * bool(num_gone)
    assert [reused(small, **caller) for caller in callers] == left

    counts = stored.forget(order)
    assert (counts["device_blocks"], counts["disk_files"]) == (4 * num_gone, num_gone)
    assert len(stored.on_disk) == 16 - 4 * num_gone
    for driver in (stored, Driver(disk_cache_dir=tmp_path)):
        assert [reused(driver, **caller) for caller in callers] == left


@every_kind
@pytest.mark.parametrize("num_steps", [0, 2, 3, 4, 5, 6, 8])
def test_a_forget_at_any_moment_leaves_nothing_and_spares_the_others(groups, num_steps, tmp_path):
    settings = {"groups": groups, "disk_cache_dir": tmp_path, "max_num_batched_tokens": 80}
    driver = Driver(finishes_late=True, **settings)
    ended = driver.submit(PROMPT, 40, tenant="alice", n=2)
    spared = driver.submit(PROMPT, 6, tenant="bob")
    for _ in range(num_steps):
        driver.mover.finish_all()
        driver.step()
    assert driver.forget(ALICE)["requests"] == 1
    driver.run()
    assert ended.failure.invalid_field == "request" and spared.is_right
    bob = Owner.of("bob")
    assert tenants_in_memory(driver) == {bob.tenant} and owners_on_disk(tmp_path) == {bob}
    assert reused(driver, tenant="alice") == 0
    assert reused(Driver(**settings), tenant="bob") == reused(driver, tenant="bob") == 64


@every_kind
def test_every_block_of_an_answer_is_its_owners_and_the_owner_can_start_afresh(groups):
    driver = Driver(groups=groups, num_blocks=128)
    driver.generate(PROMPT, 40, tenant="alice", n=2, temperature=1.0)
    assert tenants_in_memory(driver) == {Owner.of("alice").tenant}
    driver.forget(ALICE)
    assert not driver.index and driver.stats.free_blocks == 128
    driver.generate(PROMPT, tenant="alice")
    assert reused(driver, tenant="alice") == 64


def test_pins_retentions_leases_and_scores_go_too():
    driver, leases = Driver(num_blocks=128), {}
    for name in ("alice", "bob"):
        tenant = Owner.of(name).tenant
        for seed, keep in enumerate([Keep(tenant, pin=name), Keep(tenant, seconds=600)]):
            submission = make_submission(driver.spec, tokens(65, seed), 1, tenant=name)
            driver.send(dataclasses.replace(submission, keep=keep))
        driver.generate(tokens(33, 9), 1, tenant=name, prompt_logprobs=1)
        leases[name] = driver.engine.lend(submission.hashes).result()
    counts = driver.forget(ALICE)
    assert (counts["kept_blocks"], counts["leases"], counts["device_blocks"]) == (8, 1, 10)
    assert counts["cached_scores"] and driver.forget(ALICE)["cached_scores"] == 0
    assert driver.engine.keep_pins({"alice", "bob"}) == {"bob"}
    assert [driver.engine.give_back(lease.id) for lease in leases.values()] == [False, True]
    assert driver.stats.running_blocks == 8


def test_the_drafter_forgets_one_tenants_answers_and_never_learns_a_private_one():
    def drafts(tenant, **settings):
        before = driver.stats.accepted_tokens
        assert driver.generate(PROMPT, 40, tenant=tenant, **settings).is_right
        return driver.stats.accepted_tokens - before > 10

    driver = Driver()
    assert not drafts("alice", keeps_nothing=True) and not drafts("alice") and not drafts("bob")
    assert driver.forget(ALICE)["drafter_tokens"] > 40
    assert drafts("bob") and not drafts("alice") and drafts("alice")


@pytest.mark.parametrize("is_handover", [False, True])
@pytest.mark.parametrize("has_arrived", [False, True])
def test_blocks_from_a_peer_keep_their_owner_even_on_their_way(is_handover, has_arrived):
    peer, driver = Driver(), Driver()
    driver.mover.peers["peer"] = peer
    peer.generate(PROMPT, 1, tenant="alice")
    (prefix,) = peer.engine.list_handover_prefixes()
    if is_handover:
        driver.engine.adopt("peer", prefix.hashes, prefix.owner, Future())
    else:
        driver.submit(PROMPT, 1, tenant="alice", hint=CacheHint(source=PullSource("peer", 4)))
    driver.step()
    assert driver.mover.jobs
    if has_arrived:
        driver.run()
    assert driver.forget(ALICE)["device_blocks"] == 4 * has_arrived
    driver.engine.adopt("peer", prefix.hashes, prefix.owner, late := Future())
    driver.run()
    assert late.result() == 0 and not driver.index and not tenants_in_memory(driver)
    peer.forget(ALICE)
    assert not peer.engine.list_handover_prefixes()


def test_an_offload_under_way_leaves_nothing_in_host_memory():
    driver = Driver(num_blocks=6, host_blocks=16)
    driver.generate(PROMPT, 1, tenant="alice")
    driver.submit(PROMPT, 1, tenant="bob", keeps_nothing=True)
    driver.step()
    assert driver.mover.jobs and driver.forget(ALICE)["host_blocks"]
    driver.run()
    assert not driver.index and driver.stats.host_free_blocks == 16


def test_the_files_of_other_models_and_of_crashed_writers_go_too(tmp_path):
    runner = FakeRunner()
    spec = dataclasses.replace(runner.info.spec, model_fingerprint="older weights")
    runner.info = dataclasses.replace(runner.info, spec=spec)
    other = Driver(runner, disk_cache_dir=tmp_path)
    for seed in range(3):
        other.generate(tokens(65, seed), 1, tenant="alice")
    _, scrap, damaged = tmp_path.glob("*/*.kv")
    scrap.rename(scrap.with_name(f"{1:032x}.tmp"))
    damaged.write_bytes(b"x" + damaged.read_bytes()[1:])
    (begun := scrap.with_name(f"{2:032x}.tmp")).write_bytes(bytes(4096))
    counts = Driver(disk_cache_dir=tmp_path).forget(ALICE)
    assert (counts["disk_files"], counts["disk_files_without_owner"]) == (2, 1)
    assert list(tmp_path.glob("*/*")) == [begun]


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("qwen3.5", "cpu"),
        ("deepseek-v4", "cuda"),
        *(
            pytest.param(name, device, marks=pytest.mark.slow)
            for name in ("gemma-3", "gpt-oss", "nemotron-3", "llama-3", "glm-5")
            for device in ("cpu", "cuda")
        ),
    ],
)
def test_no_file_holds_anything_of_an_earlier_owner_of_its_blocks(
    name, device, tmp_path, monkeypatch
):
    """Or a forget would miss it. What two runs write alike cannot come from their pasts."""
    if device == "cuda":
        use_plain_torch(monkeypatch)
    options = small_options(family_folder(name), device=device, num_blocks=80, max_num_seqs=8)
    written = []
    for seed in (1, 2):
        disk = tmp_path / str(seed)
        driver = Driver(build_runner(options), disk_cache_dir=disk, max_num_seqs=8)
        for earlier in np.random.default_rng(seed).integers(0, 200, (12, 100)).tolist():
            driver.generate(earlier, 1, tenant="alice")
        driver.forget(ALICE)
        driver.generate(list(range(70)), 12, tenant="bob")
        # A header has the time, and the checksum covers that.
        written.append(
            {file.name: file.read_bytes()[HEADER_BYTES:-16] for file in disk.glob("*/*")}
        )
    assert written[0] and written[0] == written[1]


def test_a_file_that_cannot_be_deleted_is_an_error(tmp_path, monkeypatch, caplog):
    def refuse(path):
        raise PermissionError(path)

    driver = Driver(disk_cache_dir=tmp_path)
    driver.generate(PROMPT, 1, tenant="alice")
    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="not be deleted"):
        patch.setattr(Path, "unlink", refuse)
        driver.forget(ALICE)
    assert driver.forget(ALICE)["disk_files"] == 1


def test_a_past_order_deletes_what_was_asked_before_it_however_late_it_was_written(tmp_path):
    writer = Driver(disk_cache_dir=tmp_path)
    writer.submit(PROMPT, 1, tenant="alice")
    writer.now_s += 100  # The request waits, and its worker never hears of the order.
    writer.run()
    writer.generate(tokens(65, 1), 1, tenant="alice")

    driver, done = Driver(disk_cache_dir=tmp_path), Future()
    past = [Deletion(ALICE, time.time() - 50), Deletion(ALICE, time.time() - 500)]
    driver.engine.delete_files(past, done)
    driver.run()
    assert done.result().num_owned == 1
    assert [reused(driver, each, tenant="alice") for each in (PROMPT, tokens(65, 1))] == [0, 64]


async def test_a_fleets_worker_replays_past_orders_and_forgets_when_told(tmp_path):
    async with Wired(workers=1, disk_cache_dir=tmp_path) as fleet:
        writer = Driver(disk_cache_dir=tmp_path)
        for name in ("alice", "bob"):
            writer.generate(PROMPT, 1, tenant=name)
        worker = fleet.workers[0]
        await worker.forget_on_disk([PastForget(1, ALICE, time.time() + 1)])
        assert owners_on_disk(tmp_path) == {Owner.of("bob")}
        counts = await worker.forget(ForgetOrder.of("bob"), before_unix_s=0.0)
        assert counts["disk_files"] == 1 and not owners_on_disk(tmp_path)


@every_kind
def test_a_request_that_keeps_nothing_reuses_and_leaves_nothing_new(groups, tmp_path):
    driver = Driver(groups=groups, num_blocks=128, host_blocks=16, disk_cache_dir=tmp_path)
    driver.generate(PROMPT, 1)
    before = set(driver.index), set(tmp_path.glob("*/*"))
    submission = make_submission(driver.spec, PROMPT + tokens(40, 1), 40, n=2, keeps_nothing=True)
    answer = driver.send(dataclasses.replace(submission, keep=Keep(1, seconds=60)))
    driver.run()
    assert answer.is_right and answer.report.hit_local == 64 and not answer.start.is_kept
    assert (driver.index, set(tmp_path.glob("*/*"))) == before
    assert driver.stats.running_blocks == 0


def test_a_worker_reports_what_the_disk_holds_gains_and_loses(tmp_path):
    def names(prompt):
        return {name.tobytes() for name in make_submission(first.spec, prompt).hashes}

    first = Driver(disk_cache_dir=tmp_path / "shared")
    first.generate(PROMPT, 1)
    second = Driver(disk_cache_dir=tmp_path / "shared", disk_cache_gb=6 * 4096 / 2**30)
    second.engine.announce_disk()
    second.run()
    assert first.on_disk == second.on_disk == names(PROMPT)
    for seed in range(1, 7):
        second.generate(tokens(65, seed), 1)
    assert names(tokens(65, 6)) <= second.on_disk and not names(PROMPT) & second.on_disk
    apart = Driver(disk_cache_dir=tmp_path / "apart")
    assert first.stats.disk_id == second.stats.disk_id != apart.stats.disk_id != 0
    assert Driver().stats.disk_id == 0
