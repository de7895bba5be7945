"""The calls that inspect or change a fleet: their rules, their checks and their line in the log.

gRPC, HTTP and `LLM` only translate to `Admin`. `LLM` imports this module, so it must import
neither a server nor Ray.
"""

import asyncio
import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, Literal, Protocol, TypeAlias, TypeVar

from warmfleet.api import checks, limits
from warmfleet.api.arguments import at_position
from warmfleet.api.request import Request
from warmfleet.core.errors import AuthenticationError, InvalidRequestError, ModelError
from warmfleet.core.options import MAX_WORKERS
from warmfleet.core.ownership import ForgetOrder, ForgottenCounts, add_counts
from warmfleet.core.tenants import ADMIN_TENANT, OPEN_ADMIN_TENANT, SHARED_TENANT, tenant_label
from warmfleet.frontend.budget import Account
from warmfleet.frontend.frontend import Frontend
from warmfleet.models.source import allowed_source
from warmfleet.wire.generation import Choice, Priority, Sampling, Submission
from warmfleet.wire.lora import AdapterInfo
from warmfleet.wire.status import MAX_PINNED_PROMPTS, FleetStatus, Pin
from warmfleet.wire.timeline import RequestQuery, Timeline

# A change to the fleet, as the log names it.
AdminAction: TypeAlias = Literal[
    "scale",
    "reset_cache",
    "update_weights",
    "load_adapter",
    "unload_adapter",
    "pin",
    "unpin",
    "forget",
    "reload",
]

_REVISION = re.compile(r"\w[\w.-]{0,63}(/\w[\w.-]{0,63}){0,3}", re.ASCII)
_MAX_PIN_ID_CHARS = 64
_MAX_TENANT_CHARS = 64
_MAX_LOGGED_CHARS = 256

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Caller:
    """Says who made a call. A caller from the network has had its key accepted already."""

    tenant: str  # as the `Keyring` names it
    interface: Literal["grpc", "http", "python"]
    address: str = ""
    request_id: str | None = None

    @property
    def has_admin_key(self) -> bool:
        """Tells whether the caller showed the key of `--admin-key`."""
        return self.tenant == ADMIN_TENANT


# The program that made an `LLM`. It runs in this process, so it may load whatever it can read.
LOCAL_CALLER = Caller(ADMIN_TENANT, "python")


class EngineControl(Protocol):
    """Carries out the changes that both a single engine and a fleet support."""

    async def reset_cache(self) -> None:
        """Empties every tier of every worker."""

    async def forget(self, order: ForgetOrder, /) -> ForgottenCounts:
        """Deletes all that is held of the order's owners, and counts it by place."""

    async def update_weights(self, model: str, revision: str | None, /) -> str:
        """Swaps in new weights, and returns their version."""


class FleetControl(EngineControl, Protocol):
    """Carries out every admin call. A `WarmfleetError` from any method reaches the caller."""

    async def status(self) -> FleetStatus:
        """Returns the state of the controller and of every worker."""

    async def requests(self, query: RequestQuery, /) -> Sequence[Timeline]:
        """Returns the timelines of recent requests."""

    async def scale(self, num_workers: int, /) -> None:
        """Sets the wanted number of workers."""

    async def pin(
        self, tenant: str, submissions: Sequence[Submission], adapter_names: Sequence[str], /
    ) -> Pin:
        """Computes the prompts and keeps them cached."""

    async def unpin(self, tenant: str, pin_id: str, /) -> None:
        """Lets a pin's prompts be evicted again."""

    async def pins(self, tenant: str | None, /) -> Sequence[Pin]:
        """Returns the tenant's pins, or every tenant's for None."""


_Control_co = TypeVar("_Control_co", bound=EngineControl, covariant=True)
_Prompt = TypeVar("_Prompt")


