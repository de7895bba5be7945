"""Checks a request against a model and tokenises it. Needs neither weights nor a backend."""

import functools
import random
import re
import threading
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import replace

from warmfleet.api import checks, limits
from warmfleet.api.conversation import chat_size, echo_of
from warmfleet.api.params import SamplingParams
from warmfleet.api.request import Chat, Prompt, Request
from warmfleet.api.validation import validate
from warmfleet.chat.answer_plan import AnswerPlan, plan_answer
from warmfleet.chat.control_tokens import ControlTokens, unmark
from warmfleet.chat.grammar import compile_grammar
from warmfleet.chat.template import read_chat_template
from warmfleet.chat.template_traits import learn_traits
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.chat.tools import may_be_enforced
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError, past_context
from warmfleet.core.options import PromptOptions
from warmfleet.frontend.model_rules import with_model_defaults, with_model_rules
from warmfleet.frontend.prepared import Prepared, TextOptions, TokenizedPrompt
from warmfleet.models import Checkpoint
from warmfleet.models.tokenizer import load_tokenizer
from warmfleet.wire.generation import Sampling

_GREEDY_TEMPERATURE = 1e-5
_QUICK_SIZE = 2048  # characters or token ids that take under a millisecond
_QUICK_LOGIT_BIASES = 256
_SLOW = ("allowed_token_ids", "bad_words", "truncate_prompt_tokens")
_LONG_TEXT_BYTES = 2**19  # may be as many tokens, which take 300 bytes of memory each
_PIECE_CHARS = 2**15
_TOKENS_A_CUT = 16  # more than cutting a text in two adds to its count
_REQUEST_ID = re.compile(rf"[!-~]{{1,{limits.MAX_REQUEST_ID_CHARS}}}")


