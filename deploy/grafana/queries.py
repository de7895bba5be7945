"""PromQL that stays right with several gateways, several fleets and restarts.

Each gateway counts its own requests, so those series add up. Every gateway repeats the series of
workers and controller, so `shared` takes one copy before anything is added.
"""

NOW = "$__rate_interval"
SHOWN = "$__range"


def series(name: str, where: str = "") -> str:
    return f'warmfleet_{name}{{fleet="$fleet"{where and ", " + where}}}'


def rate(name: str, where: str = "") -> str:
    return f"rate({series(name, where)}[{NOW}])"


def increase(name: str, where: str = "", window: str = SHOWN) -> str:
    return f"increase({series(name, where)}[{window}])"


def total(query: str, by: str = "") -> str:
    return f"sum by ({by}) ({query})" if by else f"sum({query})"


def shared(query: str, labels: str = "") -> str:
    return f"max by ({labels}) ({query})" if labels else f"max({query})"


def share(parts: str, whole: str) -> str:
    return f"{parts} / on () group_left {whole}"


def quantile(level: float, buckets: str) -> str:
    return f"histogram_quantile({level}, {total(buckets, 'le')})"


def quantiles(buckets: str) -> dict[str, str]:
    return {f"p{level}": quantile(level / 100, buckets) for level in (50, 90, 99)}
