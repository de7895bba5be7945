"""The changes that make a history acceptable to a template which cannot show it as it is.

Each repair takes a history whose results `pairing` has ordered, and keeps all of its text. Unless
its docstring says otherwise, it changes a message in the same way on every turn, so the prompt
keeps its prefix. `template_traits` finds out which of them a template needs.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from warmfleet.api.conversation import REASONING_KEYS, MessageDict
from warmfleet.chat.formats import ID_CHARS, numbered_id
from warmfleet.chat.pairing import missing_result
from warmfleet.chat.python_strings import escape_for_raw_quotes

History: TypeAlias = Sequence[MessageDict]
Repair: TypeAlias = Callable[[History], Iterable[MessageDict]]

# What stands where a template insists on a turn that the history does not have.
_USER_FILLER: MessageDict = {"role": "user", "content": "Continue."}
_ASSISTANT_FILLER: MessageDict = {"role": "assistant", "content": "OK."}


def with_results(messages: History) -> Iterator[tuple[MessageDict, History]]:
    """Yields each message with the results of its calls. A stray result comes alone."""
    position = 0
    while position < len(messages):
        message = messages[position]
        following = messages[position + 1 : position + 1 + len(message.get("tool_calls", ()))]
        results = list(itertools.takewhile(lambda each: each["role"] == "tool", following))
        yield message, results
        position += 1 + len(results)


def _without(message: MessageDict, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in keys}


def _merged(messages: History) -> MessageDict:
    """Makes one message of several, with the role and the other keys of the last."""
    if len(messages) == 1:
        return messages[0]
    merged = dict(messages[-1])
    for key in ("content", *REASONING_KEYS):
        texts = [each[key] for each in messages if isinstance(each.get(key), str)]
        if texts:
            merged[key] = "\n\n".join(filter(None, texts))
    return merged


def _with_functions(
    messages: History, change: Callable[[Mapping[str, Any]], Mapping[str, Any]]
) -> Iterator[MessageDict]:
    """Updates the function of every call with what `change` returns for it."""
    for message in messages:
        calls = [
            {**call, "function": {**call["function"], **change(call["function"])}}
            for call in message.get("tool_calls", ())
        ]
        yield {**message, "tool_calls": calls} if calls else message


# Calls and results


def answer_every_call(messages: History) -> Iterator[MessageDict]:
    """Gives a placeholder to the calls that were interrupted, unless they end the history."""
    turns = list(with_results(messages))
    for number, (message, results) in enumerate(turns, start=1):
        yield message
        if results or number == len(turns):
            yield from results
        else:
            yield from map(missing_result, message.get("tool_calls", ()))


def stray_results_as_user(messages: History) -> Iterator[MessageDict]:
    """Has the user report a result whose call is no longer in the history."""
    for message, results in with_results(messages):
        yield _result_as_user(message) if message["role"] == "tool" else message
        yield from results


def results_as_user(messages: History) -> Iterator[MessageDict]:
    """Has the user report every result, for a template that has no role for tools."""
    return (_result_as_user(each) if each["role"] == "tool" else each for each in messages)


def _result_as_user(result: MessageDict) -> MessageDict:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def one_call_a_message(messages: History) -> Iterator[MessageDict]:
    """Puts each of several parallel calls in a message of its own, with its result after it."""
    for message, results in with_results(messages):
        if "tool_calls" not in message:
            yield message
            continue
        for position, call in enumerate(message["tool_calls"]):
            speaker = message if position == 0 else {"role": "assistant", "content": ""}
            yield {**speaker, "tool_calls": [call]}
            yield from results[position : position + 1]


def text_before_calls(messages: History) -> Iterator[MessageDict]:
    """Gives what the assistant said beside its calls a message of its own."""
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            yield _without(message, "tool_calls")
            yield {**_without(message, *REASONING_KEYS), "content": ""}
        else:
            yield message


def text_before_earlier_calls(messages: History) -> Iterator[MessageDict]:
    """Does the same as `text_before_calls`, but only before the assistant's last answer.

    gpt-oss shows such text as reasoning while it works, and drops all reasoning once it has
    answered. The prompt changes there in any case.
    """
    answers = (
        position
        for position, message in enumerate(messages)
        if message["role"] == "assistant" and "tool_calls" not in message
    )
    last_answer = max(answers, default=0)
    yield from text_before_calls(messages[:last_answer])
    yield from messages[last_answer:]


def name_results(messages: History) -> Iterator[MessageDict]:
    """Gives each result the name of its tool."""
    for message, results in with_results(messages):
        yield message
        for call, result in zip(message.get("tool_calls", ()), results, strict=False):
            yield {**result, "name": call["function"]["name"]}


def give_ids(messages: History) -> Iterator[MessageDict]:
    """Numbers the calls that came with no id, and their results."""
    numbers = itertools.count()
    for message, results in with_results(messages):
        calls = [
            {**call, "id": str(call.get("id") or f"call_{next(numbers)}")}
            for call in message.get("tool_calls", ())
        ]
        yield from _with_ids(message, calls, results)


def number_ids(messages: History) -> Iterator[MessageDict]:
    """Gives every call the id that Kimi's models write, which they expect to see."""
    numbers = itertools.count()
    for message, results in with_results(messages):
        calls = [
            {**call, "id": numbered_id(call["function"]["name"], next(numbers))}
            for call in message.get("tool_calls", ())
        ]
        yield from _with_ids(message, calls, results)


