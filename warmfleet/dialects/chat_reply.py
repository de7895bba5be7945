"""Turns results into response bodies, whole or as a stream's chunks."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, dataclass
from functools import partial
from typing import TypeAlias

from warmfleet.api.results import (
    Chunk,
    EndDelta,
    Logprob,
    ReasoningDelta,
    RequestOutput,
    TextDelta,
    TokenLogprobs,
    ToolArgumentsDelta,
    ToolNameDelta,
    Usage,
    is_small,
)
from warmfleet.core.arrays import Tokens
from warmfleet.dialects.chat_body import CHAT, Call
from warmfleet.dialects.custom_tools import CustomInputReader
from warmfleet.dialects.json_body import Json
from warmfleet.dialects.retention import granted
from warmfleet.wire.advice import CacheAdvice
from warmfleet.wire.cache_report import CacheReport

# Log-probabilities in the shapes of the completions API, the chat API and vLLM.
#
# A position is left as a function, which `encode` calls when it gets there.

TokenBytes: TypeAlias = Callable[[int], bytes]

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_CONTINUATIONS = bytes(range(0x80, 0xC0))


def _label(data: bytes) -> str:
    """A token's text, or OpenAI's spelling for one that holds part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def spell(token_id: int, position: TokenLogprobs | None, token_bytes: TokenBytes) -> bytes:
    """Only a prompt's first token has no position to read its bytes from."""
    return position[token_id].token_bytes if position else token_bytes(token_id)


def count_chars(data: bytes) -> int:
    """The characters that start in `data`."""
    return len(data.translate(None, _CONTINUATIONS))


def completion_logprobs(
    token_ids: Sequence[int],
    positions: Sequence[TokenLogprobs | None],
    offset: int,
    token_bytes: TokenBytes,
) -> tuple[Json, int]:
    """The tokens' text starts at `offset`. Also returns where it ends."""
    shape: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for token, position in zip(token_ids, positions, strict=True):
        data = spell(token, position, token_bytes)
        shape["tokens"].append(_label(data))
        shape["token_logprobs"].append(position and _value(position[token]))
        shape["top_logprobs"].append(position and partial(_by_label, position))
        shape["text_offset"].append(max(offset, 0))
        offset += count_chars(data)
    return shape, offset


def chat_logprobs(
    token_ids: Sequence[int], positions: Sequence[TokenLogprobs], num_alternatives: int
) -> Json:
    def entry(logprob: Logprob) -> Json:
        data = logprob.token_bytes
        return {"token": _label(data), "logprob": _value(logprob), "bytes": list(data)}

    def shape(token: int, position: TokenLogprobs) -> Json:
        best = _best_first(position)[:num_alternatives]
        return entry(position[token]) | {"top_logprobs": list(map(entry, best))}

    def content() -> list[object]:
        """Made for one choice at a time, or the garbage collector would go through them all."""
        return [partial(shape, *pair) for pair in zip(token_ids, positions, strict=True)]

    return {"content": content}


def vllm_prompt_logprobs(positions: Sequence[TokenLogprobs | None]) -> list[object]:
    def entry(item: Logprob) -> Json:
        return {"logprob": _value(item), "rank": item.rank, "decoded_token": item.decoded_token}

    def shape(position: TokenLogprobs) -> Json:
        return {str(token): entry(item) for token, item in position.items()}

    return [partial(shape, position) if position else None for position in positions]


def _value(logprob: Logprob) -> float:
    return max(_FLOOR, logprob.logprob)


def _best_first(position: TokenLogprobs) -> list[Logprob]:
    return sorted(position.values(), key=lambda logprob: logprob.rank or len(position) + 1)


def _by_label(position: TokenLogprobs) -> dict[str, float]:
    labelled: dict[str, float] = {}
    for logprob in _best_first(position):  # of two tokens that read alike, the likelier
        labelled.setdefault(_label(logprob.token_bytes), _value(logprob))
    return labelled


# Turns results into response bodies, whole or as a stream's chunks.


@dataclass(slots=True)
class _Prompt:
    token_ids: list[int] | Tokens
    logprobs: list[TokenLogprobs | None] | None = None


