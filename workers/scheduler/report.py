"""Turns what a prompt reused into its cache report."""

import operator
from dataclasses import dataclass, fields

from warmfleet.messages.cache_report import CacheReport
from warmfleet.messages.placement import CacheHint

_counts_of = operator.attrgetter(*(each.name for each in fields(CacheReport)))


def add_reports(first: CacheReport, second: CacheReport) -> CacheReport:
    return CacheReport(*map(operator.add, _counts_of(first), _counts_of(second)))


@dataclass(slots=True)
class Reuse:
    """Leading tokens that a prompt did not compute: local ones, then the host's, then a peer's."""

    local: int
    num_blocks_seen: int  # leading blocks that this worker holds, or remembers
    host: int = 0
    peer: int = 0

    def report(self, num_tokens: int, hint: CacheHint, block_size: int) -> CacheReport:
        # A resumed sequence also reuses what it generated, which is no part of the prompt.
        local = min(self.local, num_tokens)
        host = min(self.host, num_tokens - local)
        peer = min(self.peer, num_tokens - local - host)
        hit = local + host + peer
        # The last token has to run, for its logits.
        reusable = max(hit, (num_tokens - 1) // block_size * block_size)
        elsewhere = min(max(hit, hint.num_blocks_elsewhere * block_size), reusable)
        num_blocks_seen = max(self.num_blocks_seen, hint.num_blocks_seen)
        seen = min(max(elsewhere, num_blocks_seen * block_size), reusable)
        return CacheReport(
            hit_local=local,
            hit_peer=peer,
            hit_host=host,
            miss_elsewhere=elsewhere - hit,
            miss_evicted=seen - elsewhere,
            miss_new=reusable - seen,
            miss_tail=num_tokens - reusable,
        )
