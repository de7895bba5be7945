"""Declares what the config file may say of a tenant, and the names that a tenant can have."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr

from warmfleet.core.option_values import read_count
from warmfleet.core.ownership import TenantShare

MAX_TENANTS = 1024
MAX_TENANT_KEYS = 64
MAX_RATE = 10**12

SHARED_TENANT = "shared"  # of every `--shared-api-key`
ADMIN_TENANT = "admin"  # whoever shows the admin key
# Whoever makes an admin call that needs no key. A name of its own keeps such calls from sharing
# the limits of keyless generation.
OPEN_ADMIN_TENANT = "anyone"
# Metrics put the tenants that they have no room for under the last of these.
_RESERVED_NAMES = (SHARED_TENANT, ADMIN_TENANT, OPEN_ADMIN_TENANT, "(other)")

# The tenant of a bare `--api-key` is named by the key's digest, in so many hexadecimal digits. A
# name from the config file is shorter, so it can never open that tenant's cache.
DIGEST_CHARS = 64

KEY_PATTERN = re.compile(r"[!-~]{1,1024}")
KEY_RULE = "must be 1 to 1024 visible ASCII characters, with no space"


def tenant_label(tenant: str) -> str:
    """Returns what logs and metrics call a tenant: its name, or the start of its key's digest."""
    return tenant[:8] if len(tenant) == DIGEST_CHARS else tenant


def _check_name(name: str) -> str:
    if not (0 < len(name) < DIGEST_CHARS and name.isprintable() and name == name.strip()):
        raise ValueError(f"a tenant's name must be 1 to {DIGEST_CHARS - 1} printable characters")
    if name in _RESERVED_NAMES:
        raise ValueError(f"the name {name!r} is reserved")
    return name


def _check_key(key: SecretStr) -> SecretStr:
    if not KEY_PATTERN.fullmatch(key.get_secret_value()):
        raise ValueError(f"a key {KEY_RULE}")
    return key


def _as_list(keys: object) -> object:
    return [keys] if isinstance(keys, str) else keys


_Rate = Annotated[int | None, Field(ge=1, le=MAX_RATE), BeforeValidator(read_count)]


class TenantOptions(BaseModel):
    """Holds one tenant's keys and limits. A name may be written with dashes or underscores."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
        hide_input_in_errors=True,
    )

    api_keys: Annotated[
        list[Annotated[SecretStr, AfterValidator(_check_key)]],
        BeforeValidator(_as_list),
        Field(min_length=1, max_length=MAX_TENANT_KEYS),
    ]
    requests_per_minute: _Rate = None
    tokens_per_minute: _Rate = None
    weight: float = Field(1.0, ge=0.001, le=1000)
    cache_share: float | None = Field(None, ge=0, le=1)

    @property
    def share(self) -> TenantShare:
        """Returns what a worker needs to know of the tenant."""
        return TenantShare(self.weight, self.cache_share)


def _check_cache_shares(tenants: dict[str, TenantOptions]) -> dict[str, TenantOptions]:
    total = sum(tenant.cache_share or 0.0 for tenant in tenants.values())
    if round(total, 6) > 1:
        raise ValueError(f"the shares of the cache add up to {total:g}, which is more than 1")
    return tenants


Tenants = Annotated[
    dict[Annotated[str, AfterValidator(_check_name)], TenantOptions],
    Field(max_length=MAX_TENANTS),
    AfterValidator(_check_cache_shares),
]


def explain_tenants(error: Mapping[str, Any]) -> str:
    """Puts one of pydantic's errors in the option `tenants` into a sentence.

    A misplaced key can end up as any word of the option, so no unknown word is quoted.
    """
    _, *place = error["loc"]
    known = [name.replace("_", "-") for name in TenantOptions.model_fields]
    is_ours = error["type"] == "value_error"
    problem = error["ctx"]["error"] if is_ours else error["msg"].lower()
    if error["type"] == "model_type":
        return "Option tenants: each tenant is a name with settings, as in `api-keys: [KEY]`."
    if len(place) < 2 or place[1] == "[key]":
        return f"Option tenants: {problem}."
    name = place[0]
    setting = str(place[1]).replace("_", "-")
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(setting, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}."
        return f"Tenant {name!r} has an unknown setting; {hint}"
    if error["type"] in ("missing", "too_short"):
        return f"Tenant {name!r} needs api-keys, with at least one key."
    return f"Tenant {name!r}, {setting}: {problem}."
