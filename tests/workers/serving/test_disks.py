"""The disk tier of a worker with two ranks, each of which checks every block that it reads."""

import contextlib
import dataclasses

from support.fake_runner import FakeRunner, expected_tokens
from support.wired import Wired, prompt_of
from warmfleet.wire.generation import Sampling
from warmfleet.workers.serving.server import RankServer, WorkerServer

PROMPT = prompt_of(16 * 70 + 1)


class TwoRanks(Wired):
    async def start_worker(self, slot):
        leader, follower = FakeRunner(**self._runner), FakeRunner(**self._runner)
        spec = dataclasses.replace(leader.info.spec, tensor_parallel_size=2)
        leader.info = follower.info = dataclasses.replace(leader.info, spec=spec)
        leader.before_run = follower.launch
        arguments = self.options, self.credentials, "127.0.0.1"
        self.other, worker = RankServer(follower, *arguments, 1), WorkerServer(leader, *arguments)
        await self.other.listen()
        await worker.start(slot, 1, [self.other.address])
        worker.follow(self.controller.address)
        self.workers[slot] = worker


async def test_a_block_counts_only_if_every_rank_has_it_and_what_one_lacks_is_written(tmp_path):
    @contextlib.asynccontextmanager
    async def restart(num_read):
        async with TwoRanks(1, disk_cache_dir=tmp_path, tensor_parallel_size=2) as fleet:
            heard = await fleet.submit(PROMPT)
            assert heard.tokens == [expected_tokens(PROMPT, Sampling(4))]
            assert heard.report.hit_disk == num_read
            await fleet.workers[0].flush()
            yield fleet
            await fleet.other.stop()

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
