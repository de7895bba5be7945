"""`warmfleet batch`: runs a file of requests."""

import signal
from typing import Annotated

import typer

from warmfleet.batch.options import BatchOptions
from warmfleet.cli.options import with_options
from warmfleet.core.logs import configure_logs


@with_options(BatchOptions)
def batch(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="Requests as JSON Lines: a path or a URL.")
    ],
    destination: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="Where the answers go: a path or a URL.")
    ],
    options: BatchOptions,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and forecast its reuse; run nothing.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Drop what OUTPUT holds, and start afresh.")
    ] = False,
) -> None:
    """Run a file of requests. Running the same command again finishes what is left."""
    from warmfleet.batch.job import check_job, run_job

    # At the default level, every line of the file would get a line in the log.
    configure_logs(options.log_level if "log_level" in options.model_fields_set else "warning")
    if dry_run:
        check_job(source, destination, options)
        return
    # `ray job stop` sends SIGTERM, which should unwind the job as Ctrl-C does.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        run_job(source, destination, options, overwrite)
    except KeyboardInterrupt:
        typer.echo("Stopped. What is finished is kept, and the next run does the rest.", err=True)
        raise
