"""The tenants dashboard: what each tenant sends, what it gets, and what it holds."""

from grafana_foundation_sdk.models import dashboard as model
from panels import dashboard, graph
from queries import rate, series, shared, total

CHOSEN = 'tenant=~"$tenant"'


def tenants() -> model.Dashboard:
    def each(name: str, where: str = "", by: str = "tenant") -> str:
        return total(rate(f"tenant_{name}", f"{CHOSEN}, {where}" if where else CHOSEN), by)

    def first_token(level: float) -> dict[str, str]:
        buckets = each("time_to_first_token_seconds_bucket", by="tenant, le")
        return {"{{tenant}}": f"histogram_quantile({level}, {buckets})"}

    def blocks(tier: str) -> dict[str, str]:
        return {"{{tenant}}": shared(series("tenant_blocks", f'{CHOSEN}, tier="{tier}"'), "tenant")}

    tokens = "prompt_tokens_total"
    hits = each(tokens, 'outcome=~"hit_.*"')
    return dashboard(
        "tenants",
        {
            "What each tenant gets": [
                graph(
                    "Hit rate by tenant",
                    "Of the requests that have ended.",
                    "percentunit",
                    {"{{tenant}}": f"{hits} / {each(tokens)}"},
                ),
                graph("First token by tenant, median", "From arrival.", "s", first_token(0.5)),
                graph("First token by tenant, p90", "From arrival.", "s", first_token(0.9)),
            ],
            "What each tenant uses": [
                graph(
                    "Requests by tenant",
                    "Admitted requests a second.",
                    "reqps",
                    {"{{tenant}}": each("requests_total")},
                    stack=True,
                ),
                graph(
                    "Computed prompt tokens by tenant",
                    "Misses a second. These, and not hits, take a worker's time.",
                    "short",
                    {"{{tenant}}": each(tokens, 'outcome=~"miss_.*"')},
                    stack=True,
                ),
                graph(
                    "Generated tokens by tenant",
                    "Tokens a second.",
                    "short",
                    {"{{tenant}}": each("generated_tokens_total")},
                    stack=True,
                ),
                graph(
                    "Refusals by tenant",
                    "Requests a second that met the tenant's rate or a full queue.",
                    "reqps",
                    {"{{tenant}}": each("refusals_total", 'reason=~"rate_limited|overloaded"')},
                ),
                graph(
                    "Device blocks by tenant",
                    "Running and cached, on all workers.",
                    "short",
                    blocks("device"),
                    stack=True,
                ),
                graph(
                    "Host blocks by tenant",
                    "None without --host-cache-gb.",
                    "short",
                    blocks("host"),
                    stack=True,
                ),
            ],
        },
        chooses_tenants=True,
    )
