"""Made-up requests for the table of timelines."""

from warmfleet.core.ownership import Owner
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.placement import Attempt, PlacementReason
from warmfleet.wire.timeline import EndedRequest, Marks


def plain_marks(ttft_s=0.5):
    """A request that arrives at 100, waits for its worker, pulls a prefix, and decodes for 2 s."""
    return Marks(
        arrived_s=100.0,
        tokenizing_s=100.01,
        tokenized_s=100.03,
        started_s=100.0 + ttft_s,
        first_token_s=100.0 + ttft_s,
        ended_s=102.0 + ttft_s,
        queued_s=0.1,
        fetch_s={"peer": 0.05},
        attempts=(Attempt(1, PlacementReason.PULL, asked_s=100.03, sent_s=100.04),),
    )


def ended_request(request_id="r", tenant="search", salt="", ttft_s=0.5, **changes):
    fields = {
        "request_id": request_id,
        "model": "tiny",
        "tenant": tenant,
        "owner": Owner.of(tenant, salt),
        "outcome": "completed",
        "arrived_unix_s": 1_000_000.0,
        "prompt_tokens": 100,
        "generated_tokens": 7,
        "cache_report": CacheReport(hit_peer=64, miss_new=36),
        "marks": plain_marks(ttft_s),
    }
    return EndedRequest(**fields | changes)
