"""Opens what runs a job's requests: workers of its own, or a fleet that is running already."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from warmfleet.api.request import Request
from warmfleet.api.results import ModelInfo, RequestOutput
from warmfleet.batch.options import BatchOptions
from warmfleet.batch.runner import Target, check_same_model
from warmfleet.client import AsyncClient
from warmfleet.core.errors import PAST_CONTEXT, ConfigError, InvalidRequestError, UnavailableError
from warmfleet.core.options import FleetOptions
from warmfleet.fleet import open_backend
from warmfleet.frontend.frontend import Frontend
from warmfleet.models import checkpoint_of


class _OwnWorkers:
    """Runs requests through a frontend in this process."""

    def __init__(self, frontend: Frontend) -> None:
        self.info = frontend.info
        self.generate = frontend.generate
        self.token_bytes = frontend.preparer.tokenizer.token_bytes


class _RunningFleet:
    """Runs requests over gRPC, and checks the fleet's model again after each outage."""

    def __init__(self, client: AsyncClient, info: ModelInfo, model: str) -> None:
        self.info = info
        self._model = model  # empty for the gateway's first
        self._client = client
        self._was_away = False
        self._token_bytes: dict[int, bytes] = {}

    async def generate(self, request: Request) -> RequestOutput:
        try:
            if self._was_away:
                check_same_model(self.info, await self._client.model_info(model=self._model))
                self._was_away = False
            result = await self._run(request)
            if result.prompt_logprobs is not None and request.params.echo:
                await self._fetch_token_bytes(result.prompt_token_ids[0])
            return result
        except UnavailableError:
            self._was_away = True
            raise

    def token_bytes(self, token_id: int) -> bytes:
        return self._token_bytes[token_id]

    async def _run(self, request: Request) -> RequestOutput:
        """Runs a request, again with no `max_tokens` if that was only a ceiling and too high.

        The fleet refuses a `max_tokens` that does not fit. With none, it fills the context.
        """
        request = replace(request, model=request.model or self._model)
        try:
            return await self._client.run(request)
        except InvalidRequestError as error:
            is_past = error.field == "max_tokens" and error.problem.startswith(PAST_CONTEXT)
            if not (is_past and request.fit_max_tokens):
                raise
        unbounded = replace(request.params, max_tokens=None)
        return await self._client.run(replace(request, params=unbounded))

    async def _fetch_token_bytes(self, token_id: int) -> None:
        """Asks the fleet for a token's bytes ahead of `token_bytes`, which cannot wait."""
        if token_id not in self._token_bytes:
            [self._token_bytes[token_id]] = await self._client.token_bytes([token_id], self._model)


@asynccontextmanager
async def open_target(options: BatchOptions) -> AsyncIterator[Target]:
    """Starts the job's own workers, or connects to the fleet at `--address`, for the block."""
    if options.address is None:
        checkpoint = await asyncio.to_thread(checkpoint_of, options)
        async with open_backend(FleetOptions.part_of(options)) as backend:
            frontend = Frontend(backend, checkpoint, options)
            try:
                yield _OwnWorkers(frontend)
            finally:
                await frontend.drain(0)
        return
    async with _connect(options.address, options) as client:
        info = await _chosen_model(client, options)
        model = options.model if "model" in options.model_fields_set else ""
        if model and model != info.name:
            served = f"The fleet at {options.address} serves {info.name}"
            raise ConfigError(f"{served}, not {options.model}; leave --model out to use it.")
        yield _RunningFleet(client, info, model)


async def options_of_fleet(options: BatchOptions) -> BatchOptions:
    """Returns options that describe the fleet at `--address` as if it were the job's own.

    A dry run needs that fleet's tokenizer. It is found by the served name, or from `--model`.
    """
    if options.address is None:
        return options
    async with _connect(options.address, options) as client:
        info = await _chosen_model(client, options)
    theirs = {
        "model": options.model if "model" in options.model_fields_set else info.name,
        "served_model_name": options.served_names or info.name,
        "lora_modules": [json.dumps({"name": a.name, "path": a.digest}) for a in info.adapters],
        "max_model_len": info.max_model_len,
        "block_size": info.block_size,
        "enable_prefix_caching": info.enable_prefix_caching,
    }
    return options.model_copy(update=theirs | {"address": None})


async def _chosen_model(client: AsyncClient, options: BatchOptions) -> ModelInfo:
    """Describes the gateway's model that `--model` names, or its first if that names none."""
    if "model" in options.model_fields_set:
        with suppress(InvalidRequestError):
            return await client.model_info(model=options.model)
    return await client.model_info()


def _connect(address: str, options: BatchOptions) -> AsyncClient:
    key = options.api_key.get_secret_value() if options.api_key else None
    return AsyncClient(address, api_key=key, tls=options.tls_ca or options.tls, priority="batch")
