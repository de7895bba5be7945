"""Answers the console's two questions that take judgement: is the fleet well, and what to fix."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from warmfleet.cache.scales import SCALES
from warmfleet.wire.advice import Cause, MissCause, PromptPart
from warmfleet.wire.cache_report import CacheReport
from warmfleet.wire.status import FleetStatus, IndexStats
from warmfleet.wire.timeline import Traffic, loss_key

MAX_FIXES = 5

_MIN_FIX_SHARE = 0.001  # of prompt tokens
_MAX_FAILED_SHARE = 0.01  # of requests, in a fleet that is well
_MAX_NAMED_WORKERS = 3
_MIN_CURVE_GAIN = 0.01

# For each outcome that can be helped, a title and a remedy. Backticks mark code.
_OUTCOME_FIXES = {
    "miss_evicted": (
        "Prefixes are evicted before they return",
        "Add cache with `--host-cache-gb`, `--disk-cache-dir` or more workers, or pin what "
        "matters most.",
    ),
    "miss_elsewhere": (
        "Prefixes on another worker are computed again",
        "Their worker was too busy, or a pull failed. Look at the workers' queues and at "
        "`--routing`.",
    ),
    "miss_state": (
        "Prefixes have no state to go on from",
        "End shared text at the same token in every prompt, or give the workers more memory.",
    ),
    "miss_tail": (
        "Prompts end within a block",
        "Only whole blocks are reused. If prompts are short, use a smaller `--block-size`.",
    ),
    "miss_bypassed": (
        "Prompts bypass the cache",
        "Turn prefix caching on, or ask for log-probabilities only of the answer.",
    ),
}
_CAUSE_TITLES: dict[Cause, str] = {
    "changed": "Text changes in {}",
    "reordered": "The order changes in {}",
    "inserted": "Text is inserted in {}",
    "removed": "Text is removed from {}",
    "key_order": "JSON is written differently in {}",
    "reasoning": "Reasoning is dropped from {}",
    "answer": "Answers come back rewritten in {}",
    "rendering": "The template varies in {}",
    "suspected": "A value may vary in {}",
}
_PART_NAMES: dict[PromptPart, str] = {
    "messages[0]": "the first message",
    "messages": "later messages",
    "tools": "the tools",
    "documents": "the documents",
    "prompt": "the prompt",
}


@dataclass(frozen=True, slots=True)
class Health:
    """Says whether a model is being served well, and if not, why."""

    level: Literal["well", "degraded", "down"]
    notes: Sequence[str] = ()  # sentences


@dataclass(frozen=True, slots=True)
class Fix:
    """Names one cause of misses, with what to do about it."""

    title: str
    remedy: str
    share: float  # of all prompt tokens: the most that the hit rate can gain
    tenant: str = ""  # whose prompt lost most


@dataclass(frozen=True, slots=True)
class CurvePoint:
    """Gives the hit rate of an LRU cache that is `scale` times the fleet's."""

    scale: float
    hit_rate: float


def judge_health(status: FleetStatus, recent: Traffic | None) -> Health:
    """Judges a fleet by its processes and its `recent` requests, which are None with no store."""
    notes = []
    serving = [worker for worker in status.workers if worker.state in ("ready", "draining")]
    away = [worker for worker in status.workers if worker.state not in ("ready", "draining")]
    has_controller = status.controller.state == "ready"
    if not has_controller:
        # A new controller has not heard from the workers yet, though they go on serving.
        notes.append(f"The controller is {status.controller.state}; placement ignores the cache.")
    else:
        notes += [f"Worker {worker.id} is {worker.state}." for worker in away[:_MAX_NAMED_WORKERS]]
        if len(away) > _MAX_NAMED_WORKERS:
            notes.append(f"{len(away) - _MAX_NAMED_WORKERS} more are not ready.")
    if recent is None:
        notes.append("The store does not answer, so recent requests are unknown.")
    elif recent.failed > _MAX_FAILED_SHARE * recent.requests:
        notes.append(f"{recent.failed:,} of {recent.requests:,} requests failed or timed out.")
    if recent is not None and recent.overloaded > _MAX_FAILED_SHARE * recent.requests:
        notes.append(f"A full queue turned {recent.overloaded:,} requests away.")
    if has_controller and not serving:
        return Health("down", notes or ["The fleet has no worker."])
    return Health("degraded" if notes else "well", notes)


def capacity_curve(index: IndexStats) -> list[CurvePoint]:
    """Returns the points of the capacity curve, or none before the first prompt."""
    if not index.curve_prompt_tokens:
        return []
    hits = zip(SCALES, index.curve_hit_tokens, strict=False)
    return [CurvePoint(scale, min(count / index.curve_prompt_tokens, 1.0)) for scale, count in hits]


def rank_fixes(
    report: CacheReport,
    lost_tokens: Mapping[str, int],
    causes: Sequence[MissCause],
    curve: Sequence[CurvePoint],
) -> list[Fix]:
    """Ranks what would raise the hit rate, from one period's `report` and `lost_tokens`.

    Tokens that a change in the prompt cost are counted in the report as `miss_new`. The rest of
    `miss_new` is text that nobody had sent before, and nothing can be done about it.
    """
    counts = asdict(report)
    num_tokens = sum(counts.values())
    if not num_tokens:
        return []
    fixes = []
    for outcome, (title, remedy) in _OUTCOME_FIXES.items():
        hint = _curve_hint(curve) if outcome == "miss_evicted" else ""
        fixes.append(Fix(title, remedy + hint, counts[outcome] / num_tokens))
    for cause in causes:
        # Advice estimates its loss, and does so before the request has ended and been counted.
        num_lost = min(lost_tokens.get(loss_key(cause), 0), report.miss_new)
        title = _CAUSE_TITLES[cause.cause].format(_PART_NAMES[cause.part])
        fixes.append(Fix(title, cause.costliest.message, num_lost / num_tokens, cause.tenant))
    fixes.sort(key=lambda fix: fix.share, reverse=True)
    return [fix for fix in fixes[:MAX_FIXES] if fix.share >= _MIN_FIX_SHARE]


def _curve_hint(curve: Sequence[CurvePoint]) -> str:
    """Names the smallest size that gets nearly all of what the curve offers, if it offers any."""
    larger = [point for point in curve if point.scale >= 1]
    if not larger:
        return ""
    best = max(point.hit_rate for point in larger)
    enough = next(point for point in larger if point.hit_rate >= best - _MIN_CURVE_GAIN)
    if enough.scale == 1:
        return ""
    return f" The capacity curve reaches {enough.hit_rate:.0%} at {enough.scale:g} times the cache."
