"""Chooses between an engine in this process and a fleet on Ray."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator

from warmfleet.core.options import EngineOptions, FleetOptions
from warmfleet.fleet.job import in_ray_job
from warmfleet.frontend.served_models import add_modules, read_modules
from warmfleet.wire.backend import OwnBackend


@contextlib.asynccontextmanager
async def open_backend(options: FleetOptions) -> AsyncIterator[OwnBackend]:
    """Starts a backend for one caller's own use. All that it starts ends with the block.

    It imports only what it starts, since the engine and Ray each take long to import.
    """
    if _fits_in_process(options):
        from warmfleet.workers.engine.local import LocalBackend

        modules = await asyncio.to_thread(read_modules, options)
        backend = await asyncio.to_thread(LocalBackend.start, EngineOptions.part_of(options))
        try:
            await add_modules(backend.adapters, modules)
            yield backend
        finally:
            await asyncio.to_thread(backend.close)
        return

    from warmfleet.fleet.launch import launch_fleet

    async with launch_fleet(_as_private(options)) as fleet:
        yield fleet


def _fits_in_process(options: FleetOptions) -> bool:
    """Says whether the options ask for one worker of one rank, and for no cluster."""
    return (
        options.workers == 1
        and options.min_workers is None
        and options.max_workers is None
        and options.prefill_workers == 0
        and options.tensor_parallel_size == 1
        and options.ray_address is None
        and not in_ray_job()
    )


def _as_private(options: FleetOptions) -> FleetOptions:
    """Gives a fleet a name that no other has, and quiet logs, unless the caller chose those."""
    private = {"name": f"private-{secrets.token_hex(4)}", "log_level": "warning"}
    defaults = FleetOptions()
    changes = {
        name: value
        for name, value in private.items()
        if getattr(options, name) == getattr(defaults, name)
    }
    return FleetOptions.part_of(options).model_copy(update=changes)
