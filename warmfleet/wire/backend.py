"""The interface between the frontend and whatever runs the model: one engine, or a fleet."""

from typing import Protocol

from warmfleet.core.errors import WarmfleetError
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts
from warmfleet.core.spec import FleetSpec
from warmfleet.wire.generation import EndReason, Logprobs, Start, Submission
from warmfleet.wire.lora import AdapterRegistry
from warmfleet.wire.placement import Attempt


class Sink(Protocol):
    """Hears one request's results, on the event loop. No call may block or raise.

    `on_start` comes once and first, then each choice's tokens and its end. `on_error` may come at
    any point and is the last call. A sink may cancel from inside any call, and then hears nothing
    more of what it cancelled.
    """

    def on_start(self, start: Start) -> None:
        """Hears that a worker has begun the request."""

    def on_token(self, choice: int, token_id: int, logprobs: Logprobs | None) -> None:
        """Hears a choice's next token."""

    def on_end(self, choice: int, reason: EndReason) -> None:
        """Hears that a choice has ended."""

    def on_error(self, error: WarmfleetError) -> None:
        """Hears that the request has failed."""


class Ticket(Protocol):
    """Lets the sender of a request cancel it."""

    worker: int | None  # the id of the worker that it was last sent to, in a fleet
    attempts: list[Attempt]  # one for each worker that it was sent to, in a fleet
    num_preemptions: int

    def cancel(self, choice: int | None = None) -> None:
        """Stops one choice, or all. Does nothing to one that has ended."""


class Backend(Protocol):
    """Runs submissions, in this process or on a fleet."""

    @property
    def spec(self) -> FleetSpec:
        """Describes the model and the cache that hashes must be made for."""

    @property
    def enable_prefix_caching(self) -> bool:
        """Says whether a prompt's blocks can be reused, and so are worth hashing."""

    @property
    def adapters(self) -> AdapterRegistry:
        """Returns the registry of its LoRA adapters."""

    def submit(self, submission: Submission, sink: Sink) -> Ticket:
        """Starts a request, and returns before any call to `sink`. Call it on the event loop."""

    async def reset_cache(self) -> None:
        """Empties every tier of every worker."""


class OwnBackend(Backend, Protocol):
    """Is a backend that its caller has started, and so may give other weights."""

    async def forget(self, order: ForgetOrder) -> ForgottenCounts:
        """Deletes all that its workers hold of the order's owners, and counts it by place."""

    async def update_weights(self, model: str, revision: str | None) -> str:
        """Swaps in other weights, which changes `spec`, and returns their version.

        Call it while none of the caller's requests runs.
        """
