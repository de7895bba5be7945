"""Starts a fleet, or attaches to one that runs, and waits until it can serve."""

import asyncio
import contextlib
import dataclasses
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from typing import Any

import ray

from warmfleet.controller.scaling import SizeLimits
from warmfleet.controller.supervisor.actor import SupervisorActor
from warmfleet.controller.supervisor.plan import FleetPlan, FleetView
from warmfleet.core.errors import StartupError
from warmfleet.core.options import FleetOptions
from warmfleet.core.tasks import wait_until
from warmfleet.fleet import cluster, model_list, registry
from warmfleet.fleet.handle import Fleet
from warmfleet.fleet.job import ray_job_working_dir
from warmfleet.fleet.registry import ask_supervisor
from warmfleet.frontend.served_models import add_modules, read_modules
from warmfleet.models import checkpoint_of
from warmfleet.models.shard import check_expert_parallel, check_tensor_parallel
from warmfleet.models.source import options_for
from warmfleet.models.tokenizer import load_tokenizer
from warmfleet.wire.actor import ON_HEAD, start_actor

Progress = Callable[[str], None]  # shows a line about what the start is waiting for

_POLL_S = 0.1
_CONNECT_TIMEOUT_S = 60.0

# Several fleets may start at once, and two threads must not import transformers together.
_loading_tokenizer = threading.Lock()


def silently(message: str) -> None:
    """Is the `Progress` that shows nothing."""


def name_is_taken(name: str) -> StartupError:
    """Returns the error for a second fleet of one name."""
    return StartupError(
        f"This Ray cluster already has a fleet {name!r}; give this one another --name."
    )


@contextlib.asynccontextmanager
async def launch_fleet(
    options: FleetOptions,
    progress: Progress = silently,
    detach: bool = False,
    num_other_ranks: int = 0,
) -> AsyncIterator[Fleet]:
    """Starts a fleet, and yields it once every worker is ready.

    The fleet stops with the block, unless it is detached and the block ends without an error. On
    an embedded cluster, it leaves `num_other_ranks` of other fleets their part of the machine.
    """
    SizeLimits.of(options)  # Contradictory options fail before anything starts.
    options.check_spread_experts()
    progress(f"Reading {options.model}")
    modules = await asyncio.to_thread(read_modules, options)
    options = await asyncio.to_thread(_pin_model, options)
    is_named = cluster.named_address(options.ray_address) is not None
    progress("Joining Ray" if is_named else "Starting Ray")
    async with cluster.connect(options.ray_address) as embedded:
        if not embedded and await model_list.has_fleets(options.name):
            raise name_is_taken(options.name)
        resources = await cluster.ask(ray.cluster_resources)
        num_gpus = int(resources.get("GPU", 0))
        plan = await asyncio.to_thread(_plan, options, num_gpus, embedded)
        if embedded:
            plan = dataclasses.replace(plan, num_other_ranks=num_other_ranks)
        supervisor = await _start_supervisor(plan, detach)
        leave_running = False
        try:
            # The head may first have to install a job's environment.
            await ask_supervisor(options.name, supervisor.start, options.placement_timeout)
            async with _open_fleet(options.name, supervisor, progress, is_new=True) as fleet:
                await add_modules(fleet.adapters, modules)
                yield fleet
            leave_running = detach
        finally:
            if not leave_running:
                await registry.stop_fleet(options.name, supervisor)


@contextlib.asynccontextmanager
async def attach_fleet(name: str, progress: Progress = silently) -> AsyncIterator[Fleet]:
    """Yields a fleet that already runs, and leaves it running. It needs a connection to Ray."""
    supervisor = await registry.find_supervisor(name)
    theirs = (await ask_supervisor(name, supervisor.locate)).version
    ours = version("warmfleet")
    if theirs != ours:
        raise StartupError(f"Fleet {name!r} runs warmfleet {theirs}, and this node has {ours}.")
    async with _open_fleet(name, supervisor, progress, is_new=False) as fleet:
        yield fleet


