"""Workers of two ranks without Ray. Each rank's runner checks every block that it reads."""

import asyncio
import contextlib
import dataclasses
import socket

from support.fake_runner import FakeRunner, expected_tokens
from support.wired import Wired, prompt_of, submission_of, submit_to
from warmfleet.core.ownership import ForgetOrder
from warmfleet.core.tasks import in_daemon_thread
from warmfleet.wire.generation import Sampling
from warmfleet.wire.placement import PullSource
from warmfleet.workers.parallel.links import Links, RankGroup
from warmfleet.workers.runner.ranks import Follower, Leader
from warmfleet.workers.serving.rank import Rank, open_store
from warmfleet.workers.serving.server import WorkerServer

HOST = "127.0.0.1"
PROMPT = prompt_of(16 * 70 + 1)


class TwoRanks(Wired):
    async def start_worker(self, worker_id):
        with socket.create_server((HOST, 0)) as probe:
            groups = [RankGroup(rank, 2, HOST, probe.getsockname()[1]) for rank in range(2)]
        links = await asyncio.gather(*(asyncio.to_thread(Links, group) for group in groups))
        leader = Leader(self.new_shard(), links[0])
        follower = Follower(self.new_shard(), links[1])

        arguments = self.options, self.credentials, HOST
        other = Rank(open_store(follower, self.options), *arguments)
        await other.start()
        in_daemon_thread(follower.follow)
        self.push_async_callback(other.stop)
        self.callback(leader.close)

        worker = WorkerServer(leader, *arguments)
        await worker.start(worker_id, 1)
        worker.follow(self.controller.address)
        self.workers[worker_id] = worker

    def new_shard(self):
        runner = FakeRunner(**self._runner)
        spec = dataclasses.replace(runner.info.spec, tensor_parallel_size=2)
        runner.info = dataclasses.replace(runner.info, spec=spec)
        return runner


async def run_on(fleet, worker_id, prompt, source=None):
    submission = submission_of(fleet.spec, prompt, Sampling(4))
    heard = await submit_to(fleet.router, worker_id, submission, source)
    assert heard.tokens == [expected_tokens(prompt, Sampling(4))]
    return heard.report


async def test_each_rank_pulls_its_part_from_the_same_rank_of_a_peer():
    async with TwoRanks(2, tensor_parallel_size=2) as fleet:
        await run_on(fleet, 0, PROMPT)
        report = await run_on(fleet, 1, PROMPT, PullSource(fleet.workers[0].address, 70))
        assert report.hit_peer == 70 * 16


async def test_each_rank_offloads_and_restores_its_part():
    options = {"runner": {"num_blocks": 16}, "host_cache_gb": 1e-4, "tensor_parallel_size": 2}
    async with TwoRanks(1, **options) as fleet:
        for prompt in (PROMPT[:97], PROMPT[:97], prompt_of(250, 9)):
            await run_on(fleet, 0, prompt)
        assert (await run_on(fleet, 0, PROMPT[:97])).hit_host


async def test_a_block_counts_only_if_every_rank_has_it_and_what_one_lacks_is_written(tmp_path):
    @contextlib.asynccontextmanager
    async def restart(num_read):
        async with TwoRanks(1, disk_cache_dir=tmp_path, tensor_parallel_size=2) as fleet:
            heard = await fleet.submit(PROMPT)
            assert heard.tokens == [expected_tokens(PROMPT, Sampling(4))]
            assert heard.report.hit_disk == num_read
            await fleet.workers[0].flush()
            yield fleet

    def tail_of(rank):
        return min(tmp_path.glob(f"*/*.{rank}.kv"), key=lambda file: file.stat().st_size)

    async with restart(0):
        tail_of(1).unlink()
    async with restart(64 * 16):
        tail_of(1).write_bytes(tail_of(0).read_bytes())
    async with restart(64 * 16):
        assert len(list(tmp_path.glob("*/*"))) == 4
    async with restart(70 * 16) as fleet:
        await fleet.router.reset_cache()
        assert not list(tmp_path.glob("*/*"))
    async with restart(0) as fleet:
        counts = await fleet.workers[0].forget(ForgetOrder.of(""), before_unix_s=0.0)
        assert counts["disk_files"] == 4 and not list(tmp_path.glob("*/*"))
