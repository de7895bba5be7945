"""Declares the options of `warmfleet batch`."""

from pathlib import Path

from pydantic import SecretStr

from warmfleet.core.options import FleetOptions, PromptOptions, option


class BatchOptions(PromptOptions, FleetOptions):
    """Adds a job's own options to those of the workers that it may start."""

    address: str | None = option(
        None, "HOST:GRPC_PORT of a running fleet to use. Unset: the job starts its own workers."
    )
    api_key: SecretStr | None = option(None, "The key for the fleet at `--address`.")
    tls: bool = option(False, "Use TLS to `--address`.")
    tls_ca: Path | None = option(None, "A PEM file of the authority to trust; implies `--tls`.")
    max_tokens: int | None = option(None, "`max_tokens` for lines that do not set it.", ge=0)
    temperature: float | None = option(None, "`temperature` for lines that do not set it.", ge=0)
    max_errors: int | None = option(
        None, "Stop and fail once more lines than this have errors. Unset: no limit.", ge=0
    )
    max_concurrency: int | None = option(
        None, "Requests in flight. Unset: twice `--max-num-seqs` for each worker.", ge=1
    )
