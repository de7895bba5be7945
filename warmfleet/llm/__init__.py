"""The offline API, as vLLM spells it."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import random
import threading
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self, TypeAlias, TypeVar

from warmfleet.api.arguments import (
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
from warmfleet.api.params import SamplingParams
from warmfleet.api.progress import progress_bar, run_many
from warmfleet.api.request import Chat, Request
from warmfleet.api.results import RequestOutput
from warmfleet.core.errors import (
    ConfigError,
    InvalidRequestError,
    ModelError,
    NoRoomError,
    UnavailableError,
)
from warmfleet.core.options import DEFAULT_MODEL, FleetOptions, PromptOptions
from warmfleet.core.tasks import first_of
from warmfleet.fleet import open_backend
from warmfleet.frontend.frontend import Frontend
from warmfleet.frontend.prepared import Prepared
from warmfleet.frontend.served_models import read_packed
from warmfleet.models import checkpoint_of
from warmfleet.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from warmfleet.models.tokenizer import load_auto_tokenizer
from warmfleet.wire.backend import OwnBackend
from warmfleet.wire.lora import AdapterInfo, AdapterShelf, lora_is_off

# Reads `LLM`'s keywords, which are our options and those that vLLM scripts pass.

# No value of these changes an answer here.
_IGNORED = frozenset(
    {
        "compilation_config",
        "disable_async_output_proc",
        "disable_custom_all_reduce",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "guided_decoding_backend",
        "max_cpu_loras",
        "max_seq_len_to_capture",
        "num_scheduler_steps",
        "swap_space",
        "use_tqdm_on_load",
        "use_v2_block_manager",
    }
)
# These are not implemented, and are accepted only at the values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "cpu_offload_gb": (0,),
    "hf_overrides": ({},),
    "load_format": ("auto", "safetensors"),
    "pipeline_parallel_size": (1,),
    "skip_tokenizer_init": (False,),
    "task": ("auto", "generate"),
    "tokenizer": (),  # or the model itself
    "tokenizer_mode": ("auto",),
    "tokenizer_revision": (),
}


class LLMOptions(PromptOptions, FleetOptions):
    """A fleet, and how prompts become tokens."""


def read_options(model: str, keywords: Mapping[str, object]) -> LLMOptions:
    values: dict[str, object] = {"model": model}
    for name, value in keywords.items():
        if name in _NEUTRAL:
            if value not in (None, *((model,) if name == "tokenizer" else _NEUTRAL[name])):
                raise ConfigError(f"Option {name}={value!r} is not implemented.")
        elif name == "data_parallel_size" and value == 1:
            continue  # This is vLLM's default, which must not undo a `workers` beside it.
        elif name not in _IGNORED:
            name = LLMOptions.own_name(name)
            if value is not None or name not in LLMOptions.model_fields:
                values[name] = value
    options = LLMOptions.parse(values)
    options.warn()
    return options


# Keeps a backend open on an event loop of its own, for callers that block.

_T = TypeVar("_T")
Opener = Callable[[], contextlib.AbstractAsyncContextManager[OwnBackend]]

_open_hosts: set["Host"] = set()


class Host:
    """The caller's thread may have a loop of its own, as a notebook's has."""

    def __init__(self, open_backend: Opener) -> None:
        self._loop = asyncio.new_event_loop()
        self._opened: concurrent.futures.Future[OwnBackend] = concurrent.futures.Future()
        self._closing = asyncio.Event()
        self._lock = threading.RLock()
        self._is_closed = False
        self._main = self._loop.create_task(self._hold(open_backend))
        self._thread = threading.Thread(target=self._run, name="warmfleet-llm", daemon=True)
        _open_hosts.add(self)
        self._thread.start()
        try:
            self.backend = self._opened.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Runs `work` on the loop. An interrupt, such as Ctrl-C, cancels it wherever it lands."""
        caller_left: concurrent.futures.Future[_T] = concurrent.futures.Future()

        async def attend() -> _T:
            return await first_of(work, asyncio.wrap_future(caller_left), self._fail_on_close())

        try:
            with self._lock:
                if self._is_closed:
                    work.close()
                    raise _closed()
                outcome = asyncio.run_coroutine_threadsafe(attend(), self._loop)
            return outcome.result()
        except concurrent.futures.CancelledError:
            raise _closed() from None
        finally:
            caller_left.cancel()

    def close(self, wait: bool = True) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                with contextlib.suppress(RuntimeError):  # After a failed start the loop is closed.
                    self._loop.call_soon_threadsafe(self._stop)
        if wait:
            self._thread.join()

    def _stop(self) -> None:
        self._closing.set()
        if not self._opened.done():
            self._main.cancel()

    async def _fail_on_close(self) -> NoReturn:
        await self._closing.wait()
        raise _closed()

    async def _hold(self, open_backend: Opener) -> None:
        async with open_backend() as backend:
            self._opened.set_result(backend)
            await self._closing.wait()

    def _run(self) -> None:
        async def wait() -> None:
            await self._main

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(wait())
        except BaseException as error:
            if self._opened.done():
                raise
            self._opened.set_exception(error)
        finally:
            _open_hosts.discard(self)


