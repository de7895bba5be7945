"""The cache dashboard: the hit rate, and why it is what it is."""

from grafana_foundation_sdk.models import dashboard as model
from panels import bars, dashboard, figure, graph
from queries import increase, quantiles, rate, series, share, shared, total

HITS = 'outcome=~"hit_.*"'


def cache() -> model.Dashboard:
    tokens, by_worker = "prompt_tokens_total", "worker_prompt_tokens_total"
    curve_hits, curve_tokens = "capacity_hit_tokens_total", "capacity_prompt_tokens_total"
    misses = 'outcome=~"miss_.*"'
    worker_hits = total(shared(rate(by_worker, HITS), "worker, outcome"), "worker")
    worker_tokens = total(shared(rate(by_worker), "worker, outcome"), "worker")

    def outcomes(where: str) -> dict[str, str]:
        return {"{{outcome}}": share(total(rate(tokens, where), "outcome"), total(rate(tokens)))}

    def blocks(tier: str) -> dict[str, str]:
        each = shared(series("worker_blocks", f'tier="{tier}"'), "worker, state")
        return {"{{state}}": total(each, "state")}

    def device_blocks(where: str = "") -> str:
        each = series("worker_blocks", 'tier="device"' + where)
        return total(shared(each, "worker, state"), "worker")

    def disk(name: str) -> dict[str, str]:
        each = shared(rate(f"worker_disk_{name}_total"), "worker, operation")
        return {"{{operation}}": total(each, "operation")}

    def of_workers(name: str) -> str:
        return total(shared(rate(name), "worker"))

    lost = "advice_lost_tokens_total"
    in_use = device_blocks(', state="running"')
    return dashboard(
        "cache",
        {
            "Hit rate": [
                figure(
                    "Hit rate",
                    "Reused prompt tokens over all prompt tokens, in the time shown.",
                    "percentunit",
                    f"{total(increase(tokens, HITS))} / {total(increase(tokens))}",
                    span=5,
                    height=8,
                ),
                graph(
                    "Hits by source",
                    "The stack's height is the hit rate.",
                    "percentunit",
                    outcomes(HITS),
                    span=14,
                    stack=True,
                ),
                figure(
                    "Prefill time saved",
                    "Estimated from each worker's measured prefill rate, in the time shown.",
                    "s",
                    total(increase("prefill_saved_seconds_total")),
                    span=5,
                    height=8,
                ),
            ],
            "Why it misses, and what more memory would do": [
                graph(
                    "Misses by cause",
                    "miss_evicted: more memory helps. miss_elsewhere: another worker had it. "
                    "miss_new: a new prefix, or a changed one. miss_tail: the last, partial block. "
                    "miss_bypassed: the cache was not asked. "
                    "miss_state: no recurrent state or window to go on from.",
                    "percentunit",
                    outcomes(misses),
                    stack=True,
                ),
                bars(
                    "Capacity curve",
                    "The hit rate that the traffic of the time shown would reach in one LRU cache "
                    "of this many times the fleet's size. If the bars are level, buy no memory.",
                    {
                        "{{scale}}x the cache": share(
                            shared(increase(curve_hits), "scale"), shared(increase(curve_tokens))
                        )
                    },
                ),
                graph(
                    "Capacity curve over time",
                    "The same estimate, moment by moment.",
                    "percentunit",
                    {
                        "{{scale}}x": share(
                            shared(rate(curve_hits), "scale"), shared(rate(curve_tokens))
                        )
                    },
                ),
            ],
            "What to change in the prompts": [
                bars(
                    "Tokens lost to changes",
                    "Prompt tokens that were seen before but came after a change, in the time "
                    "shown. `warmfleet status` says what to do about each cause.",
                    {
                        "{{part}} {{cause}}": (
                            f"sort_desc({shared(increase(lost), 'cause, part')} > 0)"
                        )
                    },
                    "short",
                ),
                graph(
                    "Tokens lost to changes over time",
                    "As a share of all prompt tokens: what the hit rate stands to gain.",
                    "percentunit",
                    {
                        "{{part}} {{cause}}": share(
                            f"({shared(rate(lost), 'cause, part')} > 0)", total(rate(tokens))
                        )
                    },
                    stack=True,
                ),
                graph(
                    "Prompts with advice",
                    "Prompts a second that lost reuse to a change.",
                    "short",
                    {"prompts": total(shared(rate("advice_requests_total"), "cause, part"))},
                ),
            ],
            "Tiers": [
                graph("Device blocks", "Of all workers.", "short", blocks("device"), 6, True),
                graph(
                    "Host blocks", "None without --host-cache-gb.", "short", blocks("host"), 6, True
                ),
                graph(
                    "Evictions",
                    "Blocks a second.",
                    "short",
                    {
                        "{{tier}}": total(
                            shared(rate("worker_evictions_total"), "worker, tier"), "tier"
                        )
                    },
                    span=6,
                ),
                graph(
                    "Age of evicted blocks",
                    "Time since last use. Prefixes that return later than this will miss.",
                    "s",
                    quantiles(shared(rate("worker_eviction_age_seconds_bucket"), "worker, le")),
                    span=6,
                ),
                graph(
                    "Disk used",
                    "Of the directory that all workers share. Nothing without --disk-cache-dir.",
                    "bytes",
                    {"used": shared(series("worker_disk_used_bytes"))},
                    span=6,
                ),
                graph("Disk blocks", "Copied a second.", "short", disk("blocks"), span=6),
                graph(
                    "Disk failures",
                    "Reads and writes a second that fell short. Each costs only a recomputation.",
                    "short",
                    disk("failures"),
                    span=6,
                ),
                graph(
                    "Blocks handed over",
                    "Blocks a second that workers took from a leaving peer.",
                    "short",
                    {"adopted": of_workers("worker_adopted_blocks_total")},
                    span=6,
                ),
            ],
            "Work done ahead of requests": [
                graph(
                    "Prefetched blocks",
                    "Blocks a second that were brought up for a session that was due, and those "
                    "of them that a request then reused.",
                    "short",
                    {
                        "prefetched": of_workers("worker_prefetched_blocks_total"),
                        "reused": of_workers("worker_prefetch_hit_blocks_total"),
                    },
                ),
                graph(
                    "Tokens prepared for next turns",
                    "Tokens a second, computed in idle time. The hit rate counts them once reused.",
                    "short",
                    {"prepared": of_workers("worker_prepared_tokens_total")},
                ),
                graph(
                    "Dropped preparations",
                    "Next turns a second that were not prepared, because requests came first.",
                    "short",
                    {"dropped": of_workers("worker_dropped_preparations_total")},
                ),
            ],
            "Each worker": [
                graph(
                    "Hit rate by worker",
                    "As the worker counts it: a request that failed over counts on each.",
                    "percentunit",
                    {"worker {{worker}}": f"{worker_hits} / {worker_tokens}"},
                    span=6,
                ),
                graph(
                    "Prompt tokens by worker",
                    "Tokens a second, reused or not.",
                    "short",
                    {"worker {{worker}}": worker_tokens},
                    span=6,
                ),
                graph(
                    "Pool held by running requests",
                    "What is left can keep prefixes. Near 100%, sequences are preempted.",
                    "percentunit",
                    {"worker {{worker}}": f"{in_use} / {device_blocks()}"},
                    span=6,
                ),
                graph(
                    "Pulls from peers",
                    "Attempts a second.",
                    "short",
                    {
                        "worker {{worker}}": shared(rate("worker_pulls_total"), "worker"),
                        "failed": total(shared(rate("worker_failed_pulls_total"), "worker")),
                    },
                    span=6,
                ),
            ],
        },
    )
