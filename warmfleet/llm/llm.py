"""The offline API, as vLLM spells it."""

import asyncio
import functools
import itertools
import os
import random
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

from warmfleet.checkpoint import checkpoint_of
from warmfleet.checkpoint.tokenizer import load_auto_tokenizer
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.options import DEFAULT_MODEL, FleetOptions
from warmfleet.fleet import open_backend
from warmfleet.frontend.arguments import (
    ChatSettings,
    Conversation,
    ParamsArgument,
    PromptsArgument,
    TokenIdsArgument,
    at_position,
    chat_of,
    chat_requests,
    prompt_requests,
    with_priorities,
)
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.many import run_many
from warmfleet.frontend.params import SamplingParams
from warmfleet.frontend.progress import progress_bar
from warmfleet.frontend.request import Chat, Prepared, Request
from warmfleet.frontend.results import RequestOutput
from warmfleet.llm.adapters import AdapterCache, LoRAArgument, one_each
from warmfleet.llm.host import Host
from warmfleet.llm.options import read_options

# The more requests a scheduler sees, the better it groups those with one prefix.
_MIN_IN_FLIGHT = 8192
_PREPARED_AT_ONCE = 64
_MAX_PREPARING_THREADS = 8


class LLM:
    """Runs a model in this process, or with `workers=N` on a fleet that it starts and stops.

    It takes the engine options of `warmfleet serve` as keywords. With `seed`, requests that have no
    seed of their own get the same ones on every run. Threads may share it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        parsed = read_options(os.fspath(model), options)
        self._checkpoint = checkpoint_of(parsed)
        self._generation = self._checkpoint.generation_settings(
            parsed.generation_config, parsed.override_generation_config
        )
        self._seeds = None if seed is None else random.Random(int(seed))
        self._request_ids = itertools.count()
        self._max_in_flight = max(_MIN_IN_FLIGHT, 2 * parsed.workers * parsed.max_num_seqs)
        self._host = Host(functools.partial(open_backend, FleetOptions.part_of(parsed)))
        # The collector may run on any thread, so this does not wait.
        weakref.finalize(self, self._host.close, wait=False)
        try:
            self._frontend = Frontend(self._host.backend, self._checkpoint, parsed)
            self._adapters = AdapterCache(self._host.backend.adapters)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the engine or the fleet. The end of the script does so too."""
        self._host.close()

    def generate(
        self,
        prompts: PromptsArgument | None = None,
        sampling_params: ParamsArgument = None,
        prompt_token_ids: TokenIdsArgument = None,
        use_tqdm: bool = True,
        *,
        lora_request: LoRAArgument = None,
        priority: Sequence[int] | None = None,
        **unimplemented: object,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. All prompts are checked before any runs."""
        _refuse(unimplemented)
        requests = prompt_requests(prompts, sampling_params, prompt_token_ids)
        return self._run(with_priorities(requests, priority), use_tqdm, lora_request)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: ParamsArgument = None,
        use_tqdm: bool = True,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        lora_request: LoRAArgument = None,
        **settings: Any,
    ) -> list[RequestOutput]:
        """One result for each conversation, in order.

        `chat_template` is Jinja source. `ChatSettings` lists the further keywords.
        """
        _refuse(
            {name: settings.pop(name) for name in settings.keys() - ChatSettings.__optional_keys__}
        )
        chat = chat_of(
            settings,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        chat = replace(chat, template=chat_template)
        return self._run(chat_requests(messages, sampling_params, chat), use_tqdm, lora_request)

    def reset_prefix_cache(self) -> bool:
        async def reset() -> None:
            await self._host.backend.reset_cache()
            self._frontend.adviser.forget()

        self._host.call(reset())
        return True

    def update_weights(self, model: str | os.PathLike[str], revision: str | None = None) -> str:
        """Swaps in weights of the same shape, from a folder or the hub, and returns their version.

        Other threads' running requests end first. After an error, the weights are as they were.
        """
        source = os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)

        async def update() -> str:
            async with self._frontend.gate.emptied():
                return await self._host.backend.update_weights(source, revision)

        async def shielded() -> str:  # An interrupt must not let requests in halfway.
            return await asyncio.shield(update())

        return self._host.call(shielded())

    def get_default_sampling_params(self) -> SamplingParams:
        defaults: Mapping[str, Any] = self._generation.defaults
        return SamplingParams(**defaults)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as transformers loads it, which takes a few seconds at first."""
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_auto_tokenizer(self._checkpoint.folder)

    def _run(self, requests: list[Request], show: bool, lora: LoRAArgument) -> list[RequestOutput]:
        wanted = one_each(lora, len(requests))
        prepared = self._prepare([self._complete(request) for request in requests])

        async def run(index: int) -> RequestOutput:
            return await self._frontend.generate(prepared[index])

        async def run_all() -> list[RequestOutput]:
            async with self._adapters.using(wanted) as names:
                for index, (each, name) in enumerate(zip(prepared, names, strict=True)):
                    if name:
                        prepared[index] = replace(each, request=replace(each.request, model=name))
                return await run_many(run, len(prepared), self._max_in_flight, advance)

        with progress_bar(len(prepared), bool(show)) as advance:
            return self._host.call(run_all())

    def _complete(self, request: Request) -> Request:
        params = request.params
        if self._seeds and isinstance(params, SamplingParams) and params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(64))
        request_id = str(next(self._request_ids))
        return replace(request, params=params, request_id=request_id, fit_max_tokens=True)

    def _prepare(self, requests: list[Request]) -> list[Prepared]:
        """The tokenizer releases the GIL, so a long list of texts is spread over the cores."""

        def prepare(start: int) -> list[Prepared]:
            done: list[Prepared] = []
            try:
                for request in requests[start : start + _PREPARED_AT_ONCE]:
                    done.append(self._frontend.preparer.prepare(request))
            except InvalidRequestError as error:
                raise at_position(error, start + len(done), len(requests)) from None
            return done

        starts = range(0, len(requests), _PREPARED_AT_ONCE)
        if sum(isinstance(each.prompt, str | Chat) for each in requests) <= _PREPARED_AT_ONCE:
            return list(itertools.chain.from_iterable(map(prepare, starts)))
        with ThreadPoolExecutor(min(_MAX_PREPARING_THREADS, os.cpu_count() or 1)) as threads:
            return list(itertools.chain.from_iterable(threads.map(prepare, starts)))


def _refuse(keywords: Mapping[str, object]) -> None:
    for name, value in keywords.items():
        neutral = ("auto", "string") if name == "chat_template_content_format" else ()
        if value is not None and value not in neutral:
            raise InvalidRequestError(name, "is not implemented.")
