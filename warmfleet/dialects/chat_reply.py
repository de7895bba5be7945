"""Writes the replies of completions and chat completions, whole or as a stream's events."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from warmfleet.api.conversation import Chat
from warmfleet.api.results import (
    Chunk,
    EndDelta,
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
from warmfleet.dialects import logprobs
from warmfleet.dialects.call import Call
from warmfleet.dialects.custom_tools import CustomInputReader
from warmfleet.dialects.json_body import Json, encode
from warmfleet.dialects.retention import granted
from warmfleet.dialects.translation import TokenBytes, own_fields
from warmfleet.wire.advice import CacheAdvice
from warmfleet.wire.cache_report import CacheReport

_SAMPLE_TEXT = secrets.token_hex(16)  # No id or name in an event has it.


@dataclass(slots=True)
class _Prompt:
    """A prompt's tokens, and their scores once those have come."""

    token_ids: list[int] | Tokens
    logprobs: list[TokenLogprobs | None] | None = None


@dataclass(slots=True)
class _Choice:
    """What the next chunk of a choice depends on."""

    is_new: bool = True
    text_offset: int = 0  # where the next token's text starts, for a completion's `logprobs`
    custom_input: CustomInputReader | None = None  # while the call being written is a custom one
    around_text: list[bytes] | None = None  # an event that only adds text, before and after it