@dataclass(slots=True)
class _Choice:
    """What a choice's next chunk depends on."""

    is_new: bool = True
    text_offset: int = 0
    custom_input: CustomInputReader | None = None  # while the call being written is a custom one


class Reply:
    """Builds one call's response from its chunks. A whole answer is a choice's only chunk."""

    def __init__(
        self, call: Call, model: str, prompts: Sequence[list[int] | Tokens], token_bytes: TokenBytes
    ) -> None:
        self._call = call
        self._prompts = [_Prompt(token_ids) for token_ids in prompts]
        self._token_bytes = token_bytes
        self._is_chat = call.endpoint == CHAT
        self._choices: dict[int, _Choice] = {}
        self._reports: list[CacheReport] = []
        self._advice: list[CacheAdvice | None] = []
        self._usages: list[Usage] = []
        self._version = ""
        self._num_prompt_tokens = sum(map(len, prompts))
        self._num_generated = self._num_reasoned = 0
        kind = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + call.id,
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        body: Json = {**self._head, "choices": []}
        for number, result in enumerate(results):
            self._prompts[number].logprobs = result.prompt_logprobs
            self._reports.append(result.cache_report)
            self._advice.append(result.cache_advice)
            self._usages.append(result.usage)
            self._version = result.weights_version
            for chunk in result.chunks():
                self._add_choice(body, number, chunk)
        return body | self._totals()

    def is_quick(self, number: int, chunk: Chunk) -> bool:
        """Whether the chunk's events take about a millisecond to make and encode."""
        is_new = number * self._call.params.n + chunk.index not in self._choices
        return is_small(chunk) and not (is_new and self._call.requests[0].repeats_prompt)

    def events(self, number: int, chunk: Chunk) -> list[Json]:
        """What the stream says for a chunk of prompt `number`."""
        call = self._call
        if chunk.prompt_logprobs is not None:
            self._prompts[number].logprobs = chunk.prompt_logprobs
        if chunk.cache_report is not None:
            self._reports.append(chunk.cache_report)
            self._advice.append(chunk.cache_advice)
        if chunk.usage is not None:
            self._usages.append(chunk.usage)
            self._version = chunk.weights_version
        event: Json = {**self._head, "choices": []}
        self._add_choice(event, number, chunk)
        if call.include_usage:
            event["usage"] = self._usage() if call.continuous_usage else None
        if len(self._reports) < len(self._prompts):
            return [event]
        totals = self._totals()
        if call.include_usage:
            return [event, {**self._head, "choices": [], **totals}]
        return [event | {name: totals[name] for name in totals if name != "usage"}]

    def _add_choice(self, body: Json, number: int, chunk: Chunk) -> None:
        call, prompt = self._call, self._prompts[number]
        index = number * call.params.n + chunk.index
        if (state := self._choices.get(index)) is None:
            state = self._choices[index] = _Choice()
        self._num_generated += len(chunk.token_ids)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": chunk.finish_reason}
        if self._is_chat:
            self._fill_chat(choice, state, chunk)
        else:
            self._fill_completion(choice, state, number, chunk)
        if chunk.finish_reason:
            choice["stop_reason"] = chunk.stop_reason
        choice["token_ids"] = chunk.token_ids if call.return_token_ids else None
        about_prompt = body if self._is_chat else choice  # where vLLM puts these
        about_prompt.setdefault("prompt_token_ids", None)
        about_prompt.setdefault("prompt_logprobs", None)
        if state.is_new and not (self._is_chat and body["choices"]):
            if call.return_token_ids:
                about_prompt["prompt_token_ids"] = list(map(int, prompt.token_ids))
            if call.params.prompt_logprobs is not None and prompt.logprobs is not None:
                about_prompt["prompt_logprobs"] = vllm_prompt_logprobs(prompt.logprobs)
        state.is_new = False
        body["choices"].append(choice)

    def _fill_completion(self, choice: Json, state: _Choice, number: int, chunk: Chunk) -> None:
        choice["text"] = chunk.text
        if self._call.params.logprobs is None:
            return
        token_ids = chunk.token_ids
        positions: list[TokenLogprobs | None] = list(chunk.logprobs or [])
        prompt = self._prompts[number]
        if state.is_new and self._call.params.echo and prompt.logprobs is not None:
            token_ids = [*map(int, prompt.token_ids), *token_ids]
            positions = prompt.logprobs + positions
            if isinstance(text := self._call.requests[number].prompt, str):
                # What the tokenizer put in front of the prompt is not in the text.
                pairs = zip(token_ids, prompt.logprobs, strict=False)
                spelled = b"".join(spell(*pair, self._token_bytes) for pair in pairs)
                state.text_offset = min(len(text) - count_chars(spelled), 0)
        choice["logprobs"], state.text_offset = completion_logprobs(
            token_ids, positions, state.text_offset, self._token_bytes
        )

    def _fill_chat(self, choice: Json, state: _Choice, chunk: Chunk) -> None:
        call = self._call
        message: Json = {"role": "assistant"} if state.is_new else {}
        content, reasoning = "", ""
        calls: list[Json] = []
        for delta in chunk.deltas():
            match delta:
                case TextDelta():
                    content += delta.text
                case ReasoningDelta() if not call.hides_reasoning:
                    reasoning += delta.text
                case ToolNameDelta(index, name):
                    calls.append(self._begin_call(state, index, name))
                case ToolArgumentsDelta(index, text):
                    _extend_call(calls, state, index, text)
                case EndDelta():
                    choice["finish_reason"] = delta.reason
                    self._num_reasoned += delta.reasoning_tokens
        message["content"] = content or (None if calls or reasoning else "")
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        choice["delta" if call.stream else "message"] = message
        if call.params.logprobs is not None:
            choice["logprobs"] = chat_logprobs(
                chunk.token_ids, chunk.logprobs or [], call.params.logprobs
            )

    def _begin_call(self, state: _Choice, index: int, name: str) -> Json:
        entry: Json = {"index": index} if self._call.stream else {}
        entry["id"] = new_call_id()
        if name in self._call.custom_tools:
            state.custom_input = CustomInputReader()
            return entry | {"type": "custom", "custom": {"name": name, "input": ""}}
        state.custom_input = None
        return entry | {"type": "function", "function": {"name": name, "arguments": ""}}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_generated,
            "total_tokens": self._num_prompt_tokens + self._num_generated,
        }

    def _totals(self) -> Json:
        report = CacheReport(*map(sum, zip(*map(astuple, self._reports), strict=True)))
        details = {"prompt_tokens_details": {"cached_tokens": report.num_cached_tokens}}
        if self._num_reasoned:
            details["completion_tokens_details"] = {"reasoning_tokens": self._num_reasoned}
        advice = max(filter(None, self._advice), key=lambda each: each.lost_tokens, default=None)
        usage = self._usage() | details
        ours = own_fields(report, advice, self._version) | granted(*self._usages)
        return (
            {"usage": usage, "system_fingerprint": self._version} | ours | self._call.notes_field()
        )


def _extend_call(calls: list[Json], state: _Choice, index: int, arguments: str) -> None:
    """Adds a piece to the last of a chunk's calls, or goes on with a call of an earlier chunk."""
    kind, key, text = "function", "arguments", arguments
    if state.custom_input is not None:
        kind, key, text = "custom", "input", state.custom_input.feed(arguments)
    if calls:
        calls[-1][kind][key] += text
    else:
        calls.append({"index": index, kind: {key: text}})


def own_fields(report: CacheReport, advice: CacheAdvice | None, weights_version: str) -> Json:
    """What an answer of any dialect has beside that dialect's fields."""
    cache = {"cache_report": asdict(report), "cache_advice": advice and asdict(advice)}
    return cache | {"weights_version": weights_version}


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def model_card(name: str, max_model_len: int, created: int, parent: str | None) -> Json:
    """An adapter has the model as its `parent`."""
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "warmfleet",
        "max_model_len": max_model_len,
        "parent": parent,
    }
