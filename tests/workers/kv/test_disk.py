"""Engines that share real files. The fake runner raises on any read of a wrong block."""

import dataclasses
import errno
import os
import shutil
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest

from support.engines import Driver, make_submission, only_window, tokens, with_state, with_window
from support.fake_runner import FakeRunner
from warmfleet.cache.hashing import chain_root, hash_blocks
from warmfleet.core.spec import FULL_ONLY
from warmfleet.wire.generation import Keep
from warmfleet.wire.placement import CacheHint, PullSource
from warmfleet.workers.kv import disk, disk_runs
from warmfleet.workers.kv.disk_runs import RunFiles
from warmfleet.workers.scheduler.tiers import DISK_PATIENCE_S

PROMPT = tokens(16 * 12 + 1)
KINDS = [
    FULL_ONLY,
    with_window(40, width=2),
    only_window(40, width=1),
    with_state(width=3),
]
every_kind = pytest.mark.parametrize("groups", KINDS)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an engine with an empty pool on the test's directory. A file holds 4 blocks."""
    monkeypatch.setattr(disk_runs, "MAX_RUN_BLOCKS", 4)
    return lambda *runner, **options: Driver(*runner, disk_cache_dir=tmp_path, **options)


def files_in(path):
    """From a prefix's head to its tail."""
    return sorted(path.glob("*/*.kv"), key=lambda file: -file.stat().st_mtime_ns)


def from_disk(driver, prompt=PROMPT, **settings):
    answer = driver.generate(prompt, **settings)
    assert answer.is_right and sum(dataclasses.astuple(answer.report)) == len(prompt)
    return answer.report.hit_disk


def runner_with(**changes):
    runner = FakeRunner()
    spec = dataclasses.replace(runner.info.spec, **changes)
    runner.info = dataclasses.replace(runner.info, spec=spec)
    return runner


@every_kind
@pytest.mark.parametrize("finishes_late", [False, True])
def test_each_turn_on_a_new_engine_computes_only_what_is_new(start, groups, finishes_late):
    prompt, num_computed = PROMPT, 0
    for turn, length in enumerate([1, 7, 16, 17, 40]):
        driver = start(groups=groups, finishes_late=finishes_late, num_blocks=128)
        answer = driver.generate(prompt, length)
        assert answer.is_right and answer.report.hit_disk == num_computed // 16 * 16
        assert driver.stats.computed_prompt_tokens == len(prompt) - answer.report.hit_disk
        num_computed = len(prompt) + length - 1
        prompt = prompt + answer.tokens[0] + tokens(3 + turn, turn)


def test_prompts_that_part_anywhere_are_all_found_and_share_their_files(start):
    writer, prompts = start(), [PROMPT[:cut] + tokens(70, cut) for cut in (193, 0, 20, 64, 100)]
    for prompt in prompts:
        writer.generate(prompt, 1)
    for prompt in prompts:
        assert from_disk(start(), prompt, max_tokens=1) == len(prompt) // 16 * 16
    hashes = [make_submission(writer.spec, prompt).hashes for prompt in prompts]
    distinct = {name.tobytes() for each in hashes for name in each}
    assert writer.stats.disk_written_blocks == len(distinct)


@pytest.mark.parametrize("groups", [KINDS[1], KINDS[3]])
def test_the_window_or_state_where_prompts_part_is_stored(start, groups):
    writer = start(groups=groups, num_blocks=256)
    for seed in (1, 2):
        writer.generate(PROMPT + tokens(150, seed))
    assert from_disk(start(groups=groups, num_blocks=256), PROMPT + tokens(150, 3)) == 192


def test_the_disk_continues_what_the_device_has_and_a_burst_reads_once(start):
    start().generate(PROMPT)
    driver = start()
    assert from_disk(driver, PROMPT[:81]) == 80
    answers = [driver.submit(PROMPT + tokens(5, seed)) for seed in range(4)]
    driver.run()
    assert all(answer.is_right for answer in answers)
    assert sorted((a.report.hit_local, a.report.hit_disk) for a in answers) == [
        (80, 112),
        *[(192, 0)] * 3,
    ]
    assert (driver.stats.disk_read_blocks, driver.stats.disk_written_blocks) == (12, 0)


@every_kind
def test_a_prefix_that_is_evicted_while_its_request_waits_comes_from_disk(start, groups):
    size = groups.blocks_to_run(210, 16) + 2
    driver = start(groups=groups, num_blocks=size, max_num_seqs=1, eviction="lru")
    driver.generate(PROMPT)
    driver.submit(tokens(200, 1), 100)
    while not driver.stats.num_running:
        driver.step()
        driver.mover.finish_all()
    answer = driver.generate(PROMPT)
    assert answer.is_right and answer.report.hit_disk and answer.report.num_cached_tokens == 192