def _pin_model(options: FleetOptions) -> FleetOptions:
    """Checks the model, and names it so that every worker, however late, loads the same files."""
    checkpoint = checkpoint_of(options)
    options = options_for(checkpoint, options)
    check_tensor_parallel(checkpoint.config, options.tensor_parallel_size)
    if options.spreads_experts:
        check_expert_parallel(checkpoint.config, options.workers, options.tensor_parallel_size)
    # A bad tokenizer should fail before the workers load. And transformers cannot be imported once
    # a second Ray node on this machine has replaced a job's working directory.
    with _loading_tokenizer:
        load_tokenizer(checkpoint.folder)
    if checkpoint.revision is not None:
        return options.model_copy(update={"revision": checkpoint.revision})
    folder = checkpoint.folder.resolve()
    shipped = ray_job_working_dir()
    if shipped is not None and folder.is_relative_to(shipped):  # Each node has its own copy.
        folder = folder.relative_to(shipped)
    return options.model_copy(update={"model": str(folder)})


def _plan(options: FleetOptions, num_gpus: int, embedded: bool) -> FleetPlan:
    """Decides on the device and on each rank's resources, and checks that the fleet can fit."""
    if embedded and num_gpus and options.device != "cpu":
        from warmfleet.workers.gpu.driver import count_gpus

        num_gpus = count_gpus(options.device)  # None of them count for a CPU build of torch.
    on_gpus = options.device == "cuda" or (options.device == "auto" and num_gpus > 0)
    if not on_gpus:
        options = options.model_copy(update={"device": "cpu"})
    cpus_per_rank = options.cpus_per_worker or 1
    plan = FleetPlan(
        options,
        cpus_per_rank=0 if embedded else cpus_per_rank,  # An embedded cluster counts no CPUs.
        gpus_per_rank=1 if on_gpus else 0,
        max_gpus=num_gpus if embedded else None,
    )
    limits = SizeLimits.of(options)
    plan.check_size(limits.most if limits.is_automatic else limits.first)
    return plan


async def _start_supervisor(plan: FleetPlan, detach: bool) -> Any:
    """Starts the supervisor under the fleet's name. Ray restarts a detached one."""
    name = plan.options.name

    def start() -> Any:
        return start_actor(
            SupervisorActor,
            plan,
            detach,
            max_restarts=-1 if detach else 0,
            name=registry.SUPERVISOR,
            namespace=registry.namespace_of(name),
            lifetime="detached" if detach else "non_detached",
            **ON_HEAD,
        )

    try:
        return await cluster.ask(start)
    except ValueError:  # Ray's error for a name that is taken, among others
        if name not in await registry.fleet_names():
            raise
        raise name_is_taken(name) from None


@contextlib.asynccontextmanager
async def _open_fleet(
    name: str, supervisor: Any, progress: Progress, is_new: bool
) -> AsyncIterator[Fleet]:
    """Yields a handle, once this process reaches every worker of a new fleet or knows its spec."""
    plan, credentials = await ask_supervisor(name, supervisor.describe)
    started_at = time.monotonic()
    while True:
        view: FleetView = await ask_supervisor(name, supervisor.view)
        if view.stopping:
            raise StartupError(f"Fleet {name!r} is being stopped.")
        if is_new:
            _check_startup(view, time.monotonic() - started_at, plan.options.placement_timeout)
        if view.spec is not None and (view.status.is_whole or not is_new):
            break
        progress(_describe(view))
        await asyncio.sleep(_POLL_S)

    fleet = Fleet(supervisor, plan.options, credentials, view)
    num_wanted = len(view.status.workers) if is_new else 0

    def is_connected() -> bool:
        return fleet.router.num_usable_workers >= num_wanted

    try:
        if not await wait_until(is_connected, _CONNECT_TIMEOUT_S):
            raise StartupError("The workers have started, but this node cannot reach them all.")
        yield fleet
    finally:
        await fleet.close()


def _check_startup(view: FleetView, waited_s: float, timeout_s: float) -> None:
    """Raises a `StartupError` if a part has failed, or a worker has found no room in time."""
    if view.startup_failure is not None:
        raise StartupError(view.startup_failure)
    for worker in view.status.workers:
        if worker.state == "pending" and waited_s > timeout_s:
            raise StartupError(
                f"After {timeout_s:g} s, worker {worker.id} is still {worker.detail}."
            )


def _describe(view: FleetView) -> str:
    """Returns a line of progress for a fleet that is starting."""
    workers = view.status.workers
    pending = [worker for worker in workers if worker.state == "pending"]
    if pending:
        return f"Worker {pending[0].id} is {pending[0].detail}"
    ready = Counter(worker.state for worker in workers)["ready"]
    return (
        f"Loading the model: {ready} of {len(workers)} workers ready "
        "(a first start also downloads weights and compiles kernels)"
    )
