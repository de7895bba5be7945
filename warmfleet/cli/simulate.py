"""`warmfleet simulate`: replays a trace on a fleet that has no model."""

import importlib.util
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from warmfleet.cli.options import with_options
from warmfleet.core.errors import ConfigError
from warmfleet.simulator.options import SimulationOptions, Workload

if TYPE_CHECKING:
    from warmfleet.simulator.replay import Outcome
    from warmfleet.simulator.sweep import Point
    from warmfleet.simulator.trace import Trace

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_GENERATED_LOAD = 0.5  # of what the fleet could prefill with no cache


@with_options(SimulationOptions)
def simulate(
    options: SimulationOptions,
    trace: Annotated[
        Path | None, typer.Argument(help="A Mooncake trace, or one from `--record-trace`.")
    ] = None,
    workload: Annotated[
        Workload | None, typer.Option(help="What to generate in place of a trace. Unset: chat.")
    ] = None,
    speedup: Annotated[
        float, typer.Option(help="How many times as fast requests arrive.", min=1e-6, max=1e6)
    ] = 1.0,
    sweep: Annotated[
        str | None, typer.Option(help="Pool sizes to compare the policies at: 500,1000,2000.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the sweep in this .png, .svg or .pdf file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Replay a trace through the real cache and placement, to size a fleet before renting it."""
    from warmfleet.controller.scaling import SizeLimits
    from warmfleet.simulator.replay import replay
    from warmfleet.simulator.sizing import pool_blocks
    from warmfleet.simulator.sweep import sweep as run_sweep

    sizes = _parse_sizes(sweep) if sweep is not None else []
    if plot:
        _check_plot(plot)
    limits = SizeLimits.of(options)
    if limits.is_automatic:
        sizes_of_fleet = {"workers": limits.first, "max_workers": limits.most}
        options = options.model_copy(update=sizes_of_fleet)
    requests = _load_trace(trace, workload, speedup, options)
    num_blocks = pool_blocks(options, requests.block_size)
    options = options.model_copy(update={"num_blocks": num_blocks})
    if plot and not sizes:  # Draw from a quarter of the pool to four times the pool.
        sizes = sorted({max(1, num_blocks * quarters // 4) for quarters in (1, 2, 4, 8, 16)})
    if sizes:  # Refuse one that is too large before the others have taken their time.
        pool_blocks(options.model_copy(update={"num_blocks": sizes[-1]}), requests.block_size)
    with Console(stderr=True).status("Replaying"):
        outcome = replay(requests, options)
        points = list(run_sweep(requests, options, sizes)) if sizes else []

    name = trace.name if trace else f"generated {workload or 'chat'} traffic"
    if as_json:
        result = asdict(outcome) | {
            "workers": options.workers,
            "num_blocks": num_blocks,
            "block_size": requests.block_size,
            "sweep": [asdict(point) for point in points],
        }
        print(json.dumps(result, indent=2))
    else:
        _print_outcome(name, requests, options, outcome)
        _print_sweep(points)
    if plot:
        from warmfleet.simulator.plot import save_plot

        rate = f"{options.prefill_tokens_per_s:,g} prompt tokens/s"
        title = f"{name}, simulated on {options.workers} \N{MULTIPLICATION SIGN} {rate}"
        save_plot(points, requests.block_size, title, plot)


def _load_trace(
    path: Path | None, workload: Workload | None, speedup: float, options: SimulationOptions
) -> "Trace":
    """Reads the trace at `path`, or generates one that loads the fleet by a known share."""
    from warmfleet.simulator.trace import MOONCAKE_BLOCK_SIZE, read_trace
    from warmfleet.simulator.workloads import NUM_REQUESTS, generate

    if path and workload:
        raise ConfigError("Give a trace or --workload, not both.")
    if path:
        trace = read_trace(path, options.block_size, options.timestamp_unit)
        if trace.is_unit_assumed:
            print(
                f"{path.name} does not state the unit of its timestamps. Read as milliseconds, "
                f"they span {trace.duration_s:,g} s; --timestamp-unit s reads them as seconds.",
                file=sys.stderr,
            )
        return trace.sped_up(speedup)
    block_size = options.block_size or MOONCAKE_BLOCK_SIZE
    # Small blocks mean many hashes for each request, so there are fewer requests.
    trace = generate(workload or "chat", min(NUM_REQUESTS, 250 * block_size), block_size)
    tokens_per_s = _GENERATED_LOAD * options.workers * options.prefill_tokens_per_s
    return trace.sped_up(speedup * tokens_per_s * trace.duration_s / trace.num_prompt_tokens)


def _parse_sizes(text: str) -> list[int]:
    """Returns the pool sizes of `--sweep`, in rising order."""
    parts = [part.strip() for part in text.split(",")]
    # A leading zero is what "1,000" leaves.
    if not all(part.isdecimal() and len(part) < 12 and part[0] != "0" for part in parts):
        raise ConfigError("--sweep takes numbers of blocks with commas between: 500,1000,2000.")
    return sorted(set(map(int, parts)))


def _check_plot(path: Path) -> None:
    """Refuses a plot that could not be written, before the replay has taken its time."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ConfigError(f"--plot needs a file name that ends in {', '.join(_PLOT_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise ConfigError(f"Cannot write the plot {path}: its folder does not exist.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install 'warmfleet[plot]'.")


def _print_outcome(
    name: str, trace: "Trace", options: SimulationOptions, outcome: "Outcome"
) -> None:
    """Prints a line for each figure of a replay that its options make relevant."""
    rows = {
        "Trace": f"{name}: {outcome.num_requests:,} requests in {trace.duration_s:,.0f} s",
        "Fleet": f"{options.workers} x {options.num_blocks:,} blocks of {trace.block_size} tokens, "
        f"{options.routing}, {options.eviction}",
        "Hit rate": f"{outcome.hit_rate:.1%} of prompt tokens "
        f"({outcome.peer_hit_rate:.1%} pulled from peers)",
        "First token": f"mean {outcome.mean_ttft_s:.3f} s, median {outcome.p50_ttft_s:.3f} s, "
        f"99th percentile {outcome.p99_ttft_s:.3f} s",
        "Balance": f"the busiest worker computes {outcome.load_imbalance:.2f} times the mean",
        "Utilization": f"prefill takes {outcome.utilization:.0%} of the fleet's time",
    }
    if options.interference:
        rows["Token gap"] = f"99th percentile {outcome.p99_gap_s:.3f} s"
    if options.prefill_workers:
        rows["Split"] = (
            f"{outcome.split_rate:.1%} of requests went on from one of "
            f"{options.prefill_workers} prefill workers"
        )
    if options.max_workers:
        rows["Autoscaling"] = (
            f"{outcome.worker_hours:,.2f} worker-hours, and at most {outcome.peak_workers} workers"
        )
    if outcome.host_hit_rate or outcome.disk_hit_rate:
        rows["Tiers"] = (
            f"{outcome.host_hit_rate:.1%} of prompt tokens came from host memory, "
            f"and {outcome.disk_hit_rate:.1%} from disk"
        )
    if outcome.num_refused:
        rows["Refused"] = f"{outcome.num_refused:,} prompts that are larger than a pool"
    for label, text in rows.items():
        print(f"{label:<13}{text}")


def _print_sweep(points: list["Point"]) -> None:
    """Prints a table with a row for each pool size, and a column for each policy."""
    if not points:
        return
    table = Table(title="\nHit rate and mean time to first token", box=None, title_justify="left")
    for heading in "blocks", *(run.policy for run in points[0].runs), "clairvoyant":
        table.add_column(heading, justify="right")
    for point in points:
        cells = [f"{r.outcome.hit_rate:.1%} {r.outcome.mean_ttft_s:7.3f} s" for r in point.runs]
        mark = "*" if point.runs[0].outcome.num_refused else ""
        table.add_row(f"{mark}{point.num_blocks:,}", *cells, f"{point.clairvoyant_hit_rate:.1%}")
    Console().print(table)
    if points[0].runs[0].outcome.num_refused:
        print("* Some prompts are larger than such a pool. They are refused, and count as misses.")
