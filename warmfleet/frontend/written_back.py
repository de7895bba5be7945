"""Predicts how a chat's next prompt will begin, once an answer has ended.

The client sends the answer back as a message, and the template writes that in its own way:

    generated      ...<|im_start|>assistant\\n<think>Hm.</think>Paris.<|im_end|>
    written back   ...<|im_start|>assistant\\nParis.<|im_end|>\\n<|im_start|>user\\n

The cache holds the first line, of which the next turn could reuse none of the answer.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from warmfleet.api.conversation import REASONING_KEYS, Chat, Conversation, Message, PastCall
from warmfleet.api.results import CompletionOutput
from warmfleet.core.memo import Memo
from warmfleet.frontend.answer import Answer
from warmfleet.frontend.prepare import Preparer
from warmfleet.frontend.prepared import Prepared, TokenizedPrompt

# Stands for the text of the next turn. No prompt has it, so its place shows where that text begins.
_UNKNOWN_TEXT = f"Next{secrets.token_hex(8)}"
_QUESTION = Message.of("user", ["Go on."], "messages")


def may_be_rewritten(preparer: Preparer, prepared: Prepared, has_called: bool) -> bool:
    """Says, at next to no cost, whether the template might write this answer differently."""
    chat = prepared.request.prompt
    if not isinstance(chat, Chat) or not chat.add_generation_prompt or chat.continue_final_message:
        return False
    params = prepared.params
    if params.n > 1 or params.truncate_prompt_tokens or prepared.echo or not params.detokenize:
        return False
    traits = preparer.template.traits(chat)
    if has_called:
        return not traits.formats.calls.has_ids  # A dialect makes those up, after this has run.
    return traits.formats.thinks or not traits.keeps_plain_answers


def written_back(
    preparer: Preparer, prepared: Prepared, token_ids: Sequence[int], memo: Memo, block_size: int
) -> TokenizedPrompt | None:
    """Returns the next prompt up to its new text, or None if the cache has its full blocks already.

    It raises `InvalidRequestError` if the template refuses the longer chat.
    """
    chat = prepared.request.prompt
    assert isinstance(chat, Chat)
    history = Conversation.read(chat.messages).messages
    answer = _as_message(preparer, prepared, token_ids, _sends_reasoning(history))
    following = _following(answer)
    # A new question may also take the reasoning out of the steps that led to the answer.
    may_change_history = not answer.calls and _has_open_reasoning(history)
    if not may_change_history and _is_kept(preparer, prepared, token_ids, [answer, *following]):
        return None

    longer = replace(chat, messages=Conversation((*history, answer, *following)))
    prompt = preparer.tokenize(
        replace(prepared.request, prompt=longer), memo, prepared.prompt.images
    )
    assert prompt.text is not None
    start = prompt.text.find(_UNKNOWN_TEXT)
    if start < 0:
        return None
    # The token before the new text may merge with it, so that one goes too.
    num_unknown = len(preparer.tokenizer.encode(prompt.text[start:], False)) + 1
    tokens = prompt.tokens[: len(prompt.tokens) - num_unknown]

    in_blocks = tokens[: len(tokens) // block_size * block_size]
    cached = np.concatenate([prepared.tokens, token_ids])[: len(in_blocks)]
    if np.array_equal(in_blocks[: len(cached)], cached) or len(tokens) >= preparer.max_model_len:
        return None
    return replace(prompt, tokens=tokens)


def _as_message(
    preparer: Preparer, prepared: Prepared, token_ids: Sequence[int], with_reasoning: bool
) -> Message:
    """Reads an answer's tokens again, and returns the message that a client makes of them."""
    stop_ids = frozenset(prepared.sampling.stop_token_ids)
    answer = Answer(0, prepared, preparer.tokenizer, stop_ids)
    for token_id in token_ids:
        answer.add(token_id)
    answer.finish("stop" if answer.stop_reason or token_ids[-1] in stop_ids else "length")
    said = answer.take(CompletionOutput)
    calls = [
        PastCall.of(f"call_{secrets.token_hex(12)}", call.name, call.arguments)
        for call in said.tool_calls
    ]
    reasoning = said.reasoning if with_reasoning else ""
    return Message.of("assistant", [said.content], "messages", calls, reasoning=reasoning)


def _following(answer: Message) -> list[Message]:
    """Returns what comes after an answer: a result for each of its calls, or else the user."""
    results = [
        Message.of("tool", [_UNKNOWN_TEXT], "messages", tool_call_id=call.id)
        for call in answer.calls
    ]
    return results or [Message.of("user", [_UNKNOWN_TEXT], "messages")]


def _sends_reasoning(history: Sequence[Message]) -> bool:
    """Guesses whether the client sends reasoning back: as it has so far, and at first it does."""
    answers = [message for message in history if message.role == "assistant"]
    return not answers or any(each.keys.get(key) for each in answers for key in REASONING_KEYS)


def _has_open_reasoning(history: Sequence[Message]) -> bool:
    """Says whether the history has reasoning after the user's last message."""
    for message in reversed(history):
        if message.role == "user":
            break
        if message.role == "assistant" and message.has_reasoning:
            return True
    return False


def _is_kept(
    preparer: Preparer, prepared: Prepared, token_ids: Sequence[int], turn: Sequence[Message]
) -> bool:
    """Tries the turn in a chat of one question, and says whether it is written as generated.

    That spares a template which keeps its answers the rendering of the whole history.
    """
    chat = prepared.request.prompt
    assert isinstance(chat, Chat)
    budget = prepared.params.thinking_token_budget
    before = preparer.render(replace(chat, messages=Conversation((_QUESTION,))), budget)
    after = preparer.render(replace(chat, messages=Conversation((_QUESTION, *turn))), budget)
    if token_ids[-1] in prepared.sampling.stop_token_ids:
        token_ids = token_ids[:-1]
    generated = b"".join(map(preparer.tokenizer.token_bytes, token_ids)).decode(errors="replace")
    return after.startswith(before + generated.rstrip())
