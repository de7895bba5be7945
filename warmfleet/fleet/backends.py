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
    """For one caller's own use; everything that it starts ends with the block."""
    sizes = options.workers, options.min_workers, options.max_workers, options.prefill_workers
    alone = sizes == (1, None, None, 0) and options.tensor_parallel_size == 1
    if alone and options.ray_address is None and not in_ray_job():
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

    private = {"name": f"private-{secrets.token_hex(4)}", "log_level": "warning"}
    defaults = FleetOptions()
    unset = {k: v for k, v in private.items() if getattr(options, k) == getattr(defaults, k)}
    async with launch_fleet(FleetOptions.part_of(options).model_copy(update=unset)) as fleet:
        yield fleet