def _closed() -> UnavailableError:
    return UnavailableError("This LLM is closed.")


def _close_all() -> None:
    for host in list(_open_hosts):
        host.close()


# `atexit` is too late: by then thread pools take no work, and stopping a fleet needs them. These
# hooks run in reverse order, so the pools' own hook has to be registered first.
_ = concurrent.futures.ThreadPoolExecutor
threading._register_atexit(_close_all)  # type: ignore[attr-defined]


# `lora_request`: adapters that are loaded when a call names them.


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """An adapter in PEFT's format, in a folder or on the hub.

    Its content says which adapter it is, and not its name or number. A folder is read again when
    its files have changed; the hub is asked again with `load_inplace`. With no path, the name is
    one of `lora_modules`.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = None
    load_inplace: bool = False


LoRAArgument: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None


def one_each(given: object, count: int) -> list[LoRARequest | None]:
    """Takes vLLM's own class too."""
    items = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(items) != count:
        raise InvalidRequestError("lora_request", f"has {len(items)} items for {count} prompts.")
    return [None if item is None else _checked(item) for item in items]


def _checked(item: object) -> LoRARequest:
    name, path = getattr(item, "lora_name", None), getattr(item, "lora_path", None)
    if not isinstance(name, str) or not isinstance(path, str | os.PathLike):
        raise InvalidRequestError("lora_request", "must be a LoRARequest, or a list of them.")
    return LoRARequest(name, 1, path, None, bool(getattr(item, "load_inplace", False)))


class AdapterCache:
    """Lists each under its digest. When there is no room, the longest unused makes way."""

    def __init__(self, shelf: AdapterShelf) -> None:
        self._shelf = shelf
        self._known: dict[str, tuple[object, str]] = {}  # by source: its files' stamps, its digest
        self._num_users: Counter[str] = Counter()  # by digest, the longest unused first
        self._loading = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def using(self, requests: Sequence[LoRARequest | None]) -> AsyncIterator[list[str]]:
        """The `model` of each, which stays listed during the block."""
        names: dict[LoRARequest | None, str] = {None: ""}
        with contextlib.ExitStack() as stack:
            for request in filter(None, dict.fromkeys(requests)):
                async with self._loading:
                    name = names[request] = await self._name_of(request)
                    if request.lora_path:
                        self._num_users[name] = self._num_users.pop(name, 0) + 1
                        stack.callback(self._num_users.subtract, [name])
            yield [names[request] for request in requests]

    async def _name_of(self, request: LoRARequest) -> str:
        if not self._shelf.max_rank:
            raise lora_is_off("lora_request")
        if not (source := os.fspath(request.lora_path)):
            if request.lora_name not in self._shelf.listed:
                raise InvalidRequestError("lora_request", "has no lora_path.")
            return request.lora_name
        stamps = _stamps(source)
        known_stamps, digest = self._known.get(source, (None, ""))
        if request.load_inplace or known_stamps != stamps or digest not in self._shelf.listed:
            try:
                digest = await self._load(source)
            except ModelError as error:
                raise InvalidRequestError("lora_request", str(error)) from None
            self._known[source] = stamps, digest
        return digest

    async def _load(self, source: str) -> str:
        digest, packed = await asyncio.to_thread(read_packed, source, self._shelf.max_rank)
        while digest not in self._shelf.listed:
            try:
                await self._shelf.add(AdapterInfo(digest, digest), packed, True)
            except ModelError as error:
                raise ModelError(f"{source}: {error}") from None
            except NoRoomError as error:
                idle = next((name for name, n in self._num_users.items() if not n), None)
                if idle is None:
                    raise InvalidRequestError("lora_request", error.problem) from None
                del self._num_users[idle]
                self._known = {k: v for k, v in self._known.items() if v[1] != idle}
                await self._shelf.remove(idle)
        return digest


def _stamps(source: str) -> object:
    """Empty for a name on the hub."""
    with contextlib.suppress(OSError, ValueError):
        folder = os.path.expanduser(source)
        found = [os.stat(os.path.join(folder, name)) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]
    return []


# The offline API, as vLLM spells it.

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
