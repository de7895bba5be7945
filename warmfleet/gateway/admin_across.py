"""The admin calls that concern every model of a gateway. Each asks the `Admin` of every fleet."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from warmfleet.core.errors import UnavailableError
from warmfleet.core.ownership import ForgottenCounts, add_counts
from warmfleet.core.tasks import all_of
from warmfleet.gateway.admin import Admin, Caller, FleetControl, logged_change
from warmfleet.gateway.catalog import Catalog, ServedFleet
from warmfleet.wire.status import FleetStatus, Pin, ReloadReport
from warmfleet.wire.timeline import RequestQuery, Timeline

_T = TypeVar("_T")


async def status(catalog: Catalog, model: str) -> FleetStatus:
    """Returns the status of one model's fleet, with a word on each other model."""
    asked = catalog.fleet_of(model)
    serving = {fleet.frontend.info.name: "" for fleet in catalog.fleets if fleet is not asked}
    return replace(await asked.admin.status(), other_models={**serving, **catalog.problems})


async def requests(catalog: Catalog, query: RequestQuery, model: str = "") -> Sequence[Timeline]:
    """Returns the timelines of one model's recent requests, or of all if none is named."""
    by_fleet = await _ask_each(_fleets_named(catalog, model), lambda admin: admin.requests(query))
    return query.select(each for found in by_fleet for each in found)


async def reset_cache(catalog: Catalog, caller: Caller, model: str = "") -> None:
    """Empties the cache of one model, or of all if none is named."""
    await _ask_each(_fleets_named(catalog, model), lambda admin: admin.reset_cache(caller))


async def forget(
    catalog: Catalog, caller: Caller, tenant: str | None, salt: str | None
) -> ForgottenCounts:
    """Has every fleet forget a scope, as `Admin.forget` reads it, and sums their counts."""
    unreached = ", ".join(map(repr, catalog.problems))
    counts = await _ask_each(catalog.fleets, lambda admin: admin.forget(caller, tenant, salt))
    if unreached:
        # Such a model may have a disk of its own, or a fleet that only this gateway cannot reach.
        raise UnavailableError(
            f"The scope is forgotten, but not in the models that are not up: {unreached}. "
            "Repeat the call once they are."
        )
    return add_counts(counts)


async def pins(catalog: Catalog, tenant: str | None) -> list[Pin]:
    """Returns a tenant's pins, or every tenant's for None."""
    by_fleet = await _ask_each(catalog.fleets, lambda admin: admin.pins(tenant))
    return [pin for found in by_fleet for pin in found]


async def unpin(catalog: Catalog, caller: Caller, pin_id: str) -> None:
    """Deletes a pin of the caller's tenant. Equal prompts have one id, for whichever model."""
    fleets = list(catalog.fleets)
    if len(fleets) > 1:
        models = {pin.model for pin in await pins(catalog, caller.tenant) if pin.id == pin_id}
        fleets = [fleet for fleet in fleets if fleet.frontend.info.name in models]
    # With no such pin, the first fleet words the refusal.
    await _ask_each(fleets or [catalog.fleet_of()], lambda admin: admin.unpin(caller, pin_id))


async def unload_adapter(catalog: Catalog, caller: Caller, name: str) -> None:
    """Unloads a LoRA adapter from the fleet that has it. With none, the first words the refusal."""
    await catalog.fleet_of(name if name in catalog else None).admin.unload_adapter(caller, name)


async def reload(catalog: Catalog, caller: Caller) -> ReloadReport:
    """Applies the config file again."""
    with logged_change("reload", caller):
        return await catalog.reload()


def _fleets_named(catalog: Catalog, model: str) -> Sequence[ServedFleet]:
    return [catalog.fleet_of(model)] if model else catalog.fleets


async def _ask_each(
    fleets: Sequence[ServedFleet], ask: Callable[[Admin[FleetControl]], Awaitable[_T]]
) -> list[_T]:
    """Asks all fleets at once. If one fails, it raises only when the others have finished."""
    return await all_of(ask(fleet.admin) for fleet in fleets)
