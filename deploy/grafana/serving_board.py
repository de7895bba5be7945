"""The serving dashboard: latency, throughput, queues and faults."""

from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.models import dashboard as model
from panels import dashboard, graph
from queries import NOW, increase, quantiles, rate, series, shared, total


def serving() -> model.Dashboard:
    def latency(title: str, text: str, name: str) -> timeseries.Panel:
        return graph(title, text, "s", quantiles(rate(f"{name}_seconds_bucket")))

    def each_worker(query: str) -> dict[str, str]:
        return {"worker {{worker}}": shared(query, "worker")}

    def sequences(state: str) -> dict[str, str]:
        return each_worker(series("worker_sequences", f'state="{state}"'))

    return dashboard(
        "serving",
        {
            "Latency": [
                latency("Time to first token", "From arrival at a gateway.", "time_to_first_token"),
                latency("Time between tokens", "Within one choice.", "inter_token_latency"),
                latency("Whole request", "Of those that completed.", "e2e_request_latency"),
            ],
            "Throughput": [
                graph(
                    "Requests",
                    "Requests a second, by how they ended.",
                    "reqps",
                    {"{{outcome}}": total(rate("requests_total"), "outcome")},
                    stack=True,
                ),
                graph(
                    "Generated tokens",
                    "Tokens a second.",
                    "short",
                    {"generated": total(rate("generated_tokens_total"))},
                ),
                graph(
                    "Prompt tokens",
                    "Tokens a second. The gap between the lines is the cache's work.",
                    "short",
                    {
                        "received": total(rate("prompt_tokens_total")),
                        "computed": total(
                            shared(rate("worker_computed_prompt_tokens_total"), "worker")
                        ),
                    },
                ),
                graph(
                    "Drafted tokens",
                    "Guessed tokens a second. Each accepted one saves its sequence a step.",
                    "short",
                    {
                        outcome: total(
                            shared(
                                rate("worker_drafted_tokens_total", f'outcome="{outcome}"'),
                                "worker",
                            )
                        )
                        for outcome in ("accepted", "rejected")
                    },
                ),
            ],
            "Queues": [
                graph("Waiting sequences", "Each worker's queue.", "short", sequences("waiting")),
                graph("Running sequences", "Each worker's batch.", "short", sequences("running")),
                latency("Time in the queue", "Until a worker begins.", "request_queue_time"),
                graph(
                    "Prompt tokens to compute",
                    "The prefill that each worker has ahead of it.",
                    "short",
                    each_worker(series("worker_queued_tokens")),
                ),
                graph(
                    "Preemptions",
                    "Sequences a second that were set back for want of blocks.",
                    "short",
                    each_worker(rate("worker_preemptions_total")),
                ),
                latency("Placement time", "A gateway's round trip to the controller.", "placement"),
            ],
            "Faults": [
                graph(
                    "Workers",
                    "Draining workers count as up.",
                    "short",
                    {
                        "up": total(shared(series("worker_up"), "worker")),
                        "wanted": shared(series("wanted_workers")),
                    },
                ),
                graph(
                    "Restarts and failovers",
                    "A failover moves one request to another worker.",
                    "short",
                    {
                        "workers": total(
                            shared(increase("worker_restarts_total", window=NOW), "worker")
                        ),
                        "controller": shared(increase("controller_restarts_total", window=NOW)),
                        "failovers": total(increase("failovers_total", window=NOW)),
                    },
                ),
                graph(
                    "Refusals",
                    "Requests a second that were turned away.",
                    "reqps",
                    {"{{reason}}": total(rate("refusals_total"), "reason")},
                ),
                graph(
                    "Index size",
                    "One entry for each block, worker and tier.",
                    "short",
                    {"entries": shared(series("index_entries"))},
                ),
                graph(
                    "Index lag",
                    "How old the workers' news is when the controller applies it.",
                    "s",
                    {"lag": shared(series("index_lag_seconds"))},
                ),
                graph(
                    "Index repairs",
                    "gap: a report was missing. drift: the index differed from a worker's pool.",
                    "short",
                    {"{{cause}}": shared(increase("index_repairs_total", window=NOW), "cause")},
                ),
            ],
        },
    )
