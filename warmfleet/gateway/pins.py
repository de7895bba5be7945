"""The public `Pins` service."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from warmfleet.api import checks
from warmfleet.api.arguments import at_position
from warmfleet.api.grpc_requests import read_request
from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend.frontend import Frontend
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.audit import Caller, audited
from warmfleet.gateway.grpc_methods import Context, GrpcCall, Service, authorization
from warmfleet.proto import warmfleet_pb2 as pb
from warmfleet.wire.codec import write_record
from warmfleet.wire.generation import Choice, Priority, Sampling, Submission
from warmfleet.wire.status import MAX_PINNED_PROMPTS, Pin

PINS = pb.DESCRIPTOR.services_by_name["Pins"].full_name


class FleetPins(Protocol):
    async def pin(
        self, tenant: str, submissions: Sequence[Submission], adapter_names: Sequence[str], /
    ) -> Pin: ...

    async def unpin(self, tenant: str, pin_id: str, /) -> None: ...

    async def pins(self, tenant: str, /) -> Sequence[Pin]: ...


class PinsServicer:
    def __init__(self, frontend: Frontend, fleet: FleetPins, keyring: Keyring) -> None:
        self._frontend, self._fleet, self._keyring = frontend, fleet, keyring

    def service(self) -> Service:
        methods = {"CreatePin": self.create, "DeletePin": self.delete, "ListPins": self.list_all}
        return Service(PINS, self._tenant_of, methods, is_strict=True)

    async def create(self, call: GrpcCall) -> None:
        with audited("pin", Caller.of_grpc(call)) as details:
            submissions, adapter_names = await self._read_prompts(call)
            pin = await self._fleet.pin(call.account.tenant, submissions, adapter_names)
            details.update(pin=pin.id, prompts=pin.num_prompts, tokens=pin.num_tokens)
        response = pb.CreatePinResponse()
        write_record(response.pin, pin)
        await call.write(response)

    async def _read_prompts(self, call: GrpcCall) -> tuple[list[Submission], list[str]]:
        """Also returns the name of each prompt's adapter, since a pin follows what that means."""
        adapter_names = []
        frontend, tenant, submissions = self._frontend, call.account.tenant, []
        prompts = (await call.read(pb.CreatePinRequest)).prompts
        if not frontend.info.enable_prefix_caching:
            raise InvalidRequestError("prompts", "cannot be pinned, since prefix caching is off.")
        if not checks.items("prompts", prompts, MAX_PINNED_PROMPTS):
            raise InvalidRequestError("prompts", "must not be empty.")
        for index, message in enumerate(prompts):
            try:
                read = functools.partial(read_request, message, tenant, None)
                request = await frontend.lanes.run(tenant, "parse", False, read)
                whole = await frontend.submission_of(request, call.account)
            except InvalidRequestError as error:
                raise at_position(error, index, len(prompts)) from None
            adapter_names.append(request.model if whole.adapter else "")
            submissions.append(
                replace(
                    whole,
                    sampling=Sampling(0),
                    choices=(Choice(0),),
                    priority=Priority.BATCH,
                    salt=request.params.cache_salt or "",
                )
            )
        return submissions, adapter_names

    async def delete(self, call: GrpcCall) -> None:
        with audited("unpin", Caller.of_grpc(call)) as details:
            pin_id = (await call.read(pb.DeletePinRequest)).id[:64]
            await self._fleet.unpin(call.account.tenant, pin_id)
            details["pin"] = pin_id  # Only now is it known to be an id, and not the caller's text.
        await call.write(pb.DeletePinResponse())

    async def list_all(self, call: GrpcCall) -> None:
        await call.read(pb.ListPinsRequest)
        pins = await self._fleet.pins(call.account.tenant)
        await call.write(pb.ListPinsResponse(pins=[write_record(pb.Pin(), pin) for pin in pins]))

    def _tenant_of(self, context: Context) -> str:
        return self._keyring.tenant(authorization(context))
