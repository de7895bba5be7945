"""Leaves one log line for each call that changes the fleet: what, who, and how it ended."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self
from urllib.parse import unquote

from starlette.requests import Request

from warmfleet.api.request import tenant_label
from warmfleet.core.errors import AuthenticationError, InvalidRequestError
from warmfleet.gateway.access import ADMIN_TENANT, OPEN_ADMIN_TENANT
from warmfleet.gateway.grpc_methods import GrpcCall
from warmfleet.gateway.http_exchange import request_id_of
from warmfleet.wire.channels import join_address

_MAX_FACT_CHARS = 256

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Caller:
    """Who made a call whose key was accepted."""

    tenant: str  # as the `Keyring` names it
    interface: Literal["grpc", "http"]
    address: str
    request_id: str | None = None

    @classmethod
    def of_grpc(cls, call: GrpcCall) -> Self:
        # gRPC writes a peer as a URI, such as `ipv6:%5B::1%5D:5000`.
        return cls(call.account.tenant, "grpc", unquote(call.context.peer().partition(":")[2]))

    @classmethod
    def of_http(cls, request: Request, tenant: str) -> Self:
        address = join_address(*request.client) if request.client else ""
        return cls(tenant, "http", address, request_id_of(request))

    @property
    def has_admin_key(self) -> bool:
        return self.tenant == ADMIN_TENANT


@contextlib.contextmanager
def audited(action: str, caller: Caller) -> Iterator[dict[str, object]]:
    """Logs when the block ends. The block adds what it acted on to the dictionary that it gets.

    An error's message is left out of the line, because it may quote a prompt.
    """
    details: dict[str, object] = {}
    # If the call is cancelled, as when its caller leaves, the supervisor may still carry it out.
    outcome = "abandoned"
    try:
        yield details
        outcome = "done"
    except (InvalidRequestError, AuthenticationError):
        outcome = "refused"
        raise
    except Exception:
        outcome = "failed"
        raise
    finally:
        facts: dict[str, object] = {
            "action": action,
            "outcome": outcome,
            "caller": tenant_label(caller.tenant) or OPEN_ADMIN_TENANT,
            "address": caller.address,
            "interface": caller.interface,
            "request_id": caller.request_id,
        }
        for name, value in details.items():
            facts[name] = value[:_MAX_FACT_CHARS] if isinstance(value, str) else value
        _log.info("A change to the fleet was asked for.", extra=facts)
