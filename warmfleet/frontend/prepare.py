"""Checks a request against a model and tokenises it. Needs neither weights nor a backend."""

import functools
import hashlib
import json
import random
import re
import threading
from collections.abc import Iterator, Sequence, Sized
from dataclasses import asdict
from typing import NamedTuple

from warmfleet.api import checks, limits
from warmfleet.api.conversation import Media, chat_size, echo_of, image_sources
from warmfleet.api.params import SamplingParams
from warmfleet.api.request import Chat, Prompt, Request
from warmfleet.api.validation import validate, validate_integer
from warmfleet.chat.answer_plan import AnswerPlan, plan_answer
from warmfleet.chat.control_tokens import ControlTokens, unmark
from warmfleet.chat.grammar import compile_grammar
from warmfleet.chat.pieces import EncodeEach, PieceCutter
from warmfleet.chat.template import read_chat_template
from warmfleet.chat.template_traits import learn_traits
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.chat.tools import may_be_enforced
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError, past_context
from warmfleet.core.memo import Memo, MemoTable
from warmfleet.core.options import PromptOptions
from warmfleet.core.ownership import Owner
from warmfleet.frontend.fairness import WorkKind
from warmfleet.frontend.images import LoadedImage, image_loader, is_remote, spans_from
from warmfleet.frontend.pooling import PoolingPreparer, is_short, refuse_other_task
from warmfleet.frontend.prepared import Prepared, TokenizedPrompt
from warmfleet.frontend.sampling import SharedSampling, with_model_defaults
from warmfleet.models import Checkpoint
from warmfleet.models.tokenizer import load_tokenizer
from warmfleet.wire.generation import ImageSpan

# A request within these bounds is prepared in under a millisecond, so it needs no thread.
_QUICK_CHARS = 2048
_QUICK_TOKEN_IDS = 8192
_QUICK_LOGIT_BIASES = 256
_SLOW_PARAMS = ("allowed_token_ids", "bad_words", "truncate_prompt_tokens")

# A longer text may be as many tokens, which take 300 bytes of memory each while it is tokenised.
# So its tokens are first counted a slice at a time.
_LONG_TEXT_BYTES = 2**19
_SLICE_CHARS = 2**15
_TOKENS_PER_CUT = 16  # more than cutting a text in two can add to its count

_REQUEST_ID = re.compile(rf"[!-~]{{1,{limits.MAX_REQUEST_ID_CHARS}}}")


_NO_PARAMS = object()


class _SharedPlan(NamedTuple):
    """Holds what follows from a request's parameters, whatever the tokens of its prompt."""

    plan: AnswerPlan
    sampling: SharedSampling


class _Encoded(NamedTuple):
    """Holds a text's or a chat's own tokens, before any are added or cut off."""

    tokens: Tokens
    text: str
    notes: tuple[str, ...] = ()
    images: tuple[LoadedImage, ...] = ()  # in the order in which the request has them
    shown_images: tuple[LoadedImage, ...] = ()  # the same, in the order of the tokens


