"""What a pin is made of, and the bounds on all pins."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from warmfleet.cache.hashing import chain_root, enter_spans, hash_prompt, scope_span
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.ownership import Owner
from warmfleet.core.spec import FleetSpec
from warmfleet.wire.generation import ImageSpan, Priority, RequestKey, Sampling, Submission
from warmfleet.wire.status import (
    MAX_FLEET_PINNED_IMAGE_BYTES,
    MAX_FLEET_PINNED_PROMPTS,
    MAX_FLEET_PINNED_TOKENS,
    MAX_PINNED_IMAGE_BYTES,
    MAX_PINNED_PROMPTS,
    MAX_PINNED_TOKENS,
)


@dataclass(frozen=True, slots=True, eq=False)
class PromptRecord:
    """Holds a pinned prompt, without what can change under it: weights and adapter content."""

    tokens: Tokens
    salt: str
    adapter_name: str  # empty for the model itself
    images: tuple[ImageSpan, ...] = ()  # with their files

    def identity(self, tenant: str) -> bytes:
        """Returns a digest that tells this prompt from any other, whatever the weights."""
        scope = chain_root(b"", tenant, self.salt, self.adapter_name)
        scope = enter_spans(scope, [image.hash_span() for image in self.images])
        return hashlib.sha256(scope + self.tokens.tobytes()).digest()

    def submission(self, tenant: str, spec: FleetSpec, adapter_digest: str) -> Submission:
        """Hashes the prompt as a gateway would, for these weights and this content."""
        spans = [scope_span(tenant, self.salt, adapter_digest)]
        spans += [image.hash_span() for image in self.images]
        hashed = hash_prompt(spec.digest(), self.tokens, spans, spec.block_size)
        return Submission(
            key=RequestKey(0),  # The worker draws one.
            request_id="pin",
            prompt=self.tokens,
            root=hashed.root,
            hashes=hashed.hashes,
            sampling=Sampling(max_tokens=0),
            priority=Priority.BATCH,
            num_updates=spec.num_updates,
            adapter=adapter_digest,
            salt=self.salt,
            owner=Owner.of(tenant, self.salt),
            images=self.images,
        )


@dataclass(frozen=True, slots=True, eq=False)
class PinRecord:
    """Holds a pin as the desired state stores it."""

    tenant: str
    id: str
    number: int  # Pins are listed in this order.
    prompts: tuple[PromptRecord, ...]

    @property
    def num_tokens(self) -> int:
        return sum(len(each.tokens) for each in self.prompts)

    @property
    def num_image_bytes(self) -> int:
        return sum(len(image.file) for each in self.prompts for image in each.images)


def pin_id_of(identities: Iterable[bytes]) -> str:
    """Returns a pin's id. The same prompts have the same id, in any order."""
    return "pin_" + hashlib.sha256(b"".join(sorted(identities))).hexdigest()[:16]


class PinBudget:
    """Counts the pinned prompts, tokens and images of each tenant."""

    def __init__(self) -> None:
        self._num_prompts: Counter[str] = Counter()
        self._num_tokens: Counter[str] = Counter()
        self._num_image_bytes: Counter[str] = Counter()

    def check(self, pin: PinRecord) -> None:
        """Refuses a pin that would take its tenant or the fleet past a bound."""
        num_prompts = self._num_prompts[pin.tenant] + len(pin.prompts)
        num_tokens = self._num_tokens[pin.tenant] + pin.num_tokens
        if num_prompts > MAX_PINNED_PROMPTS or num_tokens > MAX_PINNED_TOKENS:
            raise InvalidRequestError(
                "prompts",
                f"would make {num_prompts} pinned prompts of {num_tokens} tokens, but a tenant "
                f"may have {MAX_PINNED_PROMPTS} of {MAX_PINNED_TOKENS} in all.",
            )
        if (
            self._num_prompts.total() + len(pin.prompts) > MAX_FLEET_PINNED_PROMPTS
            or self._num_tokens.total() + pin.num_tokens > MAX_FLEET_PINNED_TOKENS
        ):
            raise InvalidRequestError(
                "prompts",
                f"would take the fleet past its {MAX_FLEET_PINNED_PROMPTS} pinned prompts or "
                f"{MAX_FLEET_PINNED_TOKENS} pinned tokens, which all tenants share.",
            )
        if (
            self._num_image_bytes[pin.tenant] + pin.num_image_bytes > MAX_PINNED_IMAGE_BYTES
            or self._num_image_bytes.total() + pin.num_image_bytes > MAX_FLEET_PINNED_IMAGE_BYTES
        ):
            raise InvalidRequestError(
                "prompts",
                f"would take pinned images past {MAX_PINNED_IMAGE_BYTES >> 20} MiB for the tenant, "
                f"or {MAX_FLEET_PINNED_IMAGE_BYTES >> 20} MiB for all tenants together.",
            )

    def add(self, pin: PinRecord) -> None:
        """Counts a pin against its tenant and the fleet."""
        self._num_prompts[pin.tenant] += len(pin.prompts)
        self._num_tokens[pin.tenant] += pin.num_tokens
        self._num_image_bytes[pin.tenant] += pin.num_image_bytes

    def remove(self, pin: PinRecord) -> None:
        """Gives a pin's share back."""
        # Subtracting a counter also drops the tenants that reach zero.
        self._num_prompts -= Counter({pin.tenant: len(pin.prompts)})
        self._num_tokens -= Counter({pin.tenant: pin.num_tokens})
        self._num_image_bytes -= Counter({pin.tenant: pin.num_image_bytes})
