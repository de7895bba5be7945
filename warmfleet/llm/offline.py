"""`LLM`, which runs lists of prompts on an engine or a fleet of its own."""

import functools
import itertools
import os
import random
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Self

from warmfleet.api.arguments import (
    ChatSettings,
    MessagesArgument,
    ParamsArgument,
    PromptsArgument,
    TokenIdsArgument,
    at_position,
    chat_of,
    chat_requests,
    prompt_requests,
    with_priorities,
)
from warmfleet.api.params import PoolingParams, SamplingParams
from warmfleet.api.pooling import (
    EmbeddingRequestOutput,
    ScoringRequestOutput,
    TextsArgument,
    as_embedding,
    as_score,
    embed_requests,
    pooling_request,
    score_requests,
)
from warmfleet.api.progress import progress_bar, run_many
from warmfleet.api.request import Chat, Request
from warmfleet.api.results import RequestOutput
from warmfleet.core.errors import (
    InvalidRequestError,
)
from warmfleet.core.heap import fewer_collections
from warmfleet.core.options import DEFAULT_MODEL, FleetOptions
from warmfleet.fleet import open_backend
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.prepared import Prepared
from warmfleet.gateway.admin import LOCAL_CALLER, Admin
from warmfleet.llm.backend_thread import BackendThread
from warmfleet.llm.keywords import read_options, refuse_unimplemented
from warmfleet.llm.lora_requests import AdapterCache, LoRAArgument, lora_request_of_each
from warmfleet.models import checkpoint_of
from warmfleet.models.tokenizer import load_auto_tokenizer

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
        self._generation_settings = self._checkpoint.generation_settings(
            parsed.generation_config, parsed.override_generation_config
        )
        self._seeds = None if seed is None else random.Random(int(seed))
        self._request_ids = itertools.count()
        self._max_in_flight = max(_MIN_IN_FLIGHT, 2 * parsed.workers * parsed.max_num_seqs)
        self._thread = BackendThread(functools.partial(open_backend, FleetOptions.part_of(parsed)))
        # The collector may run on any thread, so this does not wait.
        weakref.finalize(self, self._thread.close, wait=False)
        try:
            backend = self._thread.backend
            self._frontend = Frontend(backend, self._checkpoint, parsed)
            self._admin = Admin(self._frontend, backend)
            self._adapters = AdapterCache(backend.adapters)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the engine or the fleet. The end of the script does so too."""
        self._thread.close()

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
        """Returns one result for each prompt, in order. All prompts are checked before any runs."""
        refuse_unimplemented(unimplemented)
        requests = prompt_requests(prompts, sampling_params, prompt_token_ids)
        return self._run(with_priorities(requests, priority), use_tqdm, lora_request)

    def chat(
        self,
        messages: MessagesArgument | Iterable[MessagesArgument],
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
        """Returns one result for each conversation, in order.

        `chat_template` is Jinja source. `ChatSettings` lists the further keywords.
        """
        others = settings.keys() - ChatSettings.__optional_keys__
        refuse_unimplemented({name: settings.pop(name) for name in others})
        chat = chat_of(
            settings,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        chat = replace(chat, template=chat_template)
        return self._run(chat_requests(messages, sampling_params, chat), use_tqdm, lora_request)

    def embed(
        self,
        prompts: PromptsArgument,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Returns the embedding of each text, in order. All are checked before any runs."""
        requests = embed_requests(prompts, pooling_request(pooling_params, truncate_prompt_tokens))
        return list(map(as_embedding, self._run(requests, use_tqdm, None)))

    def score(
        self,
        queries: TextsArgument,
        documents: TextsArgument,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
    ) -> list[ScoringRequestOutput]:
        """Returns the score of each document, for the one query or for that in its place."""
        blank = pooling_request(pooling_params, truncate_prompt_tokens)
        requests = score_requests(queries, documents, blank)
        return list(map(as_score, self._run(requests, use_tqdm, None)))

    def reset_prefix_cache(self) -> bool:
        """Empties the prefix cache in every tier. Returns True, as vLLM does for success."""
        self._thread.call(self._admin.reset_cache(LOCAL_CALLER))
        return True

    def forget(self, cache_salt: str | None = None) -> dict[str, int]:
        """Deletes all that is held of requests with this salt, or of all, and counts it by place.

        Unlike a reset, it spares the files that a server's tenants have in the same disk tier.
        """
        return self._thread.call(self._admin.forget(LOCAL_CALLER, "", cache_salt))

    def update_weights(self, model: str | os.PathLike[str], revision: str | None = None) -> str:
        """Swaps in weights of the same shape, from a folder or the hub, and returns their version.

        Other threads' running requests end first. After an error, the weights are as they were.
        """
        update = self._admin.update_weights(LOCAL_CALLER, os.fspath(model), revision)
        return self._thread.call(update)

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the defaults that the model's generation config gives."""
        defaults: Mapping[str, Any] = self._generation_settings.defaults
        return SamplingParams(**defaults)

    def get_tokenizer(self) -> Any:
        """Returns the tokenizer as transformers loads it, which takes a few seconds at first."""
        return self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_auto_tokenizer(self._checkpoint.folder)

    def _run(
        self, requests: list[Request], use_tqdm: bool, lora_request: LoRAArgument
    ) -> list[RequestOutput]:
        """Checks and tokenizes all requests, and then runs them with their adapters loaded."""
        lora_requests = lora_request_of_each(lora_request, len(requests))
        with fewer_collections:
            prepared = self._prepare([self._with_defaults(request) for request in requests])

        async def run(index: int) -> RequestOutput:
            return await self._frontend.generate(prepared[index])

        async def run_all() -> list[RequestOutput]:
            async with self._adapters.using(lora_requests) as adapter_names:
                for index, name in enumerate(adapter_names):
                    if name:
                        request = replace(prepared[index].request, model=name)
                        prepared[index] = replace(prepared[index], request=request)
                return await run_many(run, len(prepared), self._max_in_flight, advance)

        with fewer_collections, progress_bar(len(prepared), bool(use_tqdm)) as advance:
            return self._thread.call(run_all())

    def _with_defaults(self, request: Request) -> Request:
        """Gives a request its id and its seed, and lets `max_tokens` shrink to fit, as in vLLM."""
        params = request.params
        if self._seeds and isinstance(params, SamplingParams) and params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(64))
        request_id = str(next(self._request_ids))
        return replace(request, params=params, request_id=request_id, fit_max_tokens=True)

    def _prepare(self, requests: list[Request]) -> list[Prepared]:
        """Checks and tokenizes the requests, and names the position of a wrong one."""

        def prepare_group(start: int) -> list[Prepared]:
            done: list[Prepared] = []
            group = requests[start : start + _PREPARED_AT_ONCE]
            try:
                for prepared in self._frontend.preparer.prepare_each(group):
                    done.append(prepared)
            except InvalidRequestError as error:
                raise at_position(error, start + len(done), len(requests)) from None
            return done

        starts = range(0, len(requests), _PREPARED_AT_ONCE)
        num_texts = sum(isinstance(request.prompt, str | Chat) for request in requests)
        if num_texts <= _PREPARED_AT_ONCE:
            return list(itertools.chain.from_iterable(map(prepare_group, starts)))
        # The tokenizer releases the GIL, so a long list of texts is spread over the cores.
        with ThreadPoolExecutor(min(_MAX_PREPARING_THREADS, os.cpu_count() or 1)) as threads:
            return list(itertools.chain.from_iterable(threads.map(prepare_group, starts)))