class Preparer:
    """Turns requests for one model into `Prepared` ones.

    It raises `InvalidRequestError` for whatever is wrong. Threads may share it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: PromptOptions | None = None,
        max_model_len: int | None = None,
        memos: MemoTable | None = None,
    ) -> None:
        options = options or PromptOptions()
        self.model_name = next(iter(options.served_names), checkpoint.name)
        self.max_model_len = max_model_len or checkpoint.config.max_positions
        self.vocab_size = checkpoint.config.vocab_size
        self.generation = checkpoint.generation_settings(
            options.generation_config, options.override_generation_config
        )
        loaded = load_tokenizer(checkpoint.folder)
        self.tokenizer = Tokenizer(loaded.backend, generates=checkpoint.pooling is None)
        self._images = image_loader(checkpoint, self.tokenizer, options, self.max_model_len)
        self.template = read_chat_template(
            loaded, options, self._images.marker if self._images else None
        )
        self._pooling: PoolingPreparer | None = None
        if checkpoint.pooling is not None:
            self._pooling = PoolingPreparer(
                checkpoint, loaded.backend, self.template, self.max_model_len
            )
        self.eos_token_ids = self._find_eos_token_ids(checkpoint)
        self.always_splits_reasoning = bool(options.reasoning_parser)
        self.memos = memos or MemoTable(int(options.tokenizer_cache_mb * 2**20))
        self._max_chars = self.max_model_len * limits.MAX_CHARS_PER_TOKEN
        self._max_logprobs = options.logprobs_limit
        self._seeds = random.Random(options.seed)
        self._control_tokens = functools.lru_cache(maxsize=8)(self._find_control_tokens)
        for source in self.template.sources:
            self._control_tokens(source)  # No request should wait for a template's probes.
        # Whatever template a raw prompt follows, it ends its turns or its documents with these.
        ends = self.tokenizer.special_ids.intersection(self.eos_token_ids)
        self._text_cutter = PieceCutter(self.tokenizer, ends)

    def _find_eos_token_ids(self, checkpoint: Checkpoint) -> tuple[int, ...]:
        token_ids = [*checkpoint.eos_token_ids, *self.generation.eos_token_ids]
        # A chat model's config may lack the token that its template ends a turn with.
        turn_end = self.tokenizer.token_id(self.template.special_tokens.get("eos_token", ""))
        if turn_end is not None and turn_end < self.vocab_size:
            token_ids.append(turn_end)
        return tuple(dict.fromkeys(token_ids))

    def _find_control_tokens(self, source: str) -> ControlTokens:
        image_ids = self._images.token_ids if self._images else ()
        traits = learn_traits(source)
        return ControlTokens(self.tokenizer, source, traits, self.eos_token_ids, image_ids)

    def memo_for(self, request: Request) -> Memo:
        """Returns the request's view of what its tenant and salt have had tokenised and hashed."""
        stores = getattr(request.params, "cache_store", None) is True
        return self.memos.memo_of(owner_of(request), stores)

    def work_kind(self, request: Request) -> WorkKind:
        """Names the slowest thing that preparing the request may have to do."""
        sources: Sequence[object] = ()
        if self._images is not None:
            prompt = request.prompt
            sources = image_sources(prompt) if isinstance(prompt, Chat) else request.images
        if sources:
            return "download" if any(map(is_remote, sources)) else "decode"
        return "compile" if may_compile(request) else "tokenize"

    def is_quick(self, request: Request) -> bool:
        """Says whether `prepare` would return or refuse within about a millisecond."""
        if request.pooling is not None:
            return is_short(request, _QUICK_CHARS)
        if self.work_kind(request) != "tokenize" or _has_slow_params(request.params):
            return False
        prompt = request.prompt
        if isinstance(prompt, Chat):
            return chat_size(prompt, _QUICK_CHARS) <= _QUICK_CHARS
        # A prompt that is past the limit, or of a wrong type, is refused at once.
        if isinstance(prompt, str):
            return len(prompt) <= _QUICK_CHARS or len(prompt) > self._max_chars
        if isinstance(prompt, Sequence):
            return len(prompt) <= _QUICK_TOKEN_IDS or len(prompt) > self.max_model_len
        return True

    def prepare(self, request: Request) -> Prepared:
        """Validates a request, tokenises its prompt and fills in the model's defaults."""
        return next(self.prepare_each([request]))

    def prepare_each(
        self,
        requests: Sequence[Request],
        left: threading.Event | None = None,
        memo: Memo | None = None,
    ) -> Iterator[Prepared]:
        """Prepares requests one by one.

        Neighbours that have the same object as their parameters share its validation, and unless
        they are chats its grammar too. Compiling stops when `left` is set, which says that the
        caller has gone.
        """
        given: object = _NO_PARAMS
        shared: _SharedPlan | None = None
        for request in requests:
            refuse_other_task(self.model_name, self._pooling is not None, request)
            if not is_request_id(request.request_id):
                problem = f"must be 1 to {limits.MAX_REQUEST_ID_CHARS} visible ASCII characters."
                raise InvalidRequestError("request_id", problem)
            if request.params is not given:
                given = request.params
                params = validate(request.params, self.vocab_size, self._max_logprobs)
                params = with_model_defaults(params, self.generation)
                shared = None
            if self._pooling is not None:
                yield self._pooling.prepare(request, params)
                continue
            prompt = self.tokenize(request, memo)
            max_tokens = self._max_tokens(request, params, len(prompt.tokens))
            # This comes last, so that no grammar is compiled for a prompt that is refused.
            own = shared
            if own is None or isinstance(request.prompt, Chat):
                own = self._plan(request.prompt, prompt.text, params, left)
            if not isinstance(request.prompt, Chat):
                shared = own
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            yield Prepared(
                request=request,
                params=params,
                prompt=prompt,
                plan=own.plan,
                sampling=own.sampling.for_prompt(prompt.tokens, max_tokens, seed),
                echo=self._echo(request.prompt, params, prompt),
            )

    def _plan(
        self, prompt: Prompt, text: str | None, params: SamplingParams, left: threading.Event | None
    ) -> _SharedPlan:
        """Decides how the answers are constrained, read and sampled."""
        if isinstance(prompt, Chat):
            assert text is not None
            traits = self.template.traits(prompt)
            splits = self.always_splits_reasoning
            plan = plan_answer(prompt, text, params, traits, self.tokenizer, splits)
        elif params.thinking_token_budget is not None:
            raise InvalidRequestError("thinking_token_budget", "needs a chat.")
        else:
            plan = AnswerPlan(params.structured_outputs)
        sampling = SharedSampling(
            params,
            plan,
            compile_grammar(plan.constraint, plan.frame, left),
            model=self.generation,
            tokenizer=self.tokenizer,
            eos_token_ids=self.eos_token_ids,
            vocab_size=self.vocab_size,
        )
        return _SharedPlan(plan, sampling)

    def _echo(self, prompt: Prompt, params: SamplingParams, tokenized: TokenizedPrompt) -> str:
        """Returns the text that each answer starts with."""
        if not params.detokenize:
            return ""
        if params.echo:
            if tokenized.text and params.truncate_prompt_tokens is None:
                return tokenized.text
            return self.tokenizer.decode(tokenized.tokens)
        if isinstance(prompt, Chat) and prompt.echo:
            return echo_of(prompt)
        return ""

    def tokenize(
        self, request: Request, memo: Memo | None = None, loaded: tuple[LoadedImage, ...] = ()
    ) -> TokenizedPrompt:
        """Turns a request's prompt into tokens. A text or a chat may come out past the context.

        It also serves requests that generate nothing, so it checks only the parameters it reads.
        A caller whose request may be forgotten meanwhile takes `memo_for` it beforehand. One
        that has the images of this chat `loaded` already spares them a second download.
        """
        prompt = request.prompt
        num_kept = self._num_kept(request.params)
        if request.images and not isinstance(prompt, str):
            raise InvalidRequestError("multi_modal_data", "needs a prompt that is text.")
        if not isinstance(prompt, Chat | str):
            ids = checks.items("prompt", prompt)
            ids = ids[-num_kept:] if num_kept else ids
            self._check_length("prompt", len(ids))
            return TokenizedPrompt(checks.token_ids("prompt", ids, self.vocab_size))

        special = request.add_special_tokens
        if special is None:
            special = isinstance(prompt, str)
        special = checks.flag("add_special_tokens", special)
        memo = memo or self.memo_for(request)
        if isinstance(prompt, Chat):
            budget = validate_integer(request.params, "thinking_token_budget")
            whole = self._tokenize_chat(prompt, budget, memo, loaded)
        else:
            whole = self._tokenize_text(prompt, request.images, memo)
        tokens = self.tokenizer.with_special_tokens(whole.tokens) if special else whole.tokens
        if len(tokens) and tokens[tokens.argmax()] >= self.vocab_size:
            raise InvalidRequestError(_field(request), "has a token that the model does not have.")
        start = max(len(tokens) - num_kept, 0) if num_kept else 0
        spans: tuple[ImageSpan, ...] = ()
        if self._images and whole.shown_images:
            spans = self._images.spans(_field(request), tokens, whole.shown_images)
            spans = spans_from(start, spans)
        return TokenizedPrompt(tokens[start:], whole.text, whole.notes, whole.images, spans)

    def _tokenize_text(self, prompt: str, sources: Sequence[object], memo: Memo) -> _Encoded:
        """Tokenises a raw prompt. It is its caller's own template, so control tokens count."""
        if len(prompt) > self._max_chars:
            limit = f"{self._max_chars} characters"
            raise past_context("prompt", limit, f"the prompt has {len(prompt)}")
        text = checks.text("prompt", prompt)
        encode = self._bounded("prompt", text, self.tokenizer.encode_each)
        if not sources:
            return _Encoded(self._text_cutter.encode(text, encode, memo), text)

        field = "multi_modal_data"
        if self._images is None:
            raise InvalidRequestError(field, "has an image; this model reads only text.")
        num_markers = text.count(self._images.marker)
        if num_markers != len(sources):
            problem = (
                f"has {len(sources)} images for {num_markers} {self._images.marker} in the prompt."
            )
            raise InvalidRequestError(field, problem)
        media = [Media("image", f"{field}.image[{at}]", each) for at, each in enumerate(sources)]
        images = self._images.load(field, text, media, memo)
        text = self._images.expand(text, images)
        return _Encoded(self._text_cutter.encode(text, encode, memo), text, (), images, images)

    def _tokenize_chat(
        self, chat: Chat, thinking_budget: int | None, memo: Memo, loaded: tuple[LoadedImage, ...]
    ) -> _Encoded:
        """Renders and tokenises a chat, so that only the template writes control tokens."""
        controls = self._control_tokens(self.template.source_for(chat))
        rendered = self.template.render(chat, controls, self._max_chars, thinking_budget)
        text = rendered.text
        marked = rendered.marked
        encode = self._bounded("messages", text, self.tokenizer.encode_each)
        shown: tuple[LoadedImage, ...] = ()
        if self._images and rendered.images:
            order = rendered.image_order
            if not loaded:
                in_order = [rendered.images[number] for number in order]
                by_number = dict(
                    zip(order, self._images.load("messages", marked, in_order, memo), strict=True)
                )
                loaded = tuple(by_number[number] for number in sorted(order))
            shown = tuple(loaded[number] for number in order)
            marked = self._images.expand(marked, shown)
            # If the caller's text spells the marker too, only the marked text tells which is which.
            is_plain = text.count(self._images.marker) == len(shown)
            text = self._images.expand(text, shown) if is_plain else unmark(marked)

        tokens = controls.plain_cutter.encode(text, encode, memo)
        if not controls.are_all_from_template(tokens, marked):
            # The caller's text spells a control token. As text, that takes more tokens.
            text = unmark(marked)
            encode = self._bounded("messages", unmark(rendered.marked), controls.encode_marked)
            tokens = controls.marked_cutter.encode(marked, encode, memo)
        return _Encoded(tokens, text, rendered.notes, loaded, shown)

    def render(self, chat: Chat, thinking_budget: int | None) -> str:
        """Returns the text of a chat's prompt."""
        controls = self._control_tokens(self.template.source_for(chat))
        return self.template.render(chat, controls, self._max_chars, thinking_budget).text

    def _num_kept(self, params: SamplingParams) -> int | None:
        """Returns how many of a prompt's last tokens to keep, or None for all of them."""
        wanted = validate_integer(params, "truncate_prompt_tokens")
        if wanted != -1:
            return wanted
        max_tokens = validate_integer(params, "max_tokens")
        room_for_answer = 1 if max_tokens is None else max_tokens
        return max(self.max_model_len - room_for_answer, 1)

    def _bounded(self, field: str, text: str, encode_each: EncodeEach) -> EncodeEach:
        """Returns a way to encode the pieces of `text` that refuses it if it is far too long.

        It does so without the memory and the time that tokenising all of the text would take.
        """
        size = len(text) if text.isascii() else len(text.encode())
        max_bytes = max(limits.MAX_TEXT_BYTES, self.max_model_len * limits.MAX_BYTES_PER_TOKEN)
        if size > max_bytes:
            raise past_context(field, f"{max_bytes} bytes", f"the prompt has {size}")
        if size <= _LONG_TEXT_BYTES:
            return encode_each
        max_count = max(limits.MAX_TEXT_TOKENS, self.max_model_len)
        num_encoded = 0

        def check(count: int) -> None:
            if count > max_count:
                raise self._past_context(field, f"the prompt has more than {max_count}")

        def encode_within_bound(pieces: list[str]) -> list[Tokens]:
            nonlocal num_encoded
            estimate = 0
            for piece in pieces:
                if len(piece.encode()) > _LONG_TEXT_BYTES:
                    for start in range(0, len(piece), _SLICE_CHARS):
                        [tokens] = encode_each([piece[start : start + _SLICE_CHARS]])
                        estimate += len(tokens) - _TOKENS_PER_CUT
                        check(estimate)
            encoded = encode_each(pieces)
            num_encoded += sum(len(tokens) - 1 for tokens in encoded)  # Neighbours share a token.
            check(num_encoded)
            return encoded

        return encode_within_bound

    def _check_length(self, field: str, num_tokens: int) -> None:
        if num_tokens > self.max_model_len:
            raise self._past_context(field, f"the prompt has {num_tokens}")

    def _past_context(self, field: str, problem: str) -> InvalidRequestError:
        return past_context(field, f"{self.max_model_len} tokens", problem)

    def _max_tokens(self, request: Request, params: SamplingParams, num_tokens: int) -> int:
        """Returns the most tokens that an answer may have, or refuses what does not fit."""
        field = _field(request)
        if num_tokens == 0 or (isinstance(request.prompt, str) and not request.prompt):
            raise InvalidRequestError(field, "must not be empty.")
        self._check_length(field, num_tokens)
        room = self.max_model_len - num_tokens
        wanted = params.max_tokens
        if room == 0 and wanted != 0:
            raise self._past_context(field, "the prompt has as many, which leaves no room")
        if wanted is not None and wanted > room and not request.fit_max_tokens:
            problem = f"the prompt has {num_tokens} and {wanted} more are asked for"
            raise self._past_context("max_tokens", problem)
        max_tokens = room if wanted is None else min(wanted, room)
        if params.min_tokens > max_tokens:
            raise InvalidRequestError("min_tokens", f"must be at most max_tokens, {max_tokens}.")
        return max_tokens


