"""Decides whose prompt gets a step's next tokens, in a worker and in the simulator.

1. Online prompts go before batch ones.
2. Of the tenants with prompts, it is the turn of the one that has had the fewest tokens computed
   for its weight. A hit is no computed token, and so costs a tenant nothing.
3. Of that tenant's prompts, the one with the fewest tokens left goes first, even if another has
   been started. A cached turn thus waits for one step of a long prompt, and not for all of it.
4. But the tenant's oldest started prompt gets a quarter of its tokens. So once it is the oldest, a
   prompt with 8,000 tokens left ends before about 24,000 of shorter ones have been computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from warmfleet.wire.generation import Priority

OLDEST_SHARE = 1 / 4
# A tenant that has used less than its share may be ahead of the others for so many full steps.
BURST_STEPS = 4
_MAX_ACCOUNTS = 4096

_T = TypeVar("_T")


@dataclass(eq=False, slots=True)
class Prompt(Generic[_T]):
    """Describes a prompt that wants tokens: one that is started, or the next of a tenant's line."""

    item: _T
    tenant: int
    weight: float
    num_left: int  # tokens to compute; 0 puts it before its tenant's other prompts
    priority: Priority = Priority.ONLINE
    is_started: bool = False


@dataclass(slots=True)
class _Account:
    """What a tenant has had."""

    served: float  # tokens over its weight
    owed_to_oldest: float = 0.0  # tokens


class PromptOrder:
    """Picks among prompts by the rules above. It needs no clock, since it counts in tokens.

    If it `is_strict`, a tenant's prompts go in the order in which they are listed.
    """

    def __init__(self, max_num_batched_tokens: int, is_strict: bool = False) -> None:
        self._is_strict = is_strict
        self._burst_tokens = BURST_STEPS * max_num_batched_tokens
        # The oldest prompt is paid in lumps, so that short ones are seldom interrupted for it.
        self._lump_tokens = OLDEST_SHARE * max_num_batched_tokens
        self._accounts: dict[int, _Account] = {}
        self._level = 0.0  # what the least served of the tenants that had prompts has been served

    def pick(self, prompts: Sequence[Prompt[_T]]) -> Prompt[_T]:
        """Returns the prompt to serve. Started ones must be listed first, the oldest leading."""
        if len(prompts) == 1:
            return prompts[0]
        first = min(prompts, key=self._turn_of)
        rivals = [each for each in prompts if _is_rival(each, first)]
        oldest = rivals[0]
        is_owed = self._account(oldest.tenant, oldest.weight).owed_to_oldest >= self._lump_tokens
        if self._is_strict or (oldest.is_started and is_owed):
            return oldest
        return min(rivals, key=lambda prompt: prompt.num_left)

    def charge(self, prompt: Prompt[_T], num_tokens: int, prompts: Sequence[Prompt[_T]]) -> None:
        """Counts a chunk of a prompt that was picked from `prompts`."""
        account = self._account(prompt.tenant, prompt.weight)
        self._level = max(self._level, account.served)
        account.served += num_tokens / prompt.weight
        for oldest in prompts:
            if oldest.is_started and _is_rival(oldest, prompt):
                if oldest is not prompt:
                    account.owed_to_oldest += num_tokens * OLDEST_SHARE / (1 - OLDEST_SHARE)
                elif account.owed_to_oldest >= self._lump_tokens:
                    account.owed_to_oldest -= num_tokens
                else:  # What it gets while nobody else asks is not held against it later.
                    account.owed_to_oldest = max(0.0, account.owed_to_oldest - num_tokens)
                return

    def charge_decodes(self, tenant: int, weight: float, num_tokens: int) -> None:
        """Counts a tenant's generated tokens. They never wait, so its prompts pay for them."""
        account = self._account(tenant, weight)
        most = self._level + self._burst_tokens / weight
        account.served = min(account.served + num_tokens / weight, most)

    def _turn_of(self, prompt: Prompt[_T]) -> tuple[Priority, float]:
        return prompt.priority, self._account(prompt.tenant, prompt.weight).served

    def _account(self, tenant: int, weight: float) -> _Account:
        """Returns a tenant's account. A share that it left unused lapses, but for one burst."""
        least = self._level - self._burst_tokens / weight
        account = self._accounts.get(tenant)
        if account is None:
            if len(self._accounts) == _MAX_ACCOUNTS:
                del self._accounts[next(iter(self._accounts))]
            account = self._accounts[tenant] = _Account(least)
        elif account.served < least:
            account.served = least
        return account


def _is_rival(first: Prompt[_T], second: Prompt[_T]) -> bool:
    return first.tenant == second.tenant and first.priority == second.priority
