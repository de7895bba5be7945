"""The models that a gateway serves, by the names that requests call them."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias
from weakref import WeakSet

from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.controller.store.link import StoreLink
from warmfleet.core.errors import (
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)
from warmfleet.core.options import GatewayOptions
from warmfleet.core.ownership import Forgetter
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.served_models import not_served
from warmfleet.gateway.admin import Admin, FleetControl
from warmfleet.wire.status import ReloadReport

Reload: TypeAlias = Callable[[], Awaitable[ReloadReport]]


@dataclass(frozen=True, slots=True)
class ServedFleet:
    """Holds what a gateway has for one fleet: the way in for requests, and for admin calls."""

    frontend: Frontend
    admin: Admin[FleetControl]
    control: FleetControl
    store: StoreLink | None

    @classmethod
    def of(
        cls,
        frontend: Frontend,
        control: FleetControl,
        options: GatewayOptions,
        store: StoreLink | None = None,
    ) -> Self:
        """Returns the fleet that `frontend` generates on and `control` changes."""
        return cls(frontend, Admin(frontend, control, options.allowed_model_dirs), control, store)

    @property
    def name(self) -> str:
        """Returns the model's first name, which answers give."""
        return self.frontend.models.own_names[0]


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    """Says what one name in a request's `model` stands for."""

    name: str
    fleet: ServedFleet
    is_adapter: bool

    @property
    def frontend(self) -> Frontend:
        """Returns the way in for the model's requests."""
        return self.fleet.frontend

    @property
    def tokenizer(self) -> Tokenizer:
        """Returns the tokenizer, which an adapter shares with its base model."""
        return self.frontend.preparer.tokenizer

    @property
    def parent(self) -> str | None:
        """Returns the name of an adapter's base model, or None for a base model."""
        return self.frontend.info.name if self.is_adapter else None


class Catalog(Collection[str]):
    """Finds the fleet that serves a model's name, and lists all such names.

    A fleet answers to its model's own names, and to those of the adapters that it has loaded at
    the moment. With `--served-model-name small tiny` and an adapter `sql`, the catalog lists
    `small`, `tiny` and `sql`, and all three lead to the same frontend.

    Fleets come and go while the gateway serves, so ask anew for each call. The first model that is
    `listed` is the default, which takes every call that names no model.
    """

    # A call must be charged to its tenant's budget, and parsed on its tenant's work queue, before
    # its `model` can be read. The first fleet's frontend does that for all calls.
    intake: Frontend

    def __init__(self, fleets: Sequence[ServedFleet] = ()) -> None:
        self.listed: Sequence[str] = ()  # every model, whether or not it is up
        self.fleets: Sequence[ServedFleet] = ()  # those that are up, in the same order
        self.problems: Mapping[str, str] = {}  # why a model is not being served, by its name
        self.reload: Reload = refuse_reload
        # Raises `RateLimitedError` for a tenant that is known to be past a rate.
        self.check_rates: Callable[[str], None] = lambda tenant: None
        self.copies: WeakSet[Forgetter] = WeakSet()  # as a `StoreLink` has them, for all stores
        self.update({fleet.name: fleet for fleet in fleets})

    def update(self, models: Mapping[str, ServedFleet | str]) -> None:
        """Takes each model's fleet, or the sentence that says why it has none."""
        self.problems = {name: each for name, each in models.items() if isinstance(each, str)}
        self.fleets = tuple(each for each in models.values() if isinstance(each, ServedFleet))
        self.listed = tuple(models)
        if self.fleets:
            self.intake = self.fleets[0].frontend
        for fleet in self.fleets:
            if fleet.store is not None:
                fleet.store.copies = self.copies

    @property
    def draining(self) -> bool:
        """Tells whether the gateway is shutting down. A single model that stops is taken out."""
        return any(fleet.frontend.draining for fleet in self.fleets)

    def check_admission(self, tenant: str) -> None:
        """Refuses a call that no fleet has room for, so that it need not be read."""
        for fleet in self.fleets:
            try:
                fleet.frontend.check_admission(tenant=tenant)
                return
            except OverloadedError:
                if fleet is self.fleets[-1]:
                    raise

    def find(self, name: str | None = None) -> CatalogEntry:
        """Returns the entry for `name`, or the default model's for None or an empty name.

        Raises `UnavailableError` if that model is not up, and `UnknownModelError` if there is no
        such model. Any thread may call it.
        """
        listed = self.listed
        name = name or listed[0]
        fleets = self.fleets
        # A model's own name goes before an adapter that another fleet has loaded under it.
        for fleet in fleets:
            if name in fleet.frontend.models.own_names:
                return CatalogEntry(name, fleet, is_adapter=False)
        problem = self.problems.get(name)
        if problem is not None:
            raise UnavailableError(problem)
        for fleet in fleets:
            if name in fleet.frontend.models:
                return CatalogEntry(name, fleet, is_adapter=True)
        if len(listed) == 1:
            raise not_served(name, listed[0])
        known = ", ".join(map(repr, listed))
        raise UnknownModelError("model", f"{name[:200]!r} is not served; the models are {known}.")

    def fleet_of(self, name: str | None = None) -> ServedFleet:
        """Returns the fleet that serves `name`, or raises as `find` does."""
        return self.find(name).fleet

    def __contains__(self, name: object) -> bool:
        return any(name in fleet.frontend.models for fleet in self.fleets)

    def __iter__(self) -> Iterator[str]:
        names = dict.fromkeys(name for fleet in self.fleets for name in fleet.frontend.models)
        return iter(name for name in names if name not in self.problems)

    def __len__(self) -> int:
        return sum(1 for _ in self)


async def refuse_reload() -> ReloadReport:
    """Is the `Reload` of a gateway that a program has opened."""
    problem = "this gateway was not started by a command, so it has nothing to reload."
    raise InvalidRequestError("config", problem)