class Admin(Generic[_Control_co]):
    """Checks admin calls, has `control` carry them out, and logs one line for each change.

    `LLM` may run a single engine, which has no status, size or pins. So those methods are typed to
    need an `Admin[FleetControl]`, which is what a gateway has.
    """

    def __init__(
        self, frontend: Frontend, control: _Control_co, allowed_model_dirs: Sequence[Path] = ()
    ) -> None:
        self._frontend = frontend
        self._control = control
        self._allowed_model_dirs = allowed_model_dirs

    async def status(self: "Admin[FleetControl]") -> FleetStatus:
        """Returns the state of the controller and of every worker."""
        return await self._control.status()

    async def requests(self: "Admin[FleetControl]", query: RequestQuery) -> Sequence[Timeline]:
        """Returns the timelines of recent requests."""
        return await self._control.requests(query)

    async def scale(self: "Admin[FleetControl]", caller: Caller, num_workers: int) -> None:
        """Sets the wanted number of workers, and returns before they come or go."""
        with logged_change("scale", caller, workers=num_workers):
            await self._control.scale(checks.integer("workers", num_workers, 1, MAX_WORKERS))

    async def reset_cache(self, caller: Caller) -> None:
        """Empties the prefix cache of every tenant, in every tier."""
        with logged_change("reset_cache", caller):
            await self._control.reset_cache()
            # Otherwise advice would blame the next misses on changes to the prompts.
            self._frontend.adviser.forget()

    async def forget(self, caller: Caller, tenant: str | None, salt: str | None) -> ForgottenCounts:
        """Deletes all that is held of a tenant, of one of its salts, or of a salt in any tenant.

        Without `tenant`, a tenant's call means its own, and an operator's means every tenant.
        """
        with logged_change("forget", caller, has_salt=salt is not None) as details:
            tenant = _tenant_to_forget(caller, tenant, salt)
            details["tenant"] = None if tenant is None else tenant_label(tenant)
            order = ForgetOrder.of(tenant, salt)
            counts = add_counts([self._frontend.forget(order), await self._control.forget(order)])
            details["counts"] = counts
            return counts

    async def update_weights(self, caller: Caller, source: str, revision: str | None) -> str:
        """Swaps in weights of the same shape, and returns their version once they are served."""
        with logged_change("update_weights", caller, source=source, revision=revision) as details:
            if caller is LOCAL_CALLER:
                # An interrupt must not let requests in while the weights are half swapped.
                version = await asyncio.shield(self._update_for_local_caller(source, revision))
            else:
                version = await self._update_for_remote_caller(caller, source, revision)
            details["weights_version"] = version
            return version

    async def load_adapter(
        self, caller: Caller, name: str, source: str, load_inplace: bool
    ) -> AdapterInfo:
        """Loads a LoRA adapter on every worker. With `load_inplace`, the name may be in use."""
        with logged_change(
            "load_adapter", caller, adapter=name, source=source, load_inplace=load_inplace
        ) as details:
            allowed = self._check_source("lora_path", source, caller)
            adapter = await self._frontend.models.load(name, allowed, load_inplace)
            details["digest"] = adapter.digest
            return adapter

    async def unload_adapter(self, caller: Caller, name: str) -> None:
        """Unloads a LoRA adapter. Requests that have begun with it finish with it."""
        with logged_change("unload_adapter", caller, adapter=name):
            await self._frontend.models.unload(name)

    async def pin(
        self: "Admin[FleetControl]",
        caller: Caller,
        prompts: Sequence[_Prompt],
        read: Callable[[_Prompt], Request],
        account: Account,
    ) -> Pin:
        """Computes `prompts` and keeps them cached for the caller's tenant.

        `read` makes a request of a prompt. It runs off the event loop, for one prompt at a time,
        and each prompt's tokens count against `account`.
        """
        with logged_change("pin", caller) as details:
            frontend = self._frontend
            if not frontend.info.enable_prefix_caching:
                problem = "cannot be pinned, since prefix caching is off."
                raise InvalidRequestError("prompts", problem)
            if not checks.items("prompts", prompts, MAX_PINNED_PROMPTS):
                raise InvalidRequestError("prompts", "must not be empty.")
            submissions = []
            adapter_names = []  # A pin follows its adapter's name when that is loaded anew.
            for index, prompt in enumerate(prompts):
                try:
                    read_prompt = functools.partial(read, prompt)
                    request = await frontend.work_queues.run(
                        caller.tenant, "parse", False, read_prompt
                    )
                    submission = await frontend.submission_of(request, account)
                    if submission.keeps_nothing:
                        raise InvalidRequestError("cache_store", "cannot be false for a pin.")
                except InvalidRequestError as error:
                    raise at_position(error, index, len(prompts)) from None
                submissions.append(_prefill_only(submission, request))
                adapter_names.append(request.model if submission.adapter else "")
            pin = await self._control.pin(caller.tenant, submissions, adapter_names)
            details.update(pin=pin.id, prompts=pin.num_prompts, tokens=pin.num_tokens)
            return self._labelled(pin)

    async def unpin(self: "Admin[FleetControl]", caller: Caller, pin_id: str) -> None:
        """Deletes a pin of the caller's tenant."""
        with logged_change("unpin", caller) as details:
            pin_id = pin_id[:_MAX_PIN_ID_CHARS]
            await self._control.unpin(caller.tenant, pin_id)
            # Only success shows it to be an id. The caller's own text must stay out of the log.
            details["pin"] = pin_id

    async def pins(self: "Admin[FleetControl]", tenant: str | None) -> list[Pin]:
        """Returns a tenant's pins, or every tenant's for None."""
        return [self._labelled(pin) for pin in await self._control.pins(tenant)]

    def _labelled(self, pin: Pin) -> Pin:
        return replace(pin, tenant=tenant_label(pin.tenant), model=self._frontend.info.name)

    async def _update_for_local_caller(self, source: str, revision: str | None) -> str:
        if os.path.isdir(source):
            source = os.path.abspath(source)  # Workers have another working directory.
        # A supervisor holds back the requests of its gateways, but nobody holds back an `LLM`'s.
        async with self._frontend.gate.emptied():
            return await self._control.update_weights(source, revision)

    async def _update_for_remote_caller(
        self, caller: Caller, source: str, revision: str | None
    ) -> str:
        allowed = self._check_source("model", source, caller)
        if revision and not _REVISION.fullmatch(revision):
            raise InvalidRequestError("revision", "must be a branch, a tag or a commit.")
        try:
            return await self._control.update_weights(allowed, revision)
        except ModelError as error:
            raise InvalidRequestError("model", str(error)) from None

    def _check_source(self, field: str, source: str, caller: Caller) -> str:
        """Returns the hub name or the real path of `source`, if the caller may load from there."""
        return allowed_source(
            field, source, self._allowed_model_dirs, is_admin=caller.has_admin_key
        )


