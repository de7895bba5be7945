"""Puts fleets into a gateway's catalog: one for good, or several as their list changes."""

import asyncio
import contextlib
import logging
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from warmfleet.controller.store.rates import RatesLink
from warmfleet.controller.supervisor.plan import Addresses
from warmfleet.core.errors import StartupError, WarmfleetError
from warmfleet.core.memo import MemoTable
from warmfleet.core.models_config import ModelOptions
from warmfleet.core.options import GatewayOptions
from warmfleet.core.tasks import Tasks, first_of, wait_for_event, wait_until
from warmfleet.fleet.handle import Fleet
from warmfleet.fleet.launch import attach_fleet
from warmfleet.fleet.model_list import LOADING, REMOVAL_S, ModelWatch
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.observer import Observer
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.catalog import Catalog, ServedFleet
from warmfleet.gateway.metrics.monitoring import Monitoring
from warmfleet.gateway.quotas import TenantQuotas
from warmfleet.models import checkpoint_of

FLUSH_S = 2.0  # for the last chunks of drained streams to reach their clients

_STORE_START_S = 10.0  # After this a gateway serves without it, and with no cache advice yet.
_REFRESH_S = 5.0  # the longest that a reload waits for Ray's head
_ATTACHING_S = 60.0  # and for this process to take up a new model
_RETRY_S = 15.0  # between tries to take one up

_log = logging.getLogger(__name__)


class GatewayFleets:
    """Gives each fleet its frontend, and holds what the frontends of one process share."""

    def __init__(
        self, options: GatewayOptions, keyring: Keyring, monitoring: Monitoring, number: int
    ) -> None:
        self.catalog = Catalog()
        self.quotas = TenantQuotas(keyring, self._find_rates)
        self.catalog.check_rates = self.quotas.check
        self.options = options
        self._monitoring = monitoring
        self._number = number
        self._memos = MemoTable(int(options.tokenizer_cache_mb * 2**20))
        self._frontends: dict[Fleet, Frontend] = {}  # also of fleets that have left the catalog
        self._addresses: Addresses | None = None

    @property
    def is_ready(self) -> bool:
        """Tells whether any model has a worker to send a request to."""
        return not self.catalog.draining and any(
            fleet.router.num_usable_workers and not frontend.draining
            for fleet, frontend in self._frontends.items()
        )

    @property
    def num_active(self) -> int:
        """Counts the requests that are being prepared or are running."""
        return sum(frontend.num_active for frontend in self._frontends.values())

    def announce(self, addresses: Addresses) -> None:
        """Tells every fleet, now and later, where this process serves it."""
        self._addresses = addresses
        for fleet in self._frontends:
            fleet.gateway = addresses

    async def drain(self) -> None:
        """Refuses new requests, and gives the running ones their fleet's time to finish."""
        fleets = self._frontends.items()
        await asyncio.gather(*(each.drain(fleet.options.drain_timeout) for fleet, each in fleets))

    @contextlib.asynccontextmanager
    async def open(
        self, fleet: Fleet, options: GatewayOptions, *observers: Observer
    ) -> AsyncIterator[ServedFleet]:
        """Loads the tokenizer and the chat template off the event loop, while the store starts."""
        store_is_up = fleet.store.prepare()
        fleet.store.adviser.start()
        checkpoint = await asyncio.to_thread(checkpoint_of, fleet.options)
        name = next(iter(options.served_names), checkpoint.name)
        with self._monitoring.watch(fleet, name) as watching:

            def build() -> Frontend:
                return Frontend(
                    fleet.router,
                    checkpoint,
                    _with_own_seed(options, self._number),
                    [*watching, *observers],
                    adviser=fleet.store.adviser,
                    gate=fleet.gate,
                    memos=self._memos,
                    quotas=self.quotas,
                )

            frontend = await asyncio.to_thread(build)
            await asyncio.wait([store_is_up], timeout=_STORE_START_S)
            fleet.holders.append(frontend)
            if self._addresses is not None:
                fleet.gateway = self._addresses
            self._frontends[fleet] = frontend
            try:
                yield ServedFleet.of(frontend, fleet, options, fleet.store)
            finally:
                del self._frontends[fleet]

    def _find_rates(self) -> RatesLink | None:
        """Returns the first fleet's store. All gateways list the fleets in one order."""
        stores = (fleet.store for fleet in self.catalog.fleets if fleet.store is not None)
        return next((store.rates for store in stores), None)


