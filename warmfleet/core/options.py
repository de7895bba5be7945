"""Every option, declared once. Its flag, variable, config key and line in the docs follow."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError

from warmfleet.core.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_WORKERS = 1024

Eviction = Literal["adaptive", "lru"]
Routing = Literal["cache-aware", "round-robin", "least-loaded"]


def option(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default=default, description=description, **bounds)


class Options(BaseModel):
    """A frozen group of options that refuses unknown names."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Validates `values`, and names the first wrong one in a `ConfigError`."""
        try:
            options = cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else "options"
            if first["type"] == "extra_forbidden":
                close = difflib.get_close_matches(name, cls.model_fields, n=1)
                hint = f"; did you mean {close[0]!r}?" if close else "."
                raise ConfigError(f"There is no option {name!r}{hint}") from None
            raise ConfigError(f"Option {name}: {first['msg'].lower()}.") from None
        for name in cls.key_names():
            value = getattr(options, name)
            keys = value if isinstance(value, list) else [value]
            if any(key is not None and not key.get_secret_value().strip() for key in keys):
                raise ConfigError(f"Option {name} is set, but a key is missing from it.")
        return options

    @classmethod
    def key_names(cls) -> list[str]:
        """The options that hold keys. One that is set but empty must never count as unset."""
        kinds = (list[SecretStr], SecretStr | None)
        return [name for name, field in cls.model_fields.items() if field.annotation in kinds]

    @classmethod
    def part_of(cls, options: "Options") -> Self:
        """This group's options, taken from a larger group."""
        return cls.parse({name: getattr(options, name) for name in cls.model_fields})


class EngineOptions(Options):
    """What one worker needs."""

    model: str = option(DEFAULT_MODEL, "A model's name on the hub, or a folder.", min_length=1)
    revision: str | None = option(None, "The model's branch, tag or commit on the hub.")
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Where the model runs.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "Type of activations and of the KV cache; `auto` picks by the device."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = option(
        "auto", "Type of cached keys and values: `--dtype`, or 8 bits for a larger pool."
    )
    model_impl: Literal["auto", "warmfleet", "transformers"] = option(
        "auto", "Whose code runs the model; `auto` takes ours where the family has a file."
    )
    tensor_parallel_size: int = option(1, "Ranks that share one worker's model.", ge=1, le=64)
    block_size: int | None = option(None, "Tokens in a KV block. Unset: 16.", ge=1)
    num_blocks: int | None = option(
        None, "KV blocks in each worker's pool. Unset: sized from free memory.", ge=1, lt=2**31
    )
    gpu_memory_utilization: float = option(
        0.9, "Share of a GPU's memory for weights, activations and the pool.", gt=0, le=1
    )
    max_num_seqs: int = option(256, "Sequences that a worker runs at once.", ge=1, le=16384)
    max_num_batched_tokens: int | None = option(
        None, "Tokens in one model step. Unset: chosen for the device.", ge=1, le=2**20
    )
    max_model_len: int | None = option(
        None, "Most tokens in prompt and output together. Unset: the model's own limit.", ge=2
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV blocks of shared prefixes.")
    eviction: Eviction = option("adaptive", "Which cached block makes room for a new one.")
    host_cache_gb: float = option(
        0.0, "GiB of host memory that each worker keeps evicted blocks in.", ge=0
    )
    enforce_eager: bool = option(False, "Do not use CUDA graphs.")


class LogOptions(Options):
    log_level: Literal["debug", "info", "warning", "error"] = option("info", "What gets logged.")


class ClusterOptions(Options):
    ray_address: str | None = option(
        None, "A Ray cluster to join. Unset: `RAY_ADDRESS`, else an embedded one."
    )


class NamedFleetOptions(ClusterOptions):
    name: str = option(
        "default", "The fleet's name on its Ray cluster.", pattern=r"^[A-Za-z0-9][\w.-]{0,62}$"
    )


class FleetOptions(LogOptions, NamedFleetOptions, EngineOptions):
    """What a fleet needs: its workers, its controller and the Ray cluster under them."""

    workers: int = option(1, "Number of workers.", ge=1, le=MAX_WORKERS)
    routing: Routing = option("cache-aware", "How the controller places requests.")
    cpus_per_worker: int | None = option(
        None, "Cores for each rank of a worker. Unset: an equal share of its machine.", ge=1
    )
    placement_timeout: float = option(
        600.0, "Seconds to wait at start for the cluster to have room for the workers.", gt=0
    )
    hang_timeout: float = option(10.0, "Seconds of silence after which a worker is replaced.", ge=1)
    step_timeout: float = option(120.0, "Seconds after which a model step counts as stuck.", gt=0)
    drain_timeout: float = option(
        30.0, "Seconds that running streams get to finish when something stops.", ge=0
    )
    internal_tls: bool = option(False, "Encrypt the fleet's own traffic, with a key made at start.")


class PromptOptions(Options):
    """What turns a request into tokens."""

    served_model_name: str | None = option(None, "The model's name in the API. Unset: MODEL.")
    chat_template: Path | None = option(None, "A Jinja file to use in place of the model's own.")


class GatewayOptions(LogOptions, PromptOptions):
    """What one gateway needs."""

    host: str = option("127.0.0.1", "The address that the gateway listens on.", min_length=1)
    grpc_port: int = option(50051, "The gRPC port; 0 takes a free one.", ge=0, le=65535)
    http_port: int = option(8000, "The HTTP port; 0 takes a free one.", ge=0, le=65535)
    api_key: list[SecretStr] = option([], "A key that clients may send. Each is its own tenant.")
    shared_api_key: list[SecretStr] = option(
        [], "A key that clients may send. All such keys share one cache."
    )
    admin_key: SecretStr | None = option(None, "The key for the Admin service.")
    tls_cert: Path | None = option(None, "A PEM certificate chain; turns on TLS for both ports.")
    tls_key: Path | None = option(None, "The PEM private key of `--tls-cert`.")
    max_queued_requests: int = option(
        2048, "Requests that may wait for their first token at this gateway.", ge=1
    )
    record_trace: Path | None = option(None, "Write a trace for `warmfleet simulate` to this file.")


class AttachOptions(GatewayOptions, NamedFleetOptions):
    """A further gateway."""


class ServeOptions(GatewayOptions, FleetOptions):
    """A fleet and its first gateway."""
