"""Every option, declared once. Its flag, variable, config key and line in the docs follow."""

import difflib
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
)

from warmfleet.core.errors import ConfigError
from warmfleet.core.option_values import (
    JSON_OBJECT,
    JsonObject,
    SpeculativeConfig,
    read_count,
    read_directory,
    read_dtype,
    read_generation_source,
    read_hosts,
    read_length,
    read_media_limits,
    read_names,
    read_origins,
    read_root_path,
)
from warmfleet.core.tenants import Tenants, explain_tenants

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_WORKERS = 1024
MOST_LOGPROBS = 1024  # the highest that `--max-logprobs` can raise its limit to
MAX_IMAGES = 999  # in one prompt, unless `--limit-mm-per-prompt` says otherwise
DISK_CACHE_GB = 16
ADAPTER_NAME_RULE = "must be 1 to 256 printable characters"
SCALE_DOWN_DELAY_S = 300.0
FAREWELL_S = 10.0  # the longest that a stopping worker spends on its peers' caches and on the disk

Eviction = Literal["adaptive", "lru"]
ModelImpl = Literal["auto", "warmfleet", "transformers"]
Routing = Literal["cache-aware", "round-robin", "least-loaded"]
SchedulingPolicy = Literal["cache-aware", "fcfs", "priority"]

_log = logging.getLogger(__name__)


def option(default: Any, description: str, also: Sequence[str] = (), **bounds: Any) -> Any:
    """Declares an option. `also` holds vLLM's names for it; one with a dash is only a flag."""
    return Field(default, description=description, json_schema_extra={"also": [*also]}, **bounds)


def flag_of(name: str) -> str:
    """Returns an option's flag. A name with a dash, such as `-tp`, is a flag already."""
    return name if name.startswith("-") else "--" + name.replace("_", "-")


def is_adapter_name(name: str) -> bool:
    """Tells whether `name` keeps to `ADAPTER_NAME_RULE`."""
    return 0 < len(name) <= 256 and name.isprintable()


def split_module(text: str) -> tuple[str, str]:
    """Returns an adapter's name and source, from `NAME=PATH` or from vLLM's JSON object."""
    if text.lstrip().startswith("{"):
        module = json.loads(text)
        name = module.get("name")
        source = module.get("path")
    else:
        name, _, source = text.partition("=")
    if not (isinstance(name, str) and isinstance(source, str) and source):
        raise ValueError("each is a name, an equals sign and a path")
    if not is_adapter_name(name):
        raise ValueError(f"a name {ADAPTER_NAME_RULE}")
    return name, source


def _check_modules(texts: list[str]) -> list[str]:
    """Refuses a `--lora-modules` that is malformed, or that gives a name twice."""
    sources_by_name = dict(map(split_module, texts))
    if len(sources_by_name) < len(texts):
        raise ValueError("two have one name")
    return texts