def _tenant_to_forget(caller: Caller, tenant: str | None, salt: str | None) -> str | None:
    """Returns the tenant that a call may and does mean, or None for every tenant."""
    if salt is not None:
        checks.text("cache_salt", salt, limits.MAX_SALT_CHARS)
    if tenant is not None:
        checks.text("tenant", tenant, _MAX_TENANT_CHARS)
    if caller.tenant == OPEN_ADMIN_TENANT and tenant is None and salt is None:
        return ""  # A gateway with no keys has only this tenant.
    if caller.tenant in (ADMIN_TENANT, OPEN_ADMIN_TENANT):
        if tenant is None and not salt:
            raise InvalidRequestError("tenant", "give a tenant, or a cache_salt that is not empty.")
        return tenant
    if tenant is not None:
        raise AuthenticationError("Naming a tenant needs the admin key.")
    if caller.tenant in ("", SHARED_TENANT) and salt is None:
        problem = "is needed, since others share this tenant; the admin key may forget it all."
        raise InvalidRequestError("cache_salt", problem)
    return caller.tenant


def _prefill_only(submission: Submission, request: Request) -> Submission:
    """Returns a submission that computes the same prompt at batch priority, and samples nothing."""
    return replace(
        submission,
        sampling=Sampling(0),
        choices=(Choice(0),),
        priority=Priority.BATCH,
        salt=request.params.cache_salt or "",
    )


@contextlib.contextmanager
def reading_call(action: AdminAction, caller: Caller) -> Iterator[None]:
    """Logs a change that ends in the block, where a port reads it, and so never reaches `Admin`.

    Call `Admin` after the block. Each change then leaves exactly one line.
    """
    try:
        yield
    except BaseException as error:
        _log_change(action, caller, _outcome_of(error), {})
        raise


@contextlib.contextmanager
def logged_change(
    action: AdminAction, caller: Caller, **details: object
) -> Iterator[dict[str, object]]:
    """Logs the change when the block ends. The block may add to the details that it is given."""
    try:
        yield details
    except BaseException as error:
        _log_change(action, caller, _outcome_of(error), details)
        raise
    _log_change(action, caller, "done", details)


def _outcome_of(error: BaseException) -> str:
    """Names how a change ended. The error's message is never logged: it may quote a prompt."""
    if isinstance(error, InvalidRequestError | AuthenticationError):
        return "refused"
    if isinstance(error, Exception):
        return "failed"
    # The call was cancelled, as when its caller leaves. The supervisor may still carry it out.
    return "abandoned"


def _log_change(
    action: AdminAction, caller: Caller, outcome: str, details: dict[str, object]
) -> None:
    facts: dict[str, object] = {
        "action": action,
        "outcome": outcome,
        "caller": tenant_label(caller.tenant) or OPEN_ADMIN_TENANT,
        "address": caller.address,
        "interface": caller.interface,
        "request_id": caller.request_id,
    }
    for name, value in details.items():
        facts[name] = value[:_MAX_LOGGED_CHARS] if isinstance(value, str) else value
    _log.info("A change to the fleet was asked for.", extra=facts)