def test_a_small_pool_saves_a_prefix_before_the_next_request_evicts_it(start):
    writer, prompts = start(num_blocks=14), [tokens(193, seed) for seed in range(3)]
    for prompt in prompts:
        writer.submit(prompt, 1)
    writer.run()
    assert [from_disk(start(), prompt) for prompt in prompts] == [192] * 3


def cut_short(file):
    os.truncate(file, file.stat().st_size - 100)


def cut_by_a_block(file):
    os.truncate(file, file.stat().st_size - 16 - 256)


def flip(offset):
    def damage(file):
        data = bytearray(file.read_bytes())
        data[offset] ^= 1
        file.write_bytes(data)

    return damage


DAMAGES = {
    "gone": Path.unlink,
    "empty": lambda file: file.write_bytes(b""),
    "zeros, as after a power cut": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "torn": cut_short,
    "torn at a block": cut_by_a_block,
    "longer": lambda file: file.write_bytes(file.read_bytes() * 2),
    "magic": flip(0),
    "version": flip(8),
    "a hash": flip(80 + 16),
    "the owner": flip(56),
    "a block": flip(-200),
    "checksum": flip(-1),
    "another run's": lambda file: shutil.copy(files_in(file.parents[1])[0], file),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_computed_and_written_again(start, tmp_path, damage):
    start().generate(PROMPT)
    DAMAGES[damage](files_in(tmp_path)[1])
    assert from_disk(start()) == 64
    assert from_disk(start()) == 192


@pytest.mark.parametrize("groups", KINDS[1:])
@pytest.mark.slow
def test_any_damaged_file_of_a_window_or_state_costs_only_a_recomputation(start, tmp_path, groups):
    start(groups=groups).generate(PROMPT)
    hits = []
    for file in files_in(tmp_path):
        flip(-20)(file)
        hits.append(from_disk(start(groups=groups)))
        assert from_disk(start(groups=groups)) == 192
    assert min(hits) < 192


@pytest.mark.parametrize(
    "change",
    [
        {"model_fingerprint": "other"},
        {"arithmetic_digest": "other"},
        {"kv_dtype": "other"},
        {"kv_layout": "other"},
        {"tensor_parallel_size": 2},
    ],
    ids=str,
)
def test_another_models_files_are_a_miss_even_under_this_ones_names(start, tmp_path, change):
    start().generate(PROMPT)
    ours = files_in(tmp_path)
    assert from_disk(start(runner_with(**change))) == 0
    theirs = [file for file in files_in(tmp_path) if file not in ours]
    assert from_disk(start()) == 192
    for source, target in zip(theirs, ours, strict=True):
        shutil.copy(source, target)
    assert from_disk(start()) == 0


def test_tenants_and_salts_share_no_file_and_none_names_them(start, tmp_path):
    def read_by(tenant, salt):
        driver = start()
        root = chain_root(driver.spec.digest(), tenant, salt)
        hashes, submission = hash_blocks(root, PROMPT, 16), make_submission(driver.spec, PROMPT)
        answer = driver.send(dataclasses.replace(submission, root=root, hashes=hashes))
        driver.run()
        return answer.report.hit_disk

    callers = [("alice", ""), ("bob", ""), ("alice", "pepper"), ("", "alice")]
    assert [read_by(*caller) for caller in callers * 2] == [0] * 4 + [192] * 4
    stored = b"".join(bytes(file) + file.read_bytes() for file in files_in(tmp_path))
    assert b"alice" not in stored and b"pepper" not in stored


def test_what_changes_no_block_changes_no_identity(start):
    start().generate(PROMPT)
    assert from_disk(start(runner_with(max_model_len=999, protocol_version=7))) == 192


def test_without_prefix_caching_nothing_is_read_or_written(start, tmp_path):
    start(enable_prefix_caching=False).generate(PROMPT)
    assert not files_in(tmp_path)
    start().generate(PROMPT)
    assert from_disk(start(enable_prefix_caching=False)) == 0


def test_a_disk_that_cannot_be_written_costs_one_warning(start, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    driver, warnings = start(), []
    with monkeypatch.context() as patch:
        patch.setattr(os, "ftruncate", fail)
        patch.setattr(disk._log, "warning", lambda text, extra: warnings.append(extra["cause"]))
        assert from_disk(driver) == from_disk(start(runner_with())) == 0
    assert driver.stats.failed_disk_writes >= 3 and not driver.stats.disk_written_blocks
    assert len(warnings) == 2 and "No space" in warnings[0]
    driver.generate(PROMPT)
    assert from_disk(start()) == 192


def test_a_full_directory_loses_the_oldest_prefix_from_its_tail(start):
    driver, prompts = start(disk_cache_gb=8 * 4096 / 2**30), [tokens(193, s) for s in range(3)]
    for index in (0, 1, 0, 2):
        driver.generate(prompts[index])
    assert driver.stats.disk_used_bytes == 8 * 4096
    assert [from_disk(start(), prompt) for prompt in prompts] == [192, 128, 192]


def test_a_directory_that_is_deleted_while_in_use_fills_again(start, tmp_path):
    driver = start()
    driver.generate(tokens(100, 1))
    shutil.rmtree(tmp_path)
    driver.generate(PROMPT)
    assert from_disk(start()) == 192 and tmp_path.stat().st_mode & 0o777 == 0o700


def test_a_lookup_that_hangs_delays_only_the_first_request(start):
    driver = start()
    for wait_s in (DISK_PATIENCE_S, 0):
        answer = driver.submit(tokens(100, int(wait_s)))
        if wait_s:
            driver.step()
            assert not driver.engine.is_busy and driver.engine.idle_timeout_s == wait_s
        driver.now_s += wait_s
        for _ in range(5):
            driver.step()
        assert answer.is_right


def test_a_read_that_hangs_is_given_up_and_none_follows_until_it_ends(start, monkeypatch):
    prompts, released, reads = [tokens(33, seed) for seed in range(3)], threading.Event(), []
    for prompt in prompts:
        start().generate(prompt)
    driver, read = start(), RunFiles.read

    def hang(self, run):
        reads.append(run)
        released.wait(30)
        return read(self, run)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "READ_TIMEOUT_S", 0.2)
        patch.setattr(RunFiles, "read", hang)
        assert from_disk(driver, prompts[0]) == from_disk(driver, prompts[1]) == 0
    released.set()
    assert len(reads) <= 1 and driver.stats.failed_disk_reads == 2
    driver.disk._overdue.result(30)
    assert from_disk(driver, prompts[2]) == 32


def test_a_write_that_hangs_pins_no_block(start):
    driver, writes = start(), []
    driver.engine._saver._disk.write = lambda runs, _: writes.append(runs) or Future()
    driver.generate(PROMPT)
    assert len(writes) == 1 and driver.stats.running_blocks == 0


def test_the_cheapest_of_peer_disk_and_computing_is_taken(start):
    peer = start()
    peer.generate(PROMPT)

    def reused(**tokens_per_s):
        driver = start()
        driver.mover.peers["peer"] = peer
        engine, tiers = driver.engine, driver.engine._scheduler._transfers
        rates = {"pull": tiers.peer.rate, "disk": tiers.disk.rate, "prefill": engine._prefill_rate}
        for name, rate in tokens_per_s.items():
            rates[name].add(rate, 1.0)
        source = PullSource("peer", 12) if "pull" in tokens_per_s else None
        report = driver.generate(PROMPT, hint=CacheHint(source=source)).report
        return report.hit_peer, report.hit_disk, report.miss_evicted

    assert reused(pull=2000, disk=1000) == (192, 0, 0)
    assert reused(pull=1000, disk=2000) == reused(disk=1000, prefill=1000) == (0, 192, 0)
    assert reused(disk=100, prefill=1000) == (0, 0, 192)


@pytest.mark.parametrize("num_steps", range(1, 8))
def test_a_reset_at_any_moment_leaves_no_file_of_this_model_and_all_of_another(
    start, tmp_path, num_steps
):
    start(runner_with(kv_dtype="other")).generate(PROMPT)
    theirs = files_in(tmp_path)
    start().generate(PROMPT[:100])
    driver, done = start(), Future()
    answer = driver.submit(PROMPT, 6)
    for _ in range(num_steps):
        driver.mover.finish_all()
        driver.step()
    had_begun = driver.stats.num_running or answer.start
    driver.engine.reset_cache(done)
    while not done.done():
        driver.step()
        driver.mover.finish_all()
    assert files_in(tmp_path) == theirs
    driver.run()
    assert answer.is_right and (answer.report.hit_disk == 96) == bool(had_begun)
    assert not had_begun or files_in(tmp_path) == theirs
    assert from_disk(driver, tokens(100, 1)) == 0 and from_disk(start(), tokens(100, 1)) == 96


@every_kind
def test_a_pin_is_stored_and_the_next_worker_pins_it_without_computing(start, groups):
    for num_read in (0, 192):
        driver = start(groups=groups, num_blocks=128)
        submission = make_submission(driver.spec, PROMPT, 1)
        answer = driver.send(dataclasses.replace(submission, keep=Keep(1, pin="a")))
        driver.run()
        assert answer.start.is_kept and answer.report.hit_disk == num_read
        assert driver.stats.running_blocks and driver.engine.keep_pins({"a"}) == {"a"}
        assert driver.generate(PROMPT).report.hit_local == 192
        assert not driver.engine.keep_pins(set()) and driver.stats.running_blocks == 0
