"""The models that a gateway serves, by the names that requests call them."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.options import GatewayOptions
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.served_models import not_served
from warmfleet.gateway.admin import Admin, FleetControl
from warmfleet.wire.status import ReloadReport


@dataclass(frozen=True, slots=True)
class ServedFleet:
    """Holds what a gateway has for one fleet: the way in for requests, and for admin calls."""

    frontend: Frontend
    admin: Admin[FleetControl]

    @classmethod
    def of(cls, frontend: Frontend, control: FleetControl, options: GatewayOptions) -> Self:
        """Returns the fleet that `frontend` generates on and `control` changes."""
        return cls(frontend, Admin(frontend, control, options.allowed_model_dirs))


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    """Says what one name in a request's `model` stands for."""

    name: str
    frontend: Frontend
    is_adapter: bool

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

    The first fleet is the default. It takes every call that names no model, as admin calls do.
    """

    def __init__(self, fleets: Sequence[ServedFleet]) -> None:
        self._fleets = tuple(fleets)
        self.default = self._fleets[0]
        self.problems: Mapping[str, str] = {}  # why a model is not being served, by its name
        self.reload: Callable[[], Awaitable[ReloadReport]] = _refuse_reload

    @property
    def fleets(self) -> Sequence[ServedFleet]:
        """Returns the fleets that are up."""
        return self._fleets

    def fleet_of(self, name: str | None = None) -> ServedFleet:
        """Returns the fleet that serves `name`, or raises as `find` does."""
        frontend = self.find(name).frontend
        return next(fleet for fleet in self._fleets if fleet.frontend is frontend)

    @property
    def intake(self) -> Frontend:
        """Returns the frontend that looks after a call whose model is not known yet.

        A call must be admitted, charged to its tenant's budget and parsed on its tenant's work
        queue before its `model` can be read. The default fleet's frontend does that for all calls.
        """
        return self.default.frontend

    def find(self, name: str | None = None) -> CatalogEntry:
        """Returns the entry for `name`, or the default model's for None or an empty name.

        Raises `UnknownModelError` if no fleet serves it. Any thread may call it.
        """
        default = self.default.frontend
        if not name:
            return CatalogEntry(default.models.own_names[0], default, is_adapter=False)
        for fleet in self._fleets:
            names = fleet.frontend.models
            if name in names:
                return CatalogEntry(name, fleet.frontend, is_adapter=name not in names.own_names)
        raise not_served(name, default.models.own_names[0])

    def __contains__(self, name: object) -> bool:
        return any(name in fleet.frontend.models for fleet in self._fleets)

    def __iter__(self) -> Iterator[str]:
        for fleet in self._fleets:
            yield from fleet.frontend.models

    def __len__(self) -> int:
        return sum(len(fleet.frontend.models) for fleet in self._fleets)


async def _refuse_reload() -> ReloadReport:
    problem = "this gateway was not started by a command, so it has nothing to reload."
    raise InvalidRequestError("config", problem)
