"""A fleet in one process: real engines, controller and gRPC sockets, but no Ray and no model."""

import asyncio
import contextlib
import itertools
import secrets

import numpy as np

from support.fake_runner import FakeRunner
from warmfleet.cache.hashing import chain_root, hash_blocks
from warmfleet.controller.service import ControllerService
from warmfleet.controller.state import ControllerState
from warmfleet.core.options import FleetOptions
from warmfleet.core.tasks import wait_until
from warmfleet.fleet.route import Route
from warmfleet.fleet.router import Router
from warmfleet.wire.channels import Credentials
from warmfleet.wire.generation import Choice, Sampling, Submission
from warmfleet.wire.placement import CacheHint, Placement
from warmfleet.workers.serving.rank import Rank, open_store
from warmfleet.workers.serving.server import WorkerServer


async def until(condition, timeout_s=60):
    assert await wait_until(condition, timeout_s), f"still false after {timeout_s} s"


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, 1000, length).tolist()


def submission_of(spec, prompt, sampling, n=1, salt="", **fields):
    root = chain_root(spec.digest(), "", salt, fields.get("adapter", ""))
    tokens = np.array(prompt, np.int32)
    hashes = hash_blocks(root, tokens, spec.block_size)
    choices = tuple(map(Choice, range(n)))
    return Submission(secrets.randbits(63), "id", tokens, root, hashes, sampling, choices, **fields)


class Heard:
    """A sink that keeps what it hears. Await it for the end."""

    def __init__(self, n=1):
        self.starts, self.tokens, self.ends = [], [[] for _ in range(n)], []
        self.done = asyncio.get_running_loop().create_future()

    @property
    def report(self):
        (start,) = self.starts
        return start.report

    def on_start(self, start):
        self.starts.append(start)

    def on_token(self, choice, token_id, logprobs):
        self.tokens[choice].append(token_id)

    def on_end(self, choice, reason):
        self.ends.append(choice)
        if len(self.ends) == len(self.tokens):
            self.done.set_result(self)

    def on_error(self, error):
        self.done.set_exception(error)

    def __await__(self):
        return asyncio.wait_for(self.done, 60).__await__()


def submit_to(router, worker_id, submission, source=None):
    """Past the controller's choice, through the gateway's own stream to one worker."""
    dispatcher, heard = router.dispatcher, Heard()
    (link,) = (
        worker for worker in dispatcher.usable_workers() if worker.member.worker_id == worker_id
    )
    heard.ticket = Route(submission, heard, dispatcher._cancel)
    dispatcher._send(heard.ticket, link, Placement(link.member, CacheHint(source=source)), 0.0)
    return heard


class Wired(contextlib.AsyncExitStack):
    """`runner` holds keywords for each `FakeRunner`; the rest are fleet options."""

    def __init__(self, workers=2, runner=None, **options):
        super().__init__()
        self.options = FleetOptions(workers=workers, **options)
        self.credentials = Credentials.create(self.options.internal_tls)
        self.workers, self.runners, self.routers = {}, {}, []
        self.controller = None
        self._runner = {"num_blocks": 256} | (runner or {})
        self._epochs = itertools.count(1)
        self.spec = FakeRunner(**self._runner).info.spec

    async def __aenter__(self):
        await super().__aenter__()
        self.push_async_callback(self._stop)
        await self.start_controller()
        for worker_id in range(self.options.workers):
            await self.start_worker(worker_id)
        self.router = await self.add_router()
        return self

    async def start_controller(self):
        options = self.options
        self.state = ControllerState(
            options.routing,
            self.spec.block_size,
            options.hang_timeout,
            self.spec.groups,
            options.prefill_workers,
        )
        self.controller = ControllerService(self.state, self.credentials, "127.0.0.1")
        await self.controller.start()
        for follower in (*self.workers.values(), *self.routers):
            follower.follow(self.controller.address)

    async def start_worker(self, worker_id):
        self.runners[worker_id] = runner = FakeRunner(**self._runner)
        arguments = self.options, self.credentials, "127.0.0.1"
        rank = Rank(open_store(runner, self.options), *arguments, tower=self.new_tower(worker_id))
        self.workers[worker_id] = WorkerServer(runner, *arguments, rank)
        await self.workers[worker_id].start(worker_id, next(self._epochs))
        await self.before_requests(worker_id)
        self.workers[worker_id].follow(self.controller.address)

    def new_tower(self, worker_id):
        return None

    async def before_requests(self, worker_id):
        pass

    async def stop_worker(self, worker_id):
        await self.workers.pop(worker_id).stop()

    async def add_router(self):
        self.routers.append(router := Router(self.spec, self.options, self.credentials))
        router.follow(self.controller.address)
        await until(lambda: router.num_usable_workers == len(self.workers))
        return router

    def submit(self, prompt, n=1, router=None, salt="", adapter="", **sampling):
        heard = Heard(n)
        sampling = Sampling(**{"max_tokens": 4} | sampling)
        submission = submission_of(self.spec, prompt, sampling, n, salt, adapter=adapter)
        heard.ticket = (router or self.router).submit(submission, heard)
        return heard

    async def ask_engine(self, worker_id, function):
        return await asyncio.wrap_future(self.workers[worker_id].engine.call(function))

    async def stats(self):
        return [
            await self.ask_engine(worker_id, lambda e: e.stats())
            for worker_id in sorted(self.workers)
        ]

    async def settle(self):
        """Waits until no block is in use and the index equals the pools."""
        async with asyncio.timeout(60):
            while not await self._is_settled():
                await asyncio.sleep(0.02)

    async def _is_settled(self):
        for worker_id, worker in self.workers.items():
            stats = await self.ask_engine(worker_id, lambda engine: engine.stats())
            await self.ask_engine(worker_id, lambda engine: engine.check_invariants())
            await asyncio.wrap_future(worker.engine.report(digest=True))
            indexed = {view.member.worker_id: view for view in self.state.workers()}.get(worker_id)
            cached = stats.cached_blocks + stats.host_cached_blocks
            if stats.running_blocks or not indexed or indexed.indexed_blocks != cached:
                return False
        return len(self.state.workers()) == len(self.workers)

    async def _stop(self):
        for router in self.routers:
            await router.close()
        for worker_id in list(self.workers):
            await self.stop_worker(worker_id)
        await self.controller.stop()
