"""Checks and tokenises a text to embed, or a pair to score, as the model's own files say."""

import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import tokenizers

from warmfleet.api import checks, limits
from warmfleet.api.params import PoolingParams, SamplingParams
from warmfleet.api.pooling import validate_pooling
from warmfleet.api.request import Request
from warmfleet.chat.answer_plan import AnswerPlan
from warmfleet.chat.jinja import TemplateFailedError, run_template
from warmfleet.chat.template import ChatTemplate
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.errors import InvalidRequestError, ModelError, past_context
from warmfleet.frontend.prepared import Prepared, TokenizedPrompt
from warmfleet.models import Checkpoint
from warmfleet.wire.generation import Pooling, Sampling

# The prompt that Qwen3-Reranker was trained on. Its first release has it in no file. The empty
# expression keeps Jinja from dropping the last line break.
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ instruction or 'Given a web search query, retrieve relevant "
    "passages that answer the query' }}\n<Query>: {{ messages[-2].content }}\n"
    "<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n{{ '' }}"
)
_HAS_PAIR_ROLES = re.compile(r"""(?=.*["']query["'])(?=.*["']document["'])""", re.DOTALL)
_MAX_TEMPLATE_CHARS = 2**16
_GAP = "\0"  # around the name of a text that goes into a rendered template
_LEAST_CHARS = 2**16  # A text may have so many, however short the context.


def refuse_other_task(model: str, pools: bool, request: Request) -> None:
    """Refuses to generate with a model that `pools`, and to embed or score with any other."""
    if pools and request.pooling is None:
        problem = "gives embeddings or scores, and generates no text."
        raise _other_task(f"{model!r} {problem}")
    if not pools and request.pooling is not None:
        problem = "generates text; it gives embeddings or scores only with --runner pooling."
        raise _other_task(f"{model!r} {problem}")


def _other_task(problem: str) -> InvalidRequestError:
    # A refusal of the field `model` would tell a batch job that its model is gone.
    return InvalidRequestError("request", f"the model {problem}")


def is_short(request: Request, max_chars: int) -> bool:
    """Says whether a pooling request has only short texts. Nothing has checked it yet."""
    assert request.pooling is not None
    texts = (request.prompt, request.pooling.query, request.pooling.params.instruction)
    return sum(len(text) for text in texts if isinstance(text, Sized)) <= max_chars