def _with_ids(
    message: MessageDict, calls: Sequence[Mapping[str, Any]], results: History
) -> Iterator[MessageDict]:
    """Yields `message` with these calls, and then its results with their ids."""
    yield {**message, "tool_calls": calls} if calls else message
    for call, result in zip(calls, results, strict=False):
        yield {**result, "tool_call_id": call["id"]}


def shorten_ids(messages: History) -> Iterator[MessageDict]:
    """Turns every id into the nine letters and digits that Mistral's models write."""

    def shorten(call_id: object) -> str:
        text = str(call_id)
        if re.fullmatch(f"[0-9A-Za-z]{{{ID_CHARS}}}", text):
            return text
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:ID_CHARS]

    for message in messages:
        if "tool_calls" in message:
            calls = [{**call, "id": shorten(call.get("id"))} for call in message["tool_calls"]]
            yield {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            yield {**message, "tool_call_id": shorten(message.get("tool_call_id"))}
        else:
            yield message


def arguments_text(function: Mapping[str, Any]) -> str:
    """Returns a call's arguments as JSON, or as the text that they are if they did not parse."""
    arguments = function["arguments"]
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def arguments_as_text(messages: History) -> Iterator[MessageDict]:
    """Writes all arguments as JSON, for a template that prints them as they are."""
    return _with_functions(messages, lambda function: {"arguments": arguments_text(function)})


def arguments_as_objects(messages: History) -> Iterator[MessageDict]:
    """Wraps arguments that do not parse, for a template that walks their keys."""

    def wrap(function: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments = function["arguments"]
        return {"arguments": {"unparsed": arguments}} if isinstance(arguments, str) else {}

    return _with_functions(messages, wrap)


def escape_strings(raw_quote: str, messages: History) -> Iterator[MessageDict]:
    """Escapes what would be misread in a Python call, for a template that escapes nothing.

    The model takes after its earlier calls, so each must mean what we would read it as.
    """

    def escape(value: object) -> object:
        return escape_for_raw_quotes(value, raw_quote) if isinstance(value, str) else value

    def escape_all(function: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments = function["arguments"]
        if isinstance(arguments, str):
            return {}
        return {"arguments": {key: escape(value) for key, value in arguments.items()}}

    return _with_functions(messages, escape_all)


# System messages


def join_late_system(messages: History) -> Iterator[MessageDict]:
    """Joins each system message but a first to its neighbour, or makes it a user's.

    It keeps its place, and roles that alternated still do.
    """
    groups: list[list[MessageDict]] = []
    was_system = False
    for message in messages:
        role = message["role"]
        last_role = groups[-1][0]["role"] if groups else None
        joins_last = role == "system" and last_role is not None
        # A user's message joins the user's turn that a system message has just become part of.
        continues_user = was_system and role == "user" and last_role == "user"
        if role == "system" and last_role == "assistant":
            groups.append([{"role": "user", "content": message["content"]}])
        elif joins_last or continues_user:
            groups[-1].append(message)
        else:
            groups.append([message])
        was_system = role == "system"
    for group in groups:
        yield {**group[0], "content": _merged(group)["content"]}


def system_as_user(messages: History) -> History:
    """Has the user say the system prompt, at the start of the first turn."""
    if messages[0]["role"] != "system":
        return messages
    if len(messages) > 1 and messages[1]["role"] == "user":
        return [_merged(messages[:2]), *messages[2:]]
    return [{"role": "user", "content": messages[0]["content"]}, *messages[1:]]


def lone_system_as_user(messages: History) -> History:
    """Has the user say the system prompt if nobody says anything else."""
    return system_as_user(messages) if len(messages) == 1 else messages


def system_in_last_user(messages: History) -> History:
    """Moves the system prompt into the last user message, unless that ends the history.

    Mistral's older templates show it there themselves, but forget it once a call or a result
    follows. With such a template, the prompt loses its prefix at each new user message.
    """
    if messages[0]["role"] != "system" or messages[-1]["role"] == "user":
        return messages
    system, *rest = messages
    users = (position for position, message in enumerate(rest) if message["role"] == "user")
    last_user = max(users, default=None)
    if last_user is None:
        return system_as_user(messages)
    rest[last_user] = _merged([system, rest[last_user]])
    return rest


# The order of turns


def drop_empty_answers(messages: History) -> Iterator[MessageDict]:
    """Leaves out the assistant's messages that have neither text nor calls."""
    for position, message in enumerate(messages):
        is_empty = not message["content"] and "tool_calls" not in message
        # The first message stays, so that the history is never left empty.
        if position == 0 or not is_empty or message["role"] != "assistant":
            yield message


def start_with_user(messages: History) -> History:
    """Opens with a user's turn, where a greeting or a trimmed history opens with another."""
    start = 1 if messages[0]["role"] == "system" else 0
    if start == len(messages) or messages[start]["role"] == "user":
        return messages
    return [*messages[:start], _USER_FILLER, *messages[start:]]


def join_users(messages: History) -> Iterator[MessageDict]:
    """Makes one turn of the user's messages in a row."""
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role == "user":
            yield _merged(list(run))
        else:
            yield from run


def join_assistants(messages: History) -> Iterator[MessageDict]:
    """Makes one turn of the assistant's messages in a row. A call ends a turn."""
    turn: list[MessageDict] = []
    for message in messages:
        if turn and (message["role"] != "assistant" or "tool_calls" in turn[-1]):
            yield _merged(turn)
            turn = []
        if message["role"] == "assistant":
            turn.append(message)
        else:
            yield message
    if turn:
        yield _merged(turn)


def answer_after_results(messages: History) -> Iterator[MessageDict]:
    """Lets the assistant speak between a result and the user's next message."""
    yield messages[0]
    for previous, message in itertools.pairwise(messages):
        if previous["role"] == "tool" and message["role"] == "user":
            yield _ASSISTANT_FILLER
        yield message


def user_between_assistants(messages: History) -> Iterator[MessageDict]:
    """Lets the user speak between two messages of the assistant that had to stay apart."""
    yield messages[0]
    for previous, message in itertools.pairwise(messages):
        if previous["role"] == message["role"] == "assistant":
            yield _USER_FILLER
        yield message


# The keys of a message


def copy_reasoning(messages: History) -> Iterator[MessageDict]:
    """Gives earlier reasoning under each name that some template reads."""
    for message in messages:
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        if isinstance(reasoning, str) and message["role"] == "assistant":
            yield dict.fromkeys(REASONING_KEYS, reasoning) | dict(message)
        else:
            yield message


def text_into_reasoning(messages: History) -> Iterator[MessageDict]:
    """Adds the text beside a call to its reasoning, since gpt-oss refuses to have both."""
    for message in messages:
        if all(message.get(key) for key in ("tool_calls", "thinking", "content")):
            thinking = f"{message['thinking']}\n\n{message['content']}"
            yield {**message, "thinking": thinking, "content": ""}
        else:
            yield message


def no_text_as_none(messages: History) -> Iterator[MessageDict]:
    """Gives None for the empty content beside calls, without which DeepSeek-R1 shows no call."""
    for message in messages:
        is_silent = "tool_calls" in message and not message["content"].strip()
        yield {**message, "content": None} if is_silent else message


def content_as_parts(messages: History) -> Iterator[MessageDict]:
    """Gives each content as a list of one part, as the templates of vision models want it."""
    return ({**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages)
