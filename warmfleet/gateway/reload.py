"""Applies a changed config file to a running gateway, and to the fleets of its command."""

import asyncio
import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

from warmfleet.controller.scaling import SizeLimits
from warmfleet.controller.supervisor.plan import Addresses
from warmfleet.core.config_file import OptionSources, SettingError
from warmfleet.core.errors import ConfigError, InvalidRequestError, WarmfleetError
from warmfleet.core.models_config import MODEL_OPTIONS, ModelOptions, models_of
from warmfleet.core.options import FleetOptions, GatewayOptions, Options, ServeOptions, flag_of
from warmfleet.fleet.handle import Fleet
from warmfleet.fleet.model_keeper import PATIENCE_S, ModelKeeper
from warmfleet.gateway.access import RELOADED_OPTIONS, GatewayAccess
from warmfleet.wire.status import ReloadReport

_MAX_NAMED = 20  # in one sentence of a report

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class _Notes:
    """Collects what a reload has to report."""

    changes: list[str] = dataclasses.field(default_factory=list)
    needs_restart: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class _Resize:
    """Holds a new number of workers for a fleet."""

    model: str  # empty without `models`
    fleet: Fleet
    num_workers: int


class Reloader:
    """Reads the config file again, checks all of it, and only then applies what it can.

    `owned` is what the command has started: a fleet, several models, or for a further gateway
    nothing. A fleet is scaled only if the file's number has changed, so that a reload for a new key
    does not undo `warmfleet scale` or the autoscaler.
    """

    def __init__(
        self,
        started: GatewayOptions,
        sources: OptionSources,
        access: GatewayAccess,
        owned: Fleet | ModelKeeper | None = None,
    ) -> None:
        self.addresses: Addresses | None = None  # of the command's own gateway, once it serves
        self._started = started
        self._sources = sources
        self._access = access
        self._fleet = owned if isinstance(owned, Fleet) else None
        self._keeper = owned if isinstance(owned, ModelKeeper) else None
        # The last size that the file asked for, where that is not the first.
        self._sizes: WeakKeyDictionary[Fleet, int] = WeakKeyDictionary()
        self._applying = asyncio.Lock()

    async def reload(self) -> ReloadReport:
        """Reloads, and logs the outcome. A wrong file raises `InvalidRequestError`.

        It goes on if its caller leaves, since half a reload would leave the processes at odds.
        """
        outcome = await asyncio.shield(self._reload())
        if isinstance(outcome, ConfigError):
            raise InvalidRequestError("config", f"{outcome} Nothing was reloaded.")
        if isinstance(outcome, WarmfleetError):
            raise outcome
        return outcome

    async def _reload(self) -> ReloadReport | WarmfleetError:
        notes = _Notes()
        try:
            async with self._applying:
                starting = await self._apply(notes)
        except ConfigError as error:
            _log.error("Nothing was reloaded.", extra={"cause": str(error)})
            return error
        except Exception:
            _log.exception("The reload failed.")
            return WarmfleetError("The reload failed part of the way; see the gateway's log.")
        # This is outside the lock, so that revoking a key never waits for a model to load.
        await self._await_models(starting, notes)
        for warning in notes.warnings:
            _log.warning(warning)
        if notes.needs_restart:
            _log.warning("Some changes need a restart.", extra={"options": notes.needs_restart})
        facts = {"access": self._access.keyring.describe(), "changes": notes.changes}
        _log.info("Reloaded.", extra=facts)
        return ReloadReport(tuple(notes.changes), tuple(notes.needs_restart), tuple(notes.warnings))

    async def _apply(self, notes: _Notes) -> list[str]:
        """Applies the file, and returns the models that it has begun to load."""
        options = await asyncio.to_thread(self._sources.read)
        before = self._access.options
        gateway_options = GatewayOptions.part_of(options)
        with self._sources.naming_lines():
            models = models_of(options) if isinstance(options, ServeOptions) else []
            if self._keeper is not None and not models:
                raise ConfigError("No model would be left under `models`; that needs a restart.")
            resizes = self._resizes_for(options, models)
            await self._access.reload(gateway_options)  # This is the last step that can refuse.
        notes.changes += _access_changes(before, gateway_options)
        notes.needs_restart += self._stale_options(options, models)
        # Without this, whoever took a key out of the file would believe it revoked.
        given = [name for name in (*options.key_names(), "tenants") if name in self._sources.given]
        if given:
            flags = ", ".join(map(flag_of, given))
            notes.warnings.append(f"Keys from a flag or a variable stay as they are: {flags}.")
        if others := self._other_gateways():
            notes.warnings.append(f"These gateways read their own files, so reload each: {others}.")
        await asyncio.gather(*(self._resize(resize, notes) for resize in resizes))
        return await self._keep(models, notes)

    def _other_gateways(self) -> str:
        """Lists the further gateways of the command's fleets, which keep their own keys."""
        fleets = [self._fleet] if self._keeper is None else self._keeper.fleets.values()
        others = {
            f"{gateway.grpc} on {gateway.node}"
            for fleet in filter(None, fleets)
            for gateway in fleet.view.gateways
            if dataclasses.replace(gateway, process=0) != self.addresses
        }
        return ", ".join(sorted(others)[:_MAX_NAMED])

    def _resizes_for(self, options: Options, models: Sequence[ModelOptions]) -> list[_Resize]:
        """Returns the fleets whose size the file has changed. Refuses one that cannot have it."""
        asked = []
        if self._fleet is not None and isinstance(options, FleetOptions) and not models:
            asked.append(_Resize("", self._fleet, options.workers))
        running = {} if self._keeper is None else self._keeper.fleets
        for model in models:
            if model.name in running:
                asked.append(_Resize(model.name, running[model.name], model.fleet.workers))
        resizes = [each for each in asked if each.num_workers != self._size_of(each.fleet)]
        for resize in resizes:
            refusal = SizeLimits.of(resize.fleet.options).refusal(resize.num_workers)
            if refusal is not None:
                place = ("models", resize.model) if resize.model else ()
                raise SettingError(f"Option workers {refusal}.", *place, "workers")
        return resizes

    def _size_of(self, fleet: Fleet) -> int:
        return self._sizes.get(fleet, fleet.options.workers)

    async def _resize(self, resize: _Resize, notes: _Notes) -> None:
        subject = f"The model {resize.model!r}" if resize.model else "The fleet"
        try:
            await resize.fleet.scale(resize.num_workers)
        except WarmfleetError as error:
            notes.warnings.append(f"{subject} was not scaled: {error}")
            return
        self._sizes[resize.fleet] = resize.num_workers
        size = "1 worker" if resize.num_workers == 1 else f"{resize.num_workers} workers"
        notes.changes.append(f"{subject} is going to {size}.")

    def _stale_options(self, options: Options, models: Sequence[ModelOptions]) -> list[str]:
        """Names the options that differ from those in use, and that a reload cannot change."""
        applied = {*RELOADED_OPTIONS, "workers"}
        if self._keeper is not None:
            applied |= {"models", *MODEL_OPTIONS} - {"log_level"}  # Each model is compared below.
        stale = [flag_of(name) for name in _differing(self._started, options, applied)]
        for model in models:
            kept = None if self._keeper is None else self._keeper.models.get(model.name)
            if kept is None or kept.has_failed:
                continue
            resized = {"workers"} if kept.fleet is not None else set()
            names = _differing(kept.options.fleet, model.fleet, resized)
            names += _differing(kept.options.prompts, model.prompts, set())
            stale += [f"models.{model.name}.{name.replace('_', '-')}" for name in names]
        return stale

    async def _keep(self, models: Sequence[ModelOptions], notes: _Notes) -> list[str]:
        """Starts and stops models, and returns the names of those that it has started."""
        keeper = self._keeper
        if keeper is None:
            return []
        before = keeper.models
        await keeper.keep(models)
        await self._access.tell_listeners()
        for name in before:
            if name not in keeper.models:
                notes.changes.append(f"The model {name!r} stops once its streams have ended.")
        return [name for name, kept in keeper.models.items() if kept is not before.get(name)]

    async def _await_models(self, starting: Sequence[str], notes: _Notes) -> None:
        """Waits a while for the models that the reload has started, and notes how each fares."""
        keeper = self._keeper
        if keeper is None or not starting:
            return
        await keeper.settle(PATIENCE_S)
        await self._access.tell_listeners()
        for name in starting:
            kept = keeper.models.get(name)
            if kept is not None:
                sentences = notes.warnings if kept.has_failed else notes.changes
                sentences.append(f"The model {name!r} {kept.problem or 'is served.'}")


def _differing(old: Options, new: Options, ignored: set[str]) -> list[str]:
    return [name for name, value in new if name not in ignored and value != getattr(old, name)]


def _access_changes(before: GatewayOptions, after: GatewayOptions) -> list[str]:
    """Says which tenants and keys have changed, and never shows a key."""
    old = before.tenants
    new = after.tenants
    keys = (name for name in after.key_names() if getattr(before, name) != getattr(after, name))
    groups: Mapping[str, Iterable[str]] = {
        "Tenants added": (name for name in new if name not in old),
        "Tenants changed": (name for name in new if name in old and old[name] != new[name]),
        "Tenants removed": (name for name in old if name not in new),
        "Keys changed": map(flag_of, keys),
    }
    changes = []
    for title, group in groups.items():
        names = list(group)
        if names:
            rest = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
            changes.append(f"{title}: {', '.join(names[:_MAX_NAMED])}{rest}.")
    if after.tls_cert is not None:
        changes.append("The certificate was read again.")
    return changes
