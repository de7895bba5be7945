"""Draws a sweep. Importing it needs matplotlib, which the `plot` extra installs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from warmfleet.core.errors import ConfigError
from warmfleet.simulator.sweep import Point

_COLOURS = ("#d9480f", "#1971c2", "#495057")
_FAINT = "#868e96"


def save_plot(points: Sequence[Point], block_size: int, title: str, path: Path) -> None:
    """Writes a figure of each policy's hit rate and time to first token against the pool's size."""
    figure = Figure(figsize=(10, 4.2), dpi=150, layout="constrained")
    hits, latency = figure.subplots(1, 2)
    sizes = [point.num_blocks for point in points]
    bounds = [point.clairvoyant_hit_rate for point in points]
    hits.plot(sizes, bounds, "--", color=_FAINT, label="clairvoyant bound")
    runs_by_policy = zip(*(point.runs for point in points), strict=True)
    for number, runs in enumerate(runs_by_policy):
        # Where lines coincide, that of the earlier policy is on top.
        style: dict[str, Any] = {"color": _COLOURS[number], "ms": 4, "zorder": 9 - number}
        label = runs[0].policy
        hits.plot(sizes, [run.outcome.hit_rate for run in runs], "o-", label=label, **style)
        latency.plot(sizes, [run.outcome.mean_ttft_s for run in runs], "o-", label=label, **style)
    _style(hits, "Prompt tokens reused", sizes, block_size)
    _style(latency, "Mean time to first token, in seconds", sizes, block_size)
    hits.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*hits.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.legends[0].set_frame_on(False)
    figure.suptitle(title, parse_math=False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"Cannot write the plot {path}: {error.strerror}.") from None


def _style(axes: Axes, title: str, sizes: list[int], block_size: int) -> None:
    """Titles one panel, and gives it a logarithmic axis with a tick at each pool size."""
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_xlabel(f"blocks of {block_size:,} tokens in each worker")
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.grid(axis="y", color="#e9ecef")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_FAINT)