def settings_digest(preparer: Preparer, checkpoint: Checkpoint, options: PromptOptions) -> str:
    """Returns a digest of the chat template and the generation config that are in force.

    These shape a model's answers, beside all that its fingerprint covers. Batch jobs store the
    digest, so it must stay the same for the same settings in every release.
    """
    settings = asdict(preparer.generation) | {
        "eos_token_ids": sorted(preparer.eos_token_ids),
        "chat_templates": preparer.template.sources,
        "chat_template_kwargs": options.default_chat_template_kwargs,
        "special_tokens": dict(preparer.template.special_tokens),
        # The fingerprint of a Llama-like model does not say which of its layers have a window.
        "windows": [each.window for each in checkpoint.config.attentions.values()],
    }
    # Leaving out what is not set lets a later release add a setting, and keep these digests.
    in_force = {name: value for name, value in settings.items() if value}
    return hashlib.sha256(json.dumps(in_force, sort_keys=True).encode()).hexdigest()[:32]


def may_compile(request: Request) -> bool:
    """Says whether preparing the request may need a grammar to be compiled."""
    if getattr(request.params, "structured_outputs", None) is not None:
        return True
    return isinstance(request.prompt, Chat) and may_be_enforced(request.prompt)


def owner_of(request: Request) -> Owner:
    """Returns whose a request is. Nothing has checked it yet, and a wrong salt is refused later."""
    salt = getattr(request.params, "cache_salt", None)
    is_salt = isinstance(salt, str) and len(salt) <= limits.MAX_SALT_CHARS
    return Owner.of(request.tenant, salt if is_salt else "")


def _has_slow_params(params: object) -> bool:
    """Says whether parameters may be slow to prepare. Nothing has checked them yet."""
    if any(getattr(params, name, None) is not None for name in _SLOW_PARAMS):
        return True
    biases = getattr(params, "logit_bias", None)
    return isinstance(biases, Sized) and len(biases) > _QUICK_LOGIT_BIASES


def is_request_id(value: object) -> bool:
    """Says whether a value can name a request in logs and headers."""
    return isinstance(value, str) and bool(_REQUEST_ID.fullmatch(value))


def _field(request: Request) -> str:
    """Returns the name of the field that holds the request's prompt, for an error."""
    return "messages" if isinstance(request.prompt, Chat) else "prompt"
