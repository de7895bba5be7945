import contextlib
import functools
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import psutil
import pytest
import torch

from support.families import VOCAB_SIZE, edit_config, write_family
from support.served import eventually
from support.stepping import (
    assert_carries_tokens,
    generate,
    plan_of,
    random_prompts,
    score,
    score_in_chunks,
    small_options,
)
from support.torch_runners import plain_runner
from warmfleet.core.errors import ModelError, RunnerBrokenError, StartupError
from warmfleet.models.shard import Shard
from warmfleet.workers.parallel.collectives import Collectives
from warmfleet.workers.parallel.encoding import decode_message, encode_message
from warmfleet.workers.parallel.links import Links, RankGroup, RankLostError
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.machine import MachineShare
from warmfleet.workers.runner.probes import largest_step
from warmfleet.workers.runner.ranks import Follower, Leader
from warmfleet.workers.runner.startup import Deviation, SelfCheck
from warmfleet.workers.start.build import build_runner

HOST = "127.0.0.1"
PROMPTS = random_prompts(1, 17, 60)
FOLLOWER = """
import sys
from warmfleet.core.options import EngineOptions
from warmfleet.workers.parallel.links import RankGroup
from warmfleet.workers.start.build import build_runner
from warmfleet.workers.runner.machine import MachineShare
options = EngineOptions.model_validate_json(sys.argv[1])
group = RankGroup(1, 2, sys.argv[2], int(sys.argv[3]))
build_runner(options, MachineShare(2), group).follow()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("qwen2"), "qwen2")


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def new_group(size):
    with socket.create_server((HOST, 0)) as probe:
        return [RankGroup(rank, size, HOST, probe.getsockname()[1]) for rank in range(size)]


def on_cpu(model, size=1, **changes):
    return small_options(model, device="cpu", tensor_parallel_size=size, **changes)


def in_threads(threads, *options):
    """The futures of one `build_runner` for each rank."""
    share, groups = MachineShare(len(options), 1), new_group(len(options))
    return [threads.submit(build_runner, o, share, g) for o, g in zip(options, groups, strict=True)]


def assert_like_one_rank(leader, model):
    alone = build_runner(on_cpu(model))
    (tokens, logprobs), expected = generate(leader, PROMPTS, 8), generate(alone, PROMPTS, 8)
    np.testing.assert_array_equal(tokens, expected[0])
    np.testing.assert_allclose(logprobs, expected[1], atol=1e-4)
    scores = [score(runner, PROMPTS[-1]).chosen for runner in (leader, alone)]
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_two_processes_give_the_tokens_of_one_until_one_is_killed(model):
    group = new_group(2)[0]
    theirs = on_cpu(model, 2, num_blocks=40).model_dump_json()
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-c", FOLLOWER, theirs, HOST, str(group.port)]
        follower = stack.enter_context(subprocess.Popen(command))
        stack.callback(follower.kill)
        before = set(psutil.Process().net_connections())
        leader = build_runner(on_cpu(model, 2), MachineShare(2), group)
        assert leader.info.num_blocks == 40
        assert leader.info.spec.tensor_parallel_size == 2
        assert_like_one_rank(leader, model)

        opened = set(psutil.Process().net_connections()) - before
        opened |= set(psutil.Process(follower.pid).net_connections())
        assert {c.laddr.ip for c in opened if c.status == psutil.CONN_LISTEN} == {HOST}

        follower.kill()
        follower.wait()
        for _ in range(2):
            with pytest.raises(RunnerBrokenError, match="rank"):  # so no request is blamed
                generate(leader, PROMPTS, 1)


def test_more_ranks_than_key_heads_share_them_and_stop_when_told(model, threads):
    leader, *others = (f.result() for f in in_threads(threads, *[on_cpu(model, 4)] * 4))
    following = [threads.submit(other.follow) for other in others]
    assert_like_one_rank(leader, model)
    leader.close()
    assert [future.result(30) for future in following] == [None] * 3


def test_two_ranks_give_the_bits_of_two_other_ranks_in_any_batch(model, threads):
    found = []
    for block_size, prompts, sizes in [(16, PROMPTS[-1:], (60,)), (8, PROMPTS[::-1], (7, 1, 20))]:
        options = on_cpu(model, 2, dtype="bfloat16", block_size=block_size)
        leader, follower = (future.result() for future in in_threads(threads, options, options))
        following = threads.submit(follower.follow)
        assert leader.info.spec.is_exact
        found.append(score_in_chunks(leader, prompts, sizes)[0])
        leader.close()
        following.result(30)
    assert found[0] == found[1]


@pytest.mark.parametrize(("size", "is_exact"), [(2, True), (3, True), (3, False)])
def test_a_sum_over_the_ranks_does_not_depend_on_its_place_in_the_batch(threads, size, is_exact):
    def sum_copies_of_a_row(group):
        links = Links(group)
        peers = Collectives(links, torch.device("cpu"), VOCAB_SIZE, is_exact)
        row = torch.randn(64, generator=torch.Generator().manual_seed(group.rank))
        rows = row.repeat(30, 1)
        peers.all_reduce(rows)
        links.share("summed")
        return row, rows

    rows, sums = zip(*threads.map(sum_copies_of_a_row, new_group(size)), strict=True)
    torch.testing.assert_close(sums[0][0], sum(rows))
    # gloo's own sum over three ranks shows that the test can tell.
    assert all((each == sums[0][0]).all() for each in sums) == is_exact


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_the_torch_model_splits_over_ranks_too(tmp_path, threads, name):
    folder = write_family(tmp_path, name)

    def start(group):
        links, runner = Links(group), plain_runner(folder, Shard(group.rank, 2))
        runner.kernels.model.peers = Collectives(links, torch.device("cpu"), VOCAB_SIZE)
        return (Follower if group.rank else Leader)(runner, links)

    leader, follower = threads.map(start, new_group(2))
    following = threads.submit(follower.follow)
    assert_like_one_rank(leader, folder)
    assert_carries_tokens(leader)
    leader.close()
    following.result(30)


def test_ranks_that_share_no_folder_meet_on_their_own_address(threads, monkeypatch):
    isdir = os.path.isdir
    monkeypatch.setattr(os.path, "isdir", lambda p: "warmfleet-ranks" not in str(p) and isdir(p))

    def add(group):
        peers, values = Collectives(Links(group), torch.device("cpu"), 2), torch.ones(1)
        peers.all_reduce(values)
        return peers, values.item()

    before = set(psutil.Process().net_connections())
    ranks = list(threads.map(add, new_group(2)))
    opened = set(psutil.Process().net_connections()) - before
    assert [total for _, total in ranks] == [2, 2]
    assert {c.laddr.ip for c in opened if c.status == psutil.CONN_LISTEN} == {HOST}


def test_each_rank_moves_its_own_part_of_a_block(model, threads):
    ranks = [future.result() for future in in_threads(threads, *[on_cpu(model, 2)] * 2)]
    threads.submit(ranks[1].follow)
    info, (prompt,) = ranks[0].info, random_prompts(12)
    assert 2 * info.block_bytes == build_runner(on_cpu(model)).info.block_bytes
    tables = np.array([[3], [5]], np.int32)
    run_step(ranks[0], plan_of(info, [prompt[:-1]], [0], tables[:1]))
    for rank in ranks:
        data, rows = rank.blocks.allocate(1), np.zeros(1, np.int32)
        rank.blocks.read(tables[0], data, rows)
        rank.blocks.write(tables[1], data, rows)
    top = run_step(ranks[0], plan_of(info, [prompt] * 2, [11] * 2, tables)).logprobs.top
    np.testing.assert_allclose(top[0], top[1], atol=1e-5)
    ranks[0].close()


@pytest.mark.parametrize("failing", [0, 1])
def test_a_step_that_fails_on_one_rank_releases_the_other(model, threads, monkeypatch, failing):
    ranks = [future.result() for future in in_threads(threads, *[on_cpu(model, 2)] * 2)]
    monkeypatch.setattr(ranks[failing]._local, "launch", lambda plan: 1 / 0)
    for future in [threads.submit(ranks[1].follow), threads.submit(generate, ranks[0], PROMPTS, 1)]:
        assert isinstance(future.exception(30), RankLostError)


def test_an_idle_group_learns_of_a_death(threads):
    _, dying, other = threads.map(Links, new_group(3))
    waiting = threads.submit(other.receive)
    dying.close()
    assert isinstance(waiting.exception(30), RankLostError)


def test_the_first_rank_to_leave_does_not_cut_off_the_farewell_to_the_others(threads):
    leader, quick, slow = threads.map(Links, new_group(3))
    send = leader.send

    def send_late(message):
        quick._step_links[0].shutdown(socket.SHUT_WR)
        time.sleep(0.1)  # for the watcher to notice
        send(message)

    leader.send = send_late
    leader.close(b"bye")
    assert slow.receive() == b"bye"


def test_a_rank_that_cannot_start_releases_the_other(model, threads):
    first, second = in_threads(threads, on_cpu(model, 2), on_cpu(model, 2, num_blocks=2**31 - 1))
    assert isinstance(second.exception(30), ModelError)
    assert isinstance(first.exception(30), RankLostError)


def test_a_rank_that_raises_in_a_check_fails_the_others_out_of_their_collective(threads):
    def check(group):
        links = Links(group)
        peers = Collectives(links, torch.device("cpu"), 2)

        def measure():
            time.sleep(0.2 * group.rank)  # for rank 0 to enter the collective
            1 / (1 - group.rank)
            peers.all_reduce(torch.ones(1))

        with contextlib.closing(links):
            SelfCheck(links).passes("graphs", measure, "", has_collectives=True)

    waiting, raising = (threads.submit(check, group) for group in new_group(2))
    assert "rank 1: ZeroDivisionError" in str(raising.exception(30))
    assert isinstance(waiting.exception(30), StartupError | RankLostError)


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: Deviation(2.0, 1.0)])
def test_all_ranks_fall_back_from_what_is_wrong_on_one(threads, fault):
    def check(group):
        links = Links(group)
        measure = fault if group.rank == 1 else lambda: Deviation(0.0, 1.0)
        passed = SelfCheck(links).passes("kernels", measure, "")
        return passed, links

    assert [passed for passed, _ in threads.map(check, new_group(3))] == [False] * 3


def test_graphs_go_before_the_collectives_when_a_rank_is_lost(threads):
    ranks, left = list(threads.map(Links, new_group(3))), {0: [], 2: []}
    for rank, order in left.items():
        for name in ("collectives", "graphs"):
            ranks[rank].on_leaving(functools.partial(order.append, name))
    ranks[1].close()
    eventually(lambda: all(len(order) == 2 for order in left.values()))
    ranks[2].close()
    assert left == {rank: ["graphs", "collectives"] for rank in (0, 2)}


def test_ranks_with_different_models_do_not_start(model, threads, tmp_path):
    write_family(tmp_path, "qwen2")
    edit_config(tmp_path, rope_theta=5.0)
    for future in in_threads(threads, on_cpu(model, 2), on_cpu(tmp_path, 2)):
        assert "model_fingerprint" in str(future.exception(30))


def test_a_rank_without_the_secret_is_not_let_in(threads):
    first, second = new_group(2)
    stranger = threads.submit(Links, second)
    with pytest.raises(StartupError, match=r"ranks \[1\] did not join"):
        Links(replace(first, secret="ours"), timeout_s=0.5)
    with pytest.raises(RankLostError):
        stranger.result().receive()


def test_a_port_in_use_is_an_error():
    with socket.create_server((HOST, 0)) as taken, pytest.raises(StartupError, match="in use"):
        Links(RankGroup(0, 2, HOST, taken.getsockname()[1]))


def test_a_plan_crosses_the_wire_unchanged(model):
    plan, _ = largest_step(build_runner(on_cpu(model)).info, 7)
    plan = replace(plan, block_tables=np.arange(70, dtype=np.int32).reshape(7, 10)[:, :3])
    decoded = decode_message(bytearray(encode_message(plan)))
    np.testing.assert_equal(asdict(decoded), asdict(plan))
    assert decoded.sampling.seeds.dtype == np.uint64 and decoded.kv_slots.flags.aligned