def _with_own_seed(options: GatewayOptions, number: int) -> GatewayOptions:
    """Derives a seed for process `number` from `--seed`, which the first process keeps.

    With one seed, the processes would give equal requests the very same sampled answers.
    """
    if number == 0 or options.seed is None:
        return options
    own_seed = random.Random(f"{options.seed} {number}").getrandbits(64)
    return options.model_copy(update={"seed": own_seed})


@dataclass(slots=True)
class _Followed:
    """Holds this process's side of one model whose fleet is listed as up."""

    state: ServedFleet | str = LOADING  # or the problem, which completes "The model 'x' ..."
    delisted: asyncio.Event = field(default_factory=asyncio.Event)


class ModelFollower:
    """Keeps the catalog in step with a list of models. None of them waits for another."""

    def __init__(self, watch: ModelWatch, fleets: GatewayFleets) -> None:
        self._watch = watch
        self._fleets = fleets
        self._followed: dict[str, _Followed] = {}
        self._tasks = Tasks()

    async def start(self) -> None:
        """Returns once the models that are up are in the catalog, and at least one is."""
        watch = self._watch
        catalog = self._fleets.catalog
        watch.on_read = self._follow_list
        self._follow_list()

        def can_go_on() -> bool:
            is_loading = any(each.problem == LOADING for each in watch.listed)
            return self._has_caught_up() and (bool(catalog.fleets) or not is_loading)

        await wait_until(lambda: can_go_on() or watch.ending.is_set())
        if not catalog.fleets:
            raise StartupError(" ".join(catalog.problems.values()) or "The models have stopped.")

    async def catch_up(self, options: GatewayOptions) -> None:
        """Is a listener to reloads, which returns once the catalog is as the list says."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._watch.refresh(), _REFRESH_S)
        await wait_until(self._has_caught_up, _ATTACHING_S)

    async def close(self) -> None:
        """Lets go of every fleet."""
        self._watch.on_read = lambda: None
        await self._tasks.close()

    def _has_caught_up(self) -> bool:
        return all(each.state != LOADING for each in self._followed.values())

    def _follow_list(self) -> None:
        up = {each.options.name: each.options for each in self._watch.listed if not each.problem}
        for name in self._followed.keys() - up.keys():
            self._followed.pop(name).delisted.set()
        if not self._fleets.catalog.draining:
            for name in up.keys() - self._followed.keys():
                self._followed[name] = _Followed()
                self._tasks.start(self._follow(up[name], self._followed[name]))
        self._update_catalog()

    def _update_catalog(self) -> None:
        models: dict[str, ServedFleet | str] = {}
        for listed in self._watch.listed:
            name = listed.options.name
            followed = self._followed.get(name)
            state = (listed.problem or LOADING) if followed is None else followed.state
            models[name] = f"The model {name!r} {state}" if isinstance(state, str) else state
        self._fleets.catalog.update(models)

    async def _follow(self, model: ModelOptions, followed: _Followed) -> None:
        """Serves a model for as long as it is listed, and attaches again if its fleet is new."""
        while not followed.delisted.is_set():
            pause_s = 0.0
            try:
                await self._serve(model, followed)
            except Exception as error:
                is_known = isinstance(error, WarmfleetError)
                problem = f"cannot be served here: {error if is_known else 'see the log.'}"
                if problem != followed.state and not followed.delisted.is_set():
                    facts = {"model": model.name, "cause": f"It {problem}"}
                    _log.error("A model is not served.", extra=facts, exc_info=not is_known)
                followed.state = problem
                self._update_catalog()
                pause_s = _RETRY_S
            await wait_for_event(followed.delisted, pause_s)

    async def _serve(self, model: ModelOptions, followed: _Followed) -> None:
        options = self._fleets.options.model_copy(update=dict(model.prompts))
        async with (
            attach_fleet(model.fleet.name) as fleet,
            self._fleets.open(fleet, options) as served,
        ):
            followed.state = served
            self._update_catalog()
            await first_of(fleet.ending.wait(), followed.delisted.wait())
            followed.state = "has lost its fleet." if fleet.lost else "is stopping."
            self._update_catalog()

            async def drain_once_stopped() -> None:
                await fleet.ending.wait()
                await served.frontend.drain(fleet.options.drain_timeout)

            await first_of(served.frontend.drain(REMOVAL_S), drain_once_stopped())
            await asyncio.sleep(FLUSH_S)  # A response is stored after its last token.
