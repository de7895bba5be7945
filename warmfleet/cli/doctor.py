"""`warmfleet doctor`: checks that this machine can serve a model."""

from importlib.metadata import version
from typing import Annotated

import typer

from warmfleet.cli.options import with_options
from warmfleet.core.errors import ModelError
from warmfleet.core.options import EngineOptions

_VERDICTS = {True: "ok", False: "FAILED", None: "skipped"}


@with_options(EngineOptions)
def doctor(
    options: EngineOptions,
    model: Annotated[str | None, typer.Argument(help="A name on the hub, or a folder.")] = None,
) -> None:
    """Check this machine: its devices, the back end against a reference, and the memory plan."""
    from warmfleet.workers.gpu.driver import count_gpus
    from warmfleet.workers.runner.machine import host_memory, usable_cores
    from warmfleet.workers.runner.memory import size_text
    from warmfleet.workers.start.diagnosis import diagnose

    memory = host_memory()
    _section("Machine")
    _row("cores", usable_cores())
    _row("memory", f"{size_text(memory.available)} available of {size_text(memory.total)}")
    _row("CUDA devices", count_gpus(options.device))
    _row("torch", version("torch"))

    started = diagnose(options)
    info = started.runner.info
    needs = started.memory
    _section("Worker")
    _row("model", options.model)
    _row("fingerprint", info.spec.model_fingerprint)
    _row("runs on", info.description)
    _row("ranks", info.spec.tensor_parallel_size)
    _row("longest sequence", f"{info.spec.max_model_len:,} tokens")
    _row("step budget", f"{info.max_num_batched_tokens:,} tokens")

    _section("Memory of each rank")
    _row("weights", size_text(needs.weight_bytes))
    _row("working memory", size_text(needs.working_bytes))
    _row(
        "KV pool",
        f"{size_text(info.num_blocks * info.block_bytes)}: {info.num_blocks:,} blocks, "
        f"{info.num_blocks * info.spec.block_size:,} tokens",
    )
    if options.host_cache_gb:
        _row("host cache", size_text(options.host_cache_gb * 2**30 / options.tensor_parallel_size))

    _section("Against the reference")
    for check in started.checks:
        _row(check.name, f"{_VERDICTS[check.passed]}: {check.detail}")
    failed = [check.name for check in started.checks if check.passed is False]
    if failed:
        raise ModelError(f"These checks failed on this machine: {', '.join(failed)}.")


def _section(title: str) -> None:
    typer.secho(title, bold=True)


def _row(name: str, value: object) -> None:
    typer.echo(f"  {name:<20} {value}")