class Options(BaseModel):
    """Holds a group of options. It is frozen, and refuses unknown names."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Validates `values`, and names the first wrong one in a `ConfigError`."""
        try:
            options = cls.model_validate(values)
        except ValidationError as error:
            raise ConfigError(cls._explain(error)) from None
        for name in cls.key_names():
            value = getattr(options, name)
            keys = value if isinstance(value, list) else [value]
            if any(key is not None and not key.get_secret_value().strip() for key in keys):
                raise ConfigError(f"Option {name} is set, but a key is missing from it.")
        return options

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        """Says what is wrong with the first wrong value, and never quotes a key."""
        first = error.errors()[0]
        name, *inner = map(str, first["loc"] or ["options"])
        if name == "tenants":
            return explain_tenants(first)
        if first["type"] == "extra_forbidden" and inner:
            return f"Option {name}: the key {inner[0]!r} is not implemented."
        if first["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else "."
            return f"There is no option {name!r}{hint}"
        if inner and name in cls.object_names():
            name = f"{name}.{inner[0]}"
        is_from_our_validator = first["type"] == "value_error"
        problem = first["ctx"]["error"] if is_from_our_validator else first["msg"].lower()
        return f"Option {name}: {problem}."

    @classmethod
    def object_names(cls) -> list[str]:
        """Lists the options whose value is a JSON object."""
        return [name for name, field in cls.model_fields.items() if JSON_OBJECT in field.metadata]

    @classmethod
    def key_names(cls) -> list[str]:
        """Lists the options that hold keys. One that is set but empty must never count as unset."""
        kinds = (list[SecretStr], SecretStr | None)
        return [name for name, field in cls.model_fields.items() if field.annotation in kinds]

    @classmethod
    def other_names(cls, name: str) -> list[str]:
        """Lists vLLM's names for the option `name`."""
        extra: Any = cls.model_fields[name].json_schema_extra
        return list(extra["also"])

    @classmethod
    def own_name(cls, name: str) -> str:
        """Returns the option that vLLM calls `name`, or `name` itself if there is none."""
        return next((own for own in cls.model_fields if name in cls.other_names(own)), name)

    def warn(self) -> None:
        """Logs what was asked for and will not happen. Whoever reads the user's words calls it."""

    @classmethod
    def part_of(cls, options: "Options") -> Self:
        """Returns this group's options, taken from a larger group."""
        return cls.parse({name: getattr(options, name) for name in cls.model_fields})


class ImageOptions(Options):
    """Limits a prompt's images. A worker that is to get none loads no vision tower."""

    limit_mm_per_prompt: Annotated[JsonObject, AfterValidator(read_media_limits)] = option(
        {}, f"JSON whose `image` is the most images in a prompt. Unset: {MAX_IMAGES}."
    )

    @property
    def max_images(self) -> int:
        """Returns the most images that one prompt may have."""
        return cast(int, self.limit_mm_per_prompt.get("image", MAX_IMAGES))


class EngineOptions(ImageOptions):
    """Configures one worker."""

    model: str = option(DEFAULT_MODEL, "A model's name on the hub, or a folder.", min_length=1)
    revision: str | None = option(None, "The model's branch, tag or commit on the hub.")
    download_dir: Annotated[Path | None, WrapValidator(read_directory)] = option(
        None, "The folder that models from the hub are kept in. Unset: the hub's own cache."
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "Whether the model writes text, or gives embeddings and scores."
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Where the model runs.")
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(read_dtype)
    ] = option("auto", "Type of activations and of the KV cache; `auto` picks by the device.")
    kv_cache_dtype: Literal["auto", "fp8"] = option(
        "auto", "Type of cached keys and values: `--dtype`, or 8 bits for a larger pool."
    )
    quantization: str | None = option(
        None, "Only checked against the checkpoint, whose config says how it is quantized.", ["-q"]
    )
    model_impl: ModelImpl = option(
        "auto", "Whose code runs the model; `auto` takes ours where the family has a file."
    )
    tensor_parallel_size: int = option(
        1, "Ranks that share one worker's model.", ["-tp"], ge=1, le=64
    )
    enable_expert_parallel: bool = option(
        False, "Spread the model's experts over the workers, so that each holds a part.", ["-ep"]
    )
    block_size: int | None = option(None, "Tokens in a KV block. Unset: 16.", ge=1)
    num_blocks: int | None = option(
        None,
        "KV blocks in each worker's pool. Unset: sized from free memory.",
        ["num_gpu_blocks_override"],
        ge=1,
        lt=2**31,
    )
    gpu_memory_utilization: float = option(
        0.9, "Share of a GPU's memory for weights, activations and the pool.", gt=0, le=1
    )
    max_num_seqs: int = option(256, "Sequences that a worker runs at once.", ge=1, le=16384)
    max_num_batched_tokens: Annotated[int | None, BeforeValidator(read_count)] = option(
        None, "Most tokens in one model step. Unset: chosen for the device.", ge=1, le=2**20
    )
    long_prefill_token_threshold: Annotated[int, BeforeValidator(read_count)] = option(
        0, "Most tokens of one prompt in a step, so that others get the rest. 0: no limit.", ge=0
    )
    scheduling_policy: SchedulingPolicy = option(
        "cache-aware",
        "Which prompt a worker computes next: the one with the fewest uncached tokens, the oldest, "
        "or the one with the lowest `priority`.",
    )
    max_model_len: Annotated[int | None, BeforeValidator(read_length)] = option(
        None,
        "Most tokens in prompt and output together; `8k` is 8,000 and `8K` 8,192. "
        "Unset: the model's own limit.",
        ge=2,
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV blocks of shared prefixes.")
    eviction: Eviction = option("adaptive", "Which cached block makes room for a new one.")
    host_cache_gb: float = option(
        0.0, "GiB of host memory that each worker keeps evicted blocks in.", ge=0
    )
    disk_cache_dir: Annotated[Path | None, WrapValidator(read_directory)] = option(
        None, "A directory to keep blocks in, which workers and later fleets share."
    )
    disk_cache_gb: float | None = option(
        None,
        f"GiB that `--disk-cache-dir` may hold in all. Unset: {DISK_CACHE_GB}.",
        gt=0,
        le=2**30,
    )
    speculation: Literal["auto", "off"] = option(
        "auto", "Check guessed tokens, several in one step, whenever that is faster."
    )
    speculative_config: Annotated[SpeculativeConfig | None, JSON_OBJECT] = option(
        None,
        "JSON with the `method` `ngram`, `mtp` or `eagle3`, an EAGLE-3 head's `model`, and "
        "`num_speculative_tokens` as the longest draft.",
        ["-sc"],
    )
    enable_lora: bool = option(False, "Keep room for LoRA adapters.")
    lora_modules: Annotated[list[str], AfterValidator(_check_modules)] = option(
        [], "An adapter to load at start, as `NAME=PATH`. A request picks it by `model`."
    )
    max_loras: int = option(8, "Adapters in one model step.", ge=1, le=256)
    max_lora_rank: int = option(16, "The highest rank of an adapter.", ge=1, le=512)
    lora_memory_gb: float = option(
        4.0, "GiB of host memory that all loaded adapters may take, in each worker.", gt=0, le=2**20
    )
    enforce_eager: bool = option(False, "Do not use CUDA graphs.")
    exact: bool = option(
        False,
        "On a GPU, use only kernels whose results do not depend on the batch. A CPU always does.",
    )

    @field_validator("speculative_config")
    @classmethod
    def _check_speculation_is_on(cls, value: object, info: ValidationInfo) -> object:
        if value is not None and info.data.get("speculation") == "off":
            raise ValueError("asks for drafts, but the option speculation is off")
        return value

    @property
    def disk_cache_bytes(self) -> int:
        """Returns how much the disk tier's directory may hold."""
        return int((self.disk_cache_gb or DISK_CACHE_GB) * 2**30)

    @property
    def max_draft_tokens(self) -> int | None:
        """Returns the longest draft that was asked for, if any was."""
        config = self.speculative_config
        return config.num_speculative_tokens if config else None

    def warn(self) -> None:
        super().warn()
        config = self.speculative_config
        if config and (config.prompt_lookup_min or config.prompt_lookup_max):
            _log.warning(
                "--speculative-config needs no prompt_lookup_min or prompt_lookup_max: a worker "
                "takes the longest match, and learns which lengths are worth a draft."
            )


class DoctorOptions(EngineOptions):
    """Configures a check of this machine, or a plan for GPUs that it does not have."""

    gpu_memory_gb: float | None = option(
        None, "Only plan the memory, for GPUs of so many GiB. No weights are read.", gt=0, le=1e6
    )
    workers: int = option(
        1, "Number of workers in that plan.", ["data_parallel_size", "-dp"], ge=1, le=MAX_WORKERS
    )


class LogOptions(Options):
    """Configures the log of a process."""

    log_level: Literal["debug", "info", "warning", "error"] = option("info", "What gets logged.")


class ClusterOptions(Options):
    """Names a Ray cluster."""

    ray_address: str | None = option(
        None, "A Ray cluster to join. Unset: `RAY_ADDRESS`, else an embedded one."
    )


class NamedFleetOptions(ClusterOptions):
    """Names a fleet on a Ray cluster."""

    name: str = option(
        "default", "The fleet's name on its Ray cluster.", pattern=r"^[A-Za-z0-9][\w.-]{0,62}$"
    )


class FleetOptions(LogOptions, NamedFleetOptions, EngineOptions):
    """Configures a fleet: its workers, its controller and the Ray cluster under them."""

    workers: int = option(
        1, "Number of workers.", ["data_parallel_size", "-dp"], ge=1, le=MAX_WORKERS
    )
    min_workers: int | None = option(
        None,
        "The fewest workers; turns autoscaling on. Unset: one, and the prefill workers.",
        ge=1,
        le=MAX_WORKERS,
    )
    max_workers: int | None = option(
        None, "The most workers; turns autoscaling on. Unset: `--workers`.", ge=1, le=MAX_WORKERS
    )
    scale_down_delay: float = option(
        SCALE_DOWN_DELAY_S, "Seconds for which a worker must be spare before it goes.", ge=1
    )
    prefill_workers: int = option(
        0, "Of the workers, how many only compute prompts.", ge=0, lt=MAX_WORKERS
    )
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

    @property
    def spreads_experts(self) -> bool:
        """Whether each worker holds only some of the experts. One alone holds them all."""
        return self.enable_expert_parallel and self.workers > 1

    def check_spread_experts(self) -> None:
        """Raises a `ConfigError` for an option that cannot go with `--enable-expert-parallel`."""
        is_fixed_and_equal = not (self.min_workers or self.max_workers or self.prefill_workers)
        if self.enable_expert_parallel and not is_fixed_and_equal:
            raise ConfigError(
                "--enable-expert-parallel needs a fixed number of equal workers, so it cannot go "
                "with --min-workers, --max-workers or --prefill-workers."
            )


class PromptOptions(ImageOptions):
    """Configures how a request becomes tokens and sampling parameters."""

    served_model_name: Annotated[list[str] | str | None, BeforeValidator(read_names)] = option(
        None, "The model's names in the API; answers give the first. Unset: MODEL."
    )
    chat_template: Path | None = option(None, "A Jinja file to use in place of the model's own.")
    default_chat_template_kwargs: JsonObject = option(
        {}, "JSON with variables for the chat template. A request's `chat_template_kwargs` win."
    )
    generation_config: Annotated[str, BeforeValidator(read_generation_source)] = option(
        "auto",
        "Where sampling defaults come from: `auto` for the model's `generation_config.json`, "
        "`vllm` for none, or a folder with such a file.",
    )
    override_generation_config: JsonObject = option(
        {}, "JSON with keys that replace those of the generation config, such as `temperature`."
    )
    seed: int | None = option(
        None, "Makes the seeds of requests that have none the same on every run, in their order."
    )
    max_logprobs: int = option(
        20,
        f"Most alternatives that a request may ask for at a token, up to {MOST_LOGPROBS:,}, "
        "which -1 also stands for.",
        ge=-1,
    )
    reasoning_parser: str | None = option(
        None, "With any name, chat completions give thinking apart from `content`."
    )
    tool_call_parser: str | None = option(
        None, "Does nothing: the format of calls is found from the chat template."
    )
    enable_auto_tool_choice: bool = option(False, "Does nothing: a model may always call tools.")
    tokenizer_cache_mb: float = option(
        256.0, "MiB for the tokens of earlier turns, so that a chat is tokenised only once.", ge=0
    )
    trust_remote_code: bool = option(False, "Only warns: a checkpoint's code is never run.")
    allowed_media_domains: Annotated[list[str], AfterValidator(read_hosts)] = option(
        [], "A host from which images may be fetched. Unset: no URL is fetched."
    )

    @property
    def logprobs_limit(self) -> int:
        """Returns the most alternatives that `logprobs` and `prompt_logprobs` may ask for."""
        return MOST_LOGPROBS if self.max_logprobs == -1 else min(self.max_logprobs, MOST_LOGPROBS)

    @property
    def served_names(self) -> list[str]:
        """Returns the names of `--served-model-name`, in order and each once."""
        given = self.served_model_name
        names = given if isinstance(given, list) else [given]
        return list(dict.fromkeys(name for name in names if name))

    def warn(self) -> None:
        super().warn()
        if self.trust_remote_code:
            _log.warning("--trust-remote-code does nothing: a checkpoint's code is never run.")


class GatewayOptions(LogOptions, PromptOptions):
    """Configures one gateway."""

    host: str = option("127.0.0.1", "The address that the gateway listens on.", min_length=1)
    grpc_port: int = option(50051, "The gRPC port; 0 takes a free one.", ge=0, le=65535)
    http_port: int = option(8000, "The HTTP port; 0 takes a free one.", ["port"], ge=0, le=65535)
    api_key: list[SecretStr] = option([], "A key that clients may send. Each is its own tenant.")
    shared_api_key: list[SecretStr] = option(
        [], "A key that clients may send. All such keys share one cache."
    )
    tenants: Annotated[Tenants, JSON_OBJECT] = option(
        {}, "Named tenants, each with its keys and limits."
    )
    admin_key: SecretStr | None = option(None, "The key for the Admin service.")
    allowed_model_dirs: list[Path] = option(
        [], "A folder in which the admin key may name adapters and weights to load."
    )
    tls_cert: Path | None = option(
        None, "A PEM certificate chain; turns on TLS for both ports.", ["ssl_certfile"]
    )
    tls_key: Path | None = option(None, "The PEM private key of `--tls-cert`.", ["ssl_keyfile"])
    root_path: Annotated[str | None, AfterValidator(read_root_path)] = option(
        None, "The path under which a proxy shows the HTTP routes. They answer with it and without."
    )
    allowed_origins: Annotated[list[str], AfterValidator(read_origins)] = option(
        [], "An origin whose web pages may call the HTTP routes, `*`, or a JSON list of them."
    )
    enable_request_id_headers: bool = option(
        False, "Send `X-Request-Id` with every HTTP response, and not only with a model's answers."
    )
    max_queued_requests: int = option(
        2048, "Requests that may wait for their first token at this gateway.", ge=1
    )
    record_trace: Path | None = option(None, "Write a trace for `warmfleet simulate` to this file.")
    otlp_traces_endpoint: str | None = option(
        None, "An OpenTelemetry collector that gets each request's spans.", min_length=1
    )


class AttachOptions(GatewayOptions, NamedFleetOptions):
    """Configures a further gateway of a running fleet."""


class ServeOptions(GatewayOptions, FleetOptions):
    """Configures a fleet and its first gateway."""

    gateways: int | None = option(
        None,
        "Gateway processes behind the two ports. Unset: chosen by the cores and the workers.",
        ["api_server_count"],
        ge=1,
        le=64,
    )
    models: JsonObject = option(
        {}, "Several models by name, each with the options of its own fleet."
    )