class Preparer:
    """Safe to share between threads. Raises `InvalidRequestError` for whatever is wrong."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: PromptOptions | None = None,
        max_model_len: int | None = None,
    ) -> None:
        options = options or PromptOptions()
        self.model_name = next(iter(options.served_names), checkpoint.name)
        self.max_model_len = max_model_len or checkpoint.config.max_positions
        self.vocab_size = checkpoint.config.vocab_size
        self.generation = checkpoint.generation_settings(
            options.generation_config, options.override_generation_config
        )
        loaded = load_tokenizer(checkpoint.folder)
        self.tokenizer = Tokenizer(loaded.backend)
        self.template = read_chat_template(loaded, options)
        # A chat model's config may lack the token that its template ends a turn with.
        turn_end = self.tokenizer.token_id(self.template.special_tokens.get("eos_token", ""))
        extra = [turn_end] if turn_end is not None and turn_end < self.vocab_size else []
        eos_token_ids = [*checkpoint.eos_token_ids, *self.generation.eos_token_ids, *extra]
        self.eos_token_ids = tuple(dict.fromkeys(eos_token_ids))
        self.always_splits_reasoning = bool(options.reasoning_parser)
        self._max_chars = self.max_model_len * limits.MAX_CHARS_PER_TOKEN
        self._max_logprobs = options.logprobs_limit
        self._seeds = random.SystemRandom() if options.seed is None else random.Random(options.seed)
        self._control_tokens = functools.lru_cache(maxsize=8)(self._find_control_tokens)
        for source in self.template.sources:
            self._control_tokens(source)  # So that no request waits for a template's probes.

    def _find_control_tokens(self, source: str) -> ControlTokens:
        return ControlTokens(self.tokenizer, source, learn_traits(source), self.eos_token_ids)

    def is_quick(self, request: Request) -> bool:
        """Whether `prepare` would return or refuse within about a millisecond."""
        prompt, params = request.prompt, request.params
        if may_compile(request) or any(getattr(params, name, None) is not None for name in _SLOW):
            return False
        biases = getattr(params, "logit_bias", None)
        if isinstance(biases, Sized) and len(biases) > _QUICK_LOGIT_BIASES:
            return False
        if isinstance(prompt, Chat):
            return chat_size(prompt, _QUICK_SIZE) <= _QUICK_SIZE
        if isinstance(prompt, str):
            return not _QUICK_SIZE < len(prompt) <= self._max_chars
        return not isinstance(prompt, Sequence) or not (
            4 * _QUICK_SIZE < len(prompt) <= self.max_model_len
        )

    def prepare(self, request: Request) -> Prepared:
        return next(self.prepare_each([request]))

    def prepare_each(
        self, requests: Sequence[Request], left: threading.Event | None = None
    ) -> Iterator[Prepared]:
        """For requests that differ only in their prompts. Compiling stops once `left` is set."""
        if not is_request_id(requests[0].request_id):
            problem = f"must be 1 to {limits.MAX_REQUEST_ID_CHARS} visible ASCII characters."
            raise InvalidRequestError("request_id", problem)
        params = validate(requests[0].params, self.vocab_size, self._max_logprobs)
        params = with_model_defaults(params, self.generation)
        options = TextOptions(
            stop=tuple(params.stop or ()),
            stop_token_ids=frozenset(params.stop_token_ids or ()),
            include_stop=params.include_stop_str_in_output,
            skip_special_tokens=params.skip_special_tokens,
            detokenize=params.detokenize,
        )
        shared: tuple[AnswerPlan, Sampling] | None = None
        for request in requests:
            tokenized = self.tokenize(request)
            tokens, text = tokenized.tokens, tokenized.text
            max_tokens = self._max_tokens(request, params, len(tokens))
            plan, sampling = shared = shared or self._plan(request.prompt, text, params, left)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            sampling = replace(sampling, max_tokens=max_tokens, seed=seed)
            sampling = with_model_rules(sampling, params, tokens, self.generation)
            echo = self._echo(request.prompt, params, tokens, text)
            if echo != options.echo or plan.marker_ids:
                options = replace(options, echo=echo, marker_ids=plan.marker_ids)
            salt, reader = params.cache_salt or "", plan.new_reader if params.detokenize else None
            yield Prepared(
                request,
                tokens,
                text,
                sampling,
                params.n,
                salt,
                options,
                reader,
                plan.call_ids,
                states_seed=params.seed is not None,
                notes=tokenized.notes,
            )

    def _plan(
        self, prompt: Prompt, text: str | None, params: SamplingParams, left: threading.Event | None
    ) -> tuple[AnswerPlan, Sampling]:
        plan = AnswerPlan(params.structured_outputs)
        if isinstance(prompt, Chat):
            assert text is not None
            traits, splits = self.template.traits(prompt), self.always_splits_reasoning
            plan = plan_answer(prompt, text, params, traits, self.tokenizer, splits)
        elif params.thinking_token_budget is not None:
            raise InvalidRequestError("thinking_token_budget", "needs a chat.")
        grammar = compile_grammar(plan.constraint, plan.frame, left)
        return plan, self._sampling(params, plan, grammar)

    def _echo(
        self, prompt: Prompt, params: SamplingParams, tokens: Tokens, text: str | None
    ) -> str:
        if not params.detokenize:
            return ""
        if params.echo:
            is_whole = params.truncate_prompt_tokens is None
            return text if text and is_whole else self.tokenizer.decode(tokens)
        return echo_of(prompt) if isinstance(prompt, Chat) and prompt.echo else ""

    def tokenize(self, request: Request) -> TokenizedPrompt:
        """Turns a request's prompt into tokens. A text or a chat may pass the context."""
        prompt = request.prompt
        kept = self._kept(request.params)
        if not isinstance(prompt, Chat | str):
            ids = checks.items("prompt", prompt)
            ids = ids[-kept:] if kept else ids
            self._check_length("prompt", len(ids))
            return TokenizedPrompt(checks.token_ids("prompt", ids, self.vocab_size))

        special = request.add_special_tokens
        if special is not None:
            special = checks.flag("add_special_tokens", special)
        if isinstance(prompt, Chat):
            budget = _setting(request.params, "thinking_token_budget", 0)
            whole = self._tokenize_chat(prompt, budget, add_special_tokens=special is True)
        else:
            whole = self._tokenize_text(prompt, add_special_tokens=special is not False)
        if whole.tokens.max(initial=0) >= self.vocab_size:
            raise InvalidRequestError(_field(request), "has a token that the model does not have.")
        return replace(whole, tokens=whole.tokens[-kept:]) if kept else whole

    def _tokenize_text(self, prompt: str, add_special_tokens: bool) -> TokenizedPrompt:
        """Takes a raw prompt for its caller's own template, control tokens and all."""
        if len(prompt) > self._max_chars:
            limit = f"{self._max_chars} characters"
            raise past_context("prompt", limit, f"the prompt has {len(prompt)}")
        text = checks.text("prompt", prompt)
        self._check_cost("prompt", text, self.tokenizer.encode)
        return TokenizedPrompt(self.tokenizer.encode(text, add_special_tokens), text)

    def _tokenize_chat(
        self, chat: Chat, thinking_budget: int | None, add_special_tokens: bool
    ) -> TokenizedPrompt:
        controls = self._control_tokens(self.template.source_for(chat))
        rendered = self.template.render(chat, controls, self._max_chars, thinking_budget)
        self._check_cost("messages", rendered.text, self.tokenizer.encode)
        tokens = self.tokenizer.encode(rendered.text, add_special_tokens)
        if controls.are_the_templates(tokens, rendered.marked):
            return TokenizedPrompt(tokens, rendered.text, rendered.notes)
        # The caller's text spells a control token. As text, that takes more tokens.
        text = unmark(rendered.marked)
        self._check_cost("messages", text, controls.encode_as_text)
        tokens = controls.encode(rendered.marked, add_special_tokens)
        return TokenizedPrompt(tokens, text, rendered.notes)

    def _kept(self, params: SamplingParams) -> int | None:
        """How many of a prompt's last tokens to keep."""
        if (wanted := _setting(params, "truncate_prompt_tokens", -1)) != -1:
            return wanted
        max_tokens = _setting(params, "max_tokens", 0)
        return max(self.max_model_len - (1 if max_tokens is None else max_tokens), 1)

    def _check_cost(self, field: str, text: str, encode: Callable[[str, bool], Tokens]) -> None:
        """Finds a text that is far too long, without the memory that tokenising it whole takes."""
        size = len(text.encode())
        max_bytes = max(limits.MAX_TEXT_BYTES, self.max_model_len * limits.MAX_BYTES_PER_TOKEN)
        if size > max_bytes:
            raise past_context(field, f"{max_bytes} bytes", f"the prompt has {size}")
        if size <= _LONG_TEXT_BYTES:
            return
        count, max_count = 0, max(limits.MAX_TEXT_TOKENS, self.max_model_len)
        for start in range(0, len(text), _PIECE_CHARS):
            count += len(encode(text[start : start + _PIECE_CHARS], False))
            if (count := count - _TOKENS_A_CUT) > max_count:
                raise self._past_context(field, f"the prompt has more than {max_count}")

    def _check_length(self, field: str, num_tokens: int) -> None:
        if num_tokens > self.max_model_len:
            raise self._past_context(field, f"the prompt has {num_tokens}")

    def _past_context(self, field: str, problem: str) -> InvalidRequestError:
        return past_context(field, f"{self.max_model_len} tokens", problem)

    def _max_tokens(self, request: Request, params: SamplingParams, num_tokens: int) -> int:
        field = _field(request)
        if num_tokens == 0 or (isinstance(request.prompt, str) and not request.prompt):
            raise InvalidRequestError(field, "must not be empty.")
        self._check_length(field, num_tokens)
        room, wanted = self.max_model_len - num_tokens, params.max_tokens
        if room == 0 and wanted != 0:
            raise self._past_context(field, "the prompt has as many, which leaves no room")
        if wanted is not None and wanted > room and not request.fit_max_tokens:
            problem = f"the prompt has {num_tokens} and {wanted} more are asked for"
            raise self._past_context("max_tokens", problem)
        max_tokens = room if wanted is None else min(wanted, room)
        if params.min_tokens > max_tokens:
            raise InvalidRequestError("min_tokens", f"must be at most max_tokens, {max_tokens}.")
        return max_tokens

    def _sampling(self, params: SamplingParams, plan: AnswerPlan, grammar: str | None) -> Sampling:
        """Without `max_tokens` and `seed`, which each prompt has for itself."""

        def setting(name: str, neutral: float) -> float:
            value = getattr(params, name)
            return float(self.generation.defaults.get(name, neutral) if value is None else value)

        eos = () if params.ignore_eos else (*self.eos_token_ids, *plan.end_ids)
        prompt_logprobs = params.prompt_logprobs
        if prompt_logprobs is None and params.echo:
            prompt_logprobs = params.logprobs
        greedy = Sampling(
            max_tokens=0,
            min_tokens=params.min_tokens,
            stop_token_ids=tuple(dict.fromkeys([*eos, *(params.stop_token_ids or ())])),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=setting("repetition_penalty", 1),
            logit_bias=tuple((params.logit_bias or {}).items()),
            logprobs=params.logprobs,
            prompt_logprobs=prompt_logprobs,
            grammar=grammar,
            allowed_token_ids=tuple(params.allowed_token_ids or ()),
            bad_words=(*self._spellings(params.bad_words or ()), *plan.barred),
            thinking_budget=plan.budget,
        )
        temperature, top_p = setting("temperature", 1), setting("top_p", 1)
        top_k = int(setting("top_k", 0))
        # The best token alone has a probability of at least 1 / vocabulary.
        if temperature < _GREEDY_TEMPERATURE or top_k == 1 or top_p * self.vocab_size <= 1:
            return greedy
        top_k = top_k if 0 < top_k < self.vocab_size else 0
        min_p = setting("min_p", 0)
        return replace(greedy, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)

    def _spellings(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """Each word's tokens, at the start of a text and after a space."""
        bare = [word.lstrip(" ") or word for word in words]
        spelled = (self.tokenizer.encode(gap + word, False) for word in bare for gap in ("", " "))
        known = (ids for ids in spelled if len(ids) and ids.max() < self.vocab_size)
        return list(dict.fromkeys(tuple(ids.tolist()) for ids in known))


def may_compile(request: Request) -> bool:
    """Whether preparing the request may need a grammar."""
    if getattr(request.params, "structured_outputs", None) is not None:
        return True
    return isinstance(request.prompt, Chat) and may_be_enforced(request.prompt)


def _setting(params: object, name: str, low: int) -> int | None:
    """For `tokenize`, which is also called with parameters that nothing has checked."""
    value = getattr(params, name, None)
    return None if value is None else checks.integer(name, value, low)


def is_request_id(value: object) -> bool:
    return isinstance(value, str) and bool(_REQUEST_ID.fullmatch(value))


def _field(request: Request) -> str:
    return "messages" if isinstance(request.prompt, Chat) else "prompt"