class Reply:
    """Builds one call's reply from its chunks. A whole answer is a choice's only chunk.

    The choices of all prompts are numbered together: with `n` of 2, prompt 1 has choices 2 and 3.
    """

    def __init__(
        self, call: Call, model: str, prompts: Sequence[list[int] | Tokens], token_bytes: TokenBytes
    ) -> None:
        self._call = call
        self._prompts = [_Prompt(token_ids) for token_ids in prompts]
        self._token_bytes = token_bytes
        self._is_chat = isinstance(call.requests[0].prompt, Chat)
        self._choices: dict[int, _Choice] = {}
        # Each of these three gets an entry when the last choice of a prompt ends.
        self._reports: list[CacheReport] = []
        self._advice: list[CacheAdvice | None] = []
        self._usages: list[Usage] = []
        self._weights_version = ""
        self._system_fingerprint = ""
        self._num_prompt_tokens = sum(map(len, prompts))
        self._num_generated_tokens = 0
        self._num_reasoning_tokens = 0
        self._head = self._make_head(model)
        counts_tokens = call.continuous_usage or call.return_token_ids
        self._has_plain_events = not counts_tokens and call.params.logprobs is None
        self._num_choices = call.params.n

    def _make_head(self, model: str) -> Json:
        """Returns the fields that the whole reply, or every event of it, starts with."""
        if self._is_chat:
            reply_id = f"chatcmpl-{self._call.id}"
            kind = "chat.completion.chunk" if self._call.stream else "chat.completion"
        else:
            reply_id = f"cmpl-{self._call.id}"
            kind = "text_completion"
        return {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        """Returns the body of a reply that is not streamed."""
        body: Json = {**self._head, "choices": []}
        for number, result in enumerate(results):
            self._prompts[number].logprobs = result.prompt_logprobs
            self._reports.append(result.cache_report)
            self._advice.append(result.cache_advice)
            self._usages.append(result.usage)
            self._weights_version = result.weights_version
            self._system_fingerprint = result.system_fingerprint
            for chunk in result.chunks():
                self._add_choice(body, number, chunk)
        return body | self._totals()

    def is_quick(self, number: int, chunk: Chunk) -> bool:
        """Tells whether the chunk's events take about a millisecond to make and encode."""
        is_new = number * self._num_choices + chunk.index not in self._choices
        if is_new and self._call.requests[0].repeats_prompt:
            return False
        return is_small(chunk)

    def plain_event(self, number: int, chunk: Chunk) -> bytes | None:
        """Returns the encoded event of a chunk that only adds text, and None for any other.

        Nearly all chunks of a stream are such, and their events differ only in that text.
        """
        state = self._choices.get(number * self._num_choices + chunk.index)
        if state is None or not self._has_plain_events or chunk.finish_reason or chunk.usage:
            return None
        text = chunk.text
        if chunk.parsed is not None:
            match chunk.parsed.parts:
                case [TextDelta() as only]:
                    text = only.text
                case _:
                    return None
        if state.around_text is None:
            [event] = self.events(number, Chunk(chunk.index, _SAMPLE_TEXT, []))
            state.around_text = encode(event).split(encode(_SAMPLE_TEXT))
        self._num_generated_tokens += len(chunk.token_ids)
        return encode(text).join(state.around_text)

    def events(self, number: int, chunk: Chunk) -> list[Json]:
        """Returns what the stream says for a chunk of prompt `number`."""
        call = self._call
        if chunk.prompt_logprobs is not None:
            self._prompts[number].logprobs = chunk.prompt_logprobs
        if chunk.cache_report is not None:
            self._reports.append(chunk.cache_report)
            self._advice.append(chunk.cache_advice)
        if chunk.usage is not None:
            self._usages.append(chunk.usage)
            self._weights_version = chunk.weights_version
            self._system_fingerprint = chunk.system_fingerprint

        event: Json = {**self._head, "choices": []}
        self._add_choice(event, number, chunk)
        if call.include_usage:
            event["usage"] = self._usage() if call.continuous_usage else None
        if len(self._reports) < len(self._prompts):
            return [event]

        # This is the last chunk of the last prompt. The totals get an event of their own only if
        # the client asked for usage, since other clients expect a choice in every event.
        totals = self._totals()
        if call.include_usage:
            return [event, {**self._head, "choices": [], **totals}]
        del totals["usage"]
        return [event | totals]

    def _add_choice(self, body: Json, number: int, chunk: Chunk) -> None:
        """Adds a chunk of prompt `number` to the `choices` of `body`."""
        call = self._call
        index = number * call.params.n + chunk.index
        state = self._choices.get(index)
        if state is None:
            state = _Choice()
            self._choices[index] = state
        self._num_generated_tokens += len(chunk.token_ids)

        choice: Json = {"index": index, "logprobs": None, "finish_reason": chunk.finish_reason}
        if self._is_chat:
            self._fill_chat(choice, state, chunk)
        else:
            self._fill_completion(choice, state, number, chunk)
        if chunk.finish_reason:
            choice["stop_reason"] = chunk.stop_reason
        choice["token_ids"] = chunk.token_ids if call.return_token_ids else None

        # vLLM tells of the prompt once in the body of a chat, and in each choice of a completion.
        about_prompt = body if self._is_chat else choice
        about_prompt.setdefault("prompt_token_ids", None)
        about_prompt.setdefault("prompt_logprobs", None)
        if state.is_new and not (self._is_chat and body["choices"]):
            self._fill_prompt(about_prompt, self._prompts[number])
        state.is_new = False
        body["choices"].append(choice)

    def _fill_prompt(self, fields: Json, prompt: _Prompt) -> None:
        if self._call.return_token_ids:
            fields["prompt_token_ids"] = list(map(int, prompt.token_ids))
        if self._call.params.prompt_logprobs is not None and prompt.logprobs is not None:
            fields["prompt_logprobs"] = logprobs.for_prompt(prompt.logprobs)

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
            text = self._call.requests[number].prompt
            if isinstance(text, str):
                # What the tokenizer put in front of the prompt is not in the text, so the offsets
                # start that far below zero.
                num_chars = logprobs.count_chars(token_ids, prompt.logprobs, self._token_bytes)
                state.text_offset = min(len(text) - num_chars, 0)
        choice["logprobs"], state.text_offset = logprobs.for_completion(
            token_ids, positions, state.text_offset, self._token_bytes
        )

    def _fill_chat(self, choice: Json, state: _Choice, chunk: Chunk) -> None:
        call = self._call
        content = ""
        reasoning = ""
        tool_calls: list[Json] = []
        for delta in chunk.deltas():
            match delta:
                case TextDelta():
                    content += delta.text
                case ReasoningDelta() if not call.hides_reasoning:
                    reasoning += delta.text
                case ToolNameDelta(index, name):
                    tool_calls.append(self._begin_tool_call(state, index, name))
                case ToolArgumentsDelta(index, text):
                    _extend_tool_call(tool_calls, state, index, text)
                case EndDelta():
                    choice["finish_reason"] = delta.reason
                    self._num_reasoning_tokens += delta.reasoning_tokens

        message: Json = {"role": "assistant"} if state.is_new else {}
        says_only_other = not content and (tool_calls or reasoning)
        message["content"] = None if says_only_other else content
        if reasoning:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning  # its name in DeepSeek's API and older vLLM
        if tool_calls:
            message["tool_calls"] = tool_calls
        choice["delta" if call.stream else "message"] = message
        if call.params.logprobs is not None:
            positions = chunk.logprobs or []
            choice["logprobs"] = logprobs.for_chat(chunk.token_ids, positions, call.params.logprobs)

    def _begin_tool_call(self, state: _Choice, index: int, name: str) -> Json:
        """Returns the entry of a call whose arguments are still to come."""
        entry: Json = {"index": index} if self._call.stream else {}
        entry["id"] = f"call_{secrets.token_hex(12)}"
        if name in self._call.custom_tools:
            state.custom_input = CustomInputReader()
            return entry | {"type": "custom", "custom": {"name": name, "input": ""}}
        state.custom_input = None
        return entry | {"type": "function", "function": {"name": name, "arguments": ""}}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_generated_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_generated_tokens,
        }

    def _totals(self) -> Json:
        """Returns the usage of all prompts together, and the fields that warmfleet adds."""
        report = self._reports[0]
        if len(self._reports) > 1:
            counts = (each.as_dict().values() for each in self._reports)
            report = CacheReport(*map(sum, zip(*counts, strict=True)))
        usage = self._usage()
        usage["prompt_tokens_details"] = {"cached_tokens": report.num_cached_tokens}
        if self._num_reasoning_tokens:
            usage["completion_tokens_details"] = {"reasoning_tokens": self._num_reasoning_tokens}
        # A reply has room for one advice, so it gives that of the prompt which lost the most.
        advice = max(filter(None, self._advice), key=lambda each: each.lost_tokens, default=None)
        return {
            "usage": usage,
            "system_fingerprint": self._system_fingerprint,
            **own_fields(report, advice, self._weights_version),
            **granted(*self._usages),
            **self._call.notes_field(),
        }


def _extend_tool_call(tool_calls: list[Json], state: _Choice, index: int, arguments: str) -> None:
    """Adds a piece to the last of a chunk's calls, or goes on with a call of an earlier chunk."""
    if state.custom_input is None:
        kind = "function"
        key = "arguments"
        text = arguments
    else:
        kind = "custom"
        key = "input"
        text = state.custom_input.feed(arguments)
    if tool_calls:
        tool_calls[-1][kind][key] += text
    else:
        tool_calls.append({"index": index, kind: {key: text}})


def model_card(name: str, max_model_len: int, created: int, parent: str | None) -> Json:
    """Returns an entry of `/v1/models`. An adapter has the model as its `parent`."""
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "warmfleet",
        "max_model_len": max_model_len,
        "parent": parent,
    }