class _Frame(NamedTuple):
    """The special tokens that a tokenizer puts around one text, or around a pair."""

    before: list[int]
    between: list[int]
    after: list[int]

    @classmethod
    def of(cls, encoding: tokenizers.Encoding) -> Self:
        """Learns them from the encoding of one or two sample texts."""
        owners = encoding.sequence_ids  # the text that each token is from; None for a special one
        places = [index for index, owner in enumerate(owners) if owner is not None]
        start = places[0]
        end = places[-1] + 1
        between = [encoding.ids[index] for index in range(start, end) if owners[index] is None]
        return cls(encoding.ids[:start], between, encoding.ids[end:])

    @property
    def num_tokens(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class _PairTemplate:
    """Writes a query and a document into a decoder's prompt, whose template alone has controls.

    The template is rendered once, with gaps for the texts, and cut at its added tokens, where the
    tokenizer cuts too. The pieces between those are filled and tokenised as plain text. So a pair
    gets the ids that its whole prompt would, but a document cannot end the turn and answer "yes".
    """

    def __init__(self, template: ChatTemplate, source: str, tokenizer: Tokenizer) -> None:
        self.plain = tokenizer.without_added_tokens()
        self._added = {token.content: number for number, token in tokenizer.added_tokens.items()}
        longest_first = sorted(self._added, key=len, reverse=True)
        cuts = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._pieces = {
            is_instructed: cuts.split(self._render(template, source, is_instructed))
            for is_instructed in (False, True)
        }
        # The token that opens the prompt, if one does.
        before, first, *_ = (*self._pieces[False], "")
        self.opening = "" if before else first

    @staticmethod
    def _render(template: ChatTemplate, source: str, is_instructed: bool) -> str:
        """Renders the template with the messages that sentence-transformers and vLLM give it."""
        gaps = {role: f"{_GAP}{role}{_GAP}" for role in ("system", "query", "document")}
        roles = list(gaps) if is_instructed else ["query", "document"]
        messages = [{"role": role, "content": gaps[role]} for role in roles]
        variables = {**template.special_tokens, "messages": messages}
        if is_instructed:
            variables["instruction"] = gaps["system"]
        try:
            rendered = run_template(source, variables, _MAX_TEMPLATE_CHARS)
        except TemplateFailedError as error:
            raise ModelError(f"Given a query and a document, {error.problem}") from None
        if gaps["query"] not in rendered or rendered.count(gaps["document"]) != 1:
            raise ModelError("The chat template must write a query, and its document once.")
        return rendered

    def encode(self, instruction: str, query: str, document: str) -> list[int]:
        """Returns the ids of a pair's whole prompt."""
        texts = {"system": instruction, "query": query, "document": document}
        token_ids = []
        for piece in self._pieces[bool(instruction)]:
            if piece in self._added:
                token_ids.append(self._added[piece])
            elif piece:
                parts = piece.split(_GAP)
                parts[1::2] = [texts[name] for name in parts[1::2]]
                token_ids += _encode(self.plain, "".join(parts))
        return token_ids

    def first_tokens(self, text: str, count: int) -> str:
        """Returns the part of a text that makes its first `count` tokens."""
        offsets = self.plain.encode_batch([text])[0].offsets
        return text if count >= len(offsets) else text[: offsets[max(count, 0)][0]]


@dataclass(frozen=True, slots=True)
class _Room:
    """Says how long one request's prompt may be, and what becomes of a longer one."""

    field: str
    num_tokens: int
    may_cut: bool

    def text(self, field: str, value: object) -> str:
        """Checks a text, and spares the tokenizer one that is far too long."""
        text = checks.text(field, value)
        most = max(self.num_tokens * limits.MAX_CHARS_PER_TOKEN, _LEAST_CHARS)
        most = min(most, limits.MAX_TEXT_BYTES)
        if len(text) > most and not self.may_cut:
            raise past_context(field, f"{most} characters", f"the text has {len(text)}")
        return text[:most]

    def check(self, num_tokens: int, num_fixed: int) -> None:
        """Refuses a prompt that is too long, unless it may be cut and not all of it is fixed."""
        if num_tokens <= self.num_tokens:
            return
        if not self.may_cut:
            problem = f"this input has {num_tokens}; truncate_prompt_tokens -1 would cut it"
            raise past_context(self.field, f"{self.num_tokens} tokens", problem)
        if num_fixed >= self.num_tokens:
            problem = f"cannot be cut to {self.num_tokens} tokens, since {num_fixed} have to stay."
            raise InvalidRequestError(self.field, problem)


class _Tokenized(NamedTuple):
    """A prompt's ids, with what a worker has to know of its parts."""

    token_ids: list[int]
    pair_start: int = 0
    num_skipped: int = 0


class PoolingPreparer:
    """Turns the requests for a model that embeds or scores into `Prepared` ones.

    It raises `InvalidRequestError` for whatever is wrong. Threads may share it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: tokenizers.Tokenizer,
        template: ChatTemplate,
        max_model_len: int,
    ) -> None:
        assert checkpoint.pooling is not None
        config = checkpoint.pooling
        self._config = config
        self._backend = backend
        self._max_model_len = max_model_len
        self._vocab_size = checkpoint.config.vocab_size
        self._embedding_size = config.embedding_size(checkpoint.config.hidden_size)
        self._text_frame = _Frame.of(backend.encode("one 1"))
        sample_pair = backend.encode("one 1", "two 2")
        self._pair_frame = _Frame.of(sample_pair)
        # Multilingual MiniLM is a BERT with XLM-RoBERTa's tokenizer, whose tokens have one type.
        self._has_token_types = any(sample_pair.type_ids)
        self._pair_template: _PairTemplate | None = None
        if config.score_head is not None and not config.is_encoder:
            source = template.source or ""
            if not _HAS_PAIR_ROLES.match(source):
                is_qwen3 = checkpoint.config.describe().startswith("qwen3 ")
                source = _QWEN3_TEMPLATE if is_qwen3 else ""
            if source:
                tokenizer = Tokenizer(backend, generates=False)
                self._pair_template = _PairTemplate(template, source, tokenizer)

    def prepare(self, request: Request, shared: SamplingParams) -> Prepared:
        """Validates a request and tokenises it. `shared` are its checked sampling parameters."""
        task = request.pooling
        assert task is not None
        params = validate_pooling(task.params)
        if request.images:
            raise InvalidRequestError("multi_modal_data", "cannot be embedded.")
        dimensions = self._dimensions(params, is_score=task.query is not None)
        wanted = params.truncate_prompt_tokens
        limit = self._max_model_len if wanted in (None, -1) else min(wanted, self._max_model_len)
        room = _Room(task.field, limit, may_cut=wanted is not None)
        instruction = room.text("instruction", self._instruction(params))

        if task.query is not None:
            query = room.text("query", task.query)
            document = room.text(task.field, request.prompt)
            pair = self._framed_pair if self._pair_template is None else self._templated_pair
            tokenized = pair(instruction, query, document, params, room)
        else:
            tokenized = self._one_text(instruction, request.prompt, params, room)
        if not tokenized.token_ids:
            raise InvalidRequestError(task.field, "must not be empty.")
        if max(tokenized.token_ids) >= self._vocab_size:
            raise InvalidRequestError(task.field, "has a token that the model does not have.")

        pooling = Pooling(
            is_score=task.query is not None,
            pair_start=tokenized.pair_start,
            num_skipped=min(tokenized.num_skipped, len(tokenized.token_ids) - 1),
            dimensions=dimensions,
            use_activation=params.use_activation,
        )
        return Prepared(
            request=request,
            params=shared,
            prompt=TokenizedPrompt(np.array(tokenized.token_ids, np.int32)),
            plan=AnswerPlan(None),
            sampling=Sampling(max_tokens=0),
            echo="",
            pooling=pooling,
        )

    def _dimensions(self, params: PoolingParams, is_score: bool) -> int:
        """Returns the length of the result, or refuses a kind that the model does not give."""
        if is_score:
            if self._config.score_head is None:
                raise _other_task("is no reranker; it gives only embeddings.")
            if params.dimensions is not None:
                raise InvalidRequestError("dimensions", "is for embeddings.")
            return 1
        size = self._embedding_size
        if not size:
            raise _other_task("is a reranker, and gives no embeddings.")
        if params.max_tokens_per_doc is not None:
            raise InvalidRequestError("max_tokens_per_doc", "is for scores.")
        return checks.integer("dimensions", params.dimensions or size, 1, size)

    def _instruction(self, params: PoolingParams) -> str:
        """Returns the caller's instruction, or else the model's prompt of the name in force."""
        if params.instruction is not None:
            return params.instruction
        prompts = self._config.prompts
        name = params.prompt_name or self._config.default_prompt_name
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InvalidRequestError("prompt_name", f"is not among the model's prompts ({known}).")
        return "" if name is None else prompts[name]

    def _encode(self, text: str) -> list[int]:
        return _encode(self._backend, text.lower() if self._config.lowercases else text)

    def _one_text(
        self, instruction: str, prompt: object, params: PoolingParams, room: _Room
    ) -> _Tokenized:
        frame = _Frame([], [], []) if params.add_special_tokens is False else self._text_frame
        if isinstance(prompt, str):
            body = self._encode(instruction + room.text(room.field, prompt))
        elif not isinstance(prompt, Iterable) or isinstance(prompt, Mapping):
            raise InvalidRequestError(room.field, "must be a string, or a list of token ids.")
        elif params.instruction or params.prompt_name:
            raise InvalidRequestError(room.field, "must be text, to go after a prompt.")
        else:
            instruction = ""
            body = checks.token_ids(room.field, prompt, checks.MAX_INT).tolist()
            if params.add_special_tokens is None:
                body = _unframed(room.field, body, frame)
        # If a cut left only the instruction, every text would get the same vector.
        num_instructed = len(self._encode(instruction)) if instruction else 0
        room.check(frame.num_tokens + len(body), frame.num_tokens + num_instructed)
        token_ids = [*frame.before, *body[: room.num_tokens - frame.num_tokens], *frame.after]
        if self._config.pools_prompt or not instruction:
            return _Tokenized(token_ids)
        return _Tokenized(token_ids, num_skipped=len(frame.before) + num_instructed)

    def _framed_pair(
        self, instruction: str, query: str, document: str, params: PoolingParams, room: _Room
    ) -> _Tokenized:
        """Joins a pair as the tokenizer would, such as to `[CLS] query [SEP] document [SEP]`."""
        frame = self._pair_frame
        first = self._encode(instruction + query)
        second = self._encode(document)[: params.max_tokens_per_doc]
        room.check(frame.num_tokens + len(first) + len(second), frame.num_tokens)
        num_first, num_second = _shares(len(first), len(second), room.num_tokens - frame.num_tokens)
        opening = [*frame.before, *first[:num_first], *frame.between]
        token_ids = [*opening, *second[:num_second], *frame.after]
        return _Tokenized(token_ids, pair_start=len(opening) if self._has_token_types else 0)

    def _templated_pair(
        self, instruction: str, query: str, document: str, params: PoolingParams, room: _Room
    ) -> _Tokenized:
        """Writes a pair into the template. Only the document is cut, so the prefix stays shared."""
        template = self._pair_template
        assert template is not None
        if template.opening and query.startswith(template.opening):
            problem = "starts as the model's template does, which is added here; send it bare."
            raise InvalidRequestError("query", problem)
        if params.max_tokens_per_doc is not None:
            document = template.first_tokens(document, params.max_tokens_per_doc)
        token_ids = template.encode(instruction, query, document)
        if len(token_ids) <= room.num_tokens:
            return _Tokenized(token_ids)
        num_fixed = len(template.encode(instruction, query, ""))
        room.check(len(token_ids), num_fixed)
        # A document's ends may merge with the template's text, so a cut can miss by a token or two.
        num_kept = room.num_tokens - num_fixed + 2
        while len(token_ids) > room.num_tokens:
            document = template.first_tokens(document, num_kept)
            token_ids = template.encode(instruction, query, document)
            num_kept -= 1
        return _Tokenized(token_ids)


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, this releases the GIL and skips the offsets.
    token_ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return token_ids


def _unframed(field: str, token_ids: Sequence[int], frame: _Frame) -> list[int]:
    """Takes the special tokens off a caller's ids, and refuses ids that lack them.

    Those are most likely another tokenizer's, and would give an embedding that means nothing.
    """
    body = list(token_ids[len(frame.before) : len(token_ids) - len(frame.after)])
    if [*frame.before, *body, *frame.after] != token_ids:
        raise InvalidRequestError(
            field,
            "has token ids without this model's special tokens, so they may be another "
            "tokenizer's. Send text (in LangChain, with check_embedding_ctx_length=False), or set "
            "add_special_tokens.",
        )
    return body


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """Divides the room between two texts, as transformers' `longest_first`: the longer is cut."""
    num_shorter = min(first, second, room // 2)
    num_longer = room - num_shorter
    return (num_longer, num_shorter) if first > second else (num_shorter, num_longer)
