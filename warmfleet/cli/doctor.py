"""`warmfleet doctor`: checks that this machine can serve a model, or plans for other GPUs."""

from importlib.metadata import version
from typing import Annotated

import typer

from warmfleet.cli.options import with_options
from warmfleet.core.errors import ModelError
from warmfleet.core.options import DoctorOptions
from warmfleet.workers.runner.memory import size_text

_VERDICTS = {True: "ok", False: "FAILED", None: "skipped"}


@with_options(DoctorOptions)
def doctor(
    options: DoctorOptions,
    model: Annotated[str | None, typer.Argument(help="A name on the hub, or a folder.")] = None,
) -> None:
    """Check this machine: its devices, the back end against a reference, and the memory plan."""
    if options.gpu_memory_gb is None:
        _check_this_machine(options)
    else:
        _plan_for_gpus(options, int(options.gpu_memory_gb * 2**30))


def _plan_for_gpus(options: DoctorOptions, gpu_bytes: int) -> None:
    """Prints how each GPU's memory would be spent, as far as the model's config tells."""
    from warmfleet.models import checkpoint_of
    from warmfleet.models.heads.choice import planned_head
    from warmfleet.models.shard import check_expert_parallel
    from warmfleet.models.sizes import WORKING_BYTES, estimate_rank
    from warmfleet.workers.runner.startup import DEFAULT_BLOCK_SIZE
    from warmfleet.workers.start.build import check_model

    checkpoint = checkpoint_of(options)
    if checkpoint.pooling and checkpoint.pooling.is_encoder:
        raise ModelError("An encoder has no KV pool to plan for.")
    max_model_len = check_model(options, checkpoint)
    num_ranks = options.tensor_parallel_size
    num_expert_holders = options.workers if options.enable_expert_parallel else 1
    if num_expert_holders > 1:
        check_expert_parallel(checkpoint.config, num_expert_holders, num_ranks)
    block_size = options.block_size or DEFAULT_BLOCK_SIZE
    head = planned_head(options, checkpoint)
    rank = estimate_rank(
        checkpoint.config, num_ranks, block_size, options.kv_cache_dtype, num_expert_holders, head
    )
    budget = int(gpu_bytes * options.gpu_memory_utilization)
    num_blocks = rank.blocks_that_fit(budget)
    longest = rank.layout.groups.capacity(num_blocks - 1, block_size, max_model_len)

    _section(f"Estimate for each of {options.workers * num_ranks} GPUs")
    _row("model", options.model)
    _row("prediction head", "counted below" if head else "none")
    _row("may use", f"{size_text(budget)} of {size_text(gpu_bytes)}")
    _row("weights", size_text(rank.weight_bytes))
    _row("working memory", size_text(WORKING_BYTES))
    if not longest:
        raise ModelError("No KV pool fits beside these; plan for more GPUs.")
    _pool_row(num_blocks, rank.layout.block_bytes, block_size)
    _row("longest sequence", f"{longest:,} tokens")
    _row("the fleet caches", f"{options.workers * num_blocks * block_size:,} tokens")


def _check_this_machine(options: DoctorOptions) -> None:
    """Starts a worker, and prints what it found."""
    from warmfleet.workers.gpu.driver import count_gpus
    from warmfleet.workers.runner.machine import host_memory, usable_cores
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
    if info.spec.groups.entries:
        _pool_row(info.num_blocks, info.block_bytes, info.spec.block_size)
    if options.host_cache_gb:
        _row("host cache", size_text(options.host_cache_gb * 2**30 / options.tensor_parallel_size))

    _section("Against the reference")
    for check in started.checks:
        _row(check.name, f"{_VERDICTS[check.passed]}: {check.detail}")
    failed = [check.name for check in started.checks if check.passed is False]
    if failed:
        raise ModelError(f"These checks failed on this machine: {', '.join(failed)}.")


def _pool_row(num_blocks: int, block_bytes: int, block_size: int) -> None:
    size = size_text(num_blocks * block_bytes)
    _row("KV pool", f"{size}: {num_blocks:,} blocks, {num_blocks * block_size:,} tokens")


def _section(title: str) -> None:
    typer.secho(title, bold=True)


def _row(name: str, value: object) -> None:
    typer.echo(f"  {name:<20} {value}")
