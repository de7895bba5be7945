"""The seam between the generation path and whatever runs the model: one engine, or a fleet."""

from typing import Protocol

from warmfleet.core.errors import WarmfleetError
from warmfleet.core.spec import FleetSpec
from warmfleet.wire.generation import EndReason, Logprobs, Start, Submission
from warmfleet.wire.lora import AdapterShelf


class Sink(Protocol):
    """Hears one request's results, on the event loop. No call may block or raise.

    `on_start` comes once and first, then each choice's tokens and its end. `on_error` may come at
    any point and is the last call. A sink may cancel from inside any call, and then hears nothing
    more of what it cancelled.
    """

    def on_start(self, start: Start) -> None: ...

    def on_token(self, choice: int, token_id: int, logprobs: Logprobs | None) -> None: ...

    def on_end(self, choice: int, reason: EndReason) -> None: ...

    def on_error(self, error: WarmfleetError) -> None: ...


class Ticket(Protocol):
    worker: int | None  # the slot that it was last sent to, in a fleet

    def cancel(self, choice: int | None = None) -> None:
        """Stops one choice, or all. Does nothing to one that has ended."""


class Backend(Protocol):
    @property
    def spec(self) -> FleetSpec: ...

    @property
    def enable_prefix_caching(self) -> bool: ...

    @property
    def adapters(self) -> AdapterShelf: ...

    def submit(self, submission: Submission, sink: Sink) -> Ticket:
        """Returns at once, before any call to `sink`. Call it on the event loop."""

    async def reset_cache(self) -> None:
        """Empties every tier of every worker."""


class OwnBackend(Backend, Protocol):
    """One that its caller has started."""

    async def update_weights(self, model: str, revision: str | None) -> str:
        """While none of the caller's requests runs. Returns the version; `spec` has changed."""
