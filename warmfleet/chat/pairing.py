"""Puts each tool's result right after the call that it answers.

Most templates show no call ids, so the model pairs results with calls by their order. Clients send
results in the order in which the tools finished, and sometimes with other messages in between.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from warmfleet.api.conversation import MessageDict

NO_RESULT = "[no result]"


@dataclass(slots=True)
class _Exchange:
    """One call, and the results that answer it. There is nearly always exactly one."""

    call: Mapping[str, Any]
    results: list[MessageDict] = field(default_factory=list)

    def result(self) -> MessageDict:
        """Returns the one message that answers the call, which may be a placeholder."""
        if not self.results:
            return missing_result(self.call)
        content = "\n\n".join(result["content"] for result in self.results)
        return {**self.results[0], "content": content, **_reference_to(self.call)}


@dataclass(slots=True)
class _Turn:
    """A message, with an exchange for each call that it makes."""

    message: MessageDict
    exchanges: list[_Exchange] = field(default_factory=list)


def pair_results(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Orders a history so that a message with N calls is followed by their N results, or by none.

    A call that is unanswered beside answered ones gets a placeholder, or the results after it would
    shift. A result whose call is no longer in the history stays where it is.
    """
    return list(messages) if _is_paired(messages) else _reordered(messages)


def _is_paired(messages: Sequence[MessageDict]) -> bool:
    """Says whether each call has an id and one result, in its place. Most histories are so."""
    due_ids: list[object] = []  # the last call's first
    for message in messages:
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            if not (due_ids and call_id and isinstance(call_id, str) and call_id == due_ids.pop()):
                return False
        elif due_ids:
            return False
        elif "tool_calls" in message:
            due_ids = [call.get("id") for call in reversed(message["tool_calls"])]
    return not due_ids


def _reordered(messages: Sequence[MessageDict]) -> list[MessageDict]:
    """Does `pair_results` for any history."""
    turns: list[_Turn] = []
    by_id: dict[str, deque[_Exchange]] = {}
    latest: list[_Turn] = []  # whose calls the next results are expected to answer
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role == "tool":
            strays = _match_by_id(list(run), by_id)
            turns += map(_Turn, _match_by_order(strays, latest))
            latest = []
        elif role == "assistant":
            latest = [_assistant_turn(message) for message in run]
            turns += latest
            # Some clients number their calls anew in every turn, so the latest use of an id wins.
            by_id |= _index_by_id([each for turn in latest for each in turn.exchanges])
        else:
            turns += map(_Turn, run)
    return list(_flatten(turns))


def _assistant_turn(message: MessageDict) -> _Turn:
    return _Turn(message, [_Exchange(call) for call in message.get("tool_calls", ())])


def missing_result(call: Mapping[str, Any]) -> MessageDict:
    """Makes the placeholder for a call that has no result."""
    return {"role": "tool", "content": NO_RESULT, **_reference_to(call)}


def _reference_to(call: Mapping[str, Any]) -> dict[str, Any]:
    return {"tool_call_id": call["id"]} if call.get("id") else {}


def _index_by_id(exchanges: Sequence[_Exchange]) -> dict[str, deque[_Exchange]]:
    index: dict[str, deque[_Exchange]] = defaultdict(deque)
    for exchange in exchanges:
        call_id = exchange.call.get("id")
        if call_id:
            index[str(call_id)].append(exchange)
    return index


def _match_by_id(
    results: list[MessageDict], by_id: Mapping[str, deque[_Exchange]]
) -> list[MessageDict]:
    """Gives each result to the call with its id, and returns those that found none."""
    strays = []
    for result in results:
        waiting = by_id.get(str(result.get("tool_call_id") or ""))
        if not waiting:
            strays.append(result)
            continue
        waiting[0].results.append(result)
        if len(waiting) > 1:  # Calls that share an id are answered in order.
            waiting.popleft()
    return strays


def _match_by_order(results: list[MessageDict], latest: Sequence[_Turn]) -> list[MessageDict]:
    """Gives results that have no known id to the open calls just before them, and returns the rest.

    A result that names its tool goes to a call of that tool.
    """
    if not results:
        return []
    # Where other results did find their calls by id, an unknown id means a call that is gone.
    ids_are_reliable = any(each.results for turn in latest for each in turn.exchanges)
    open_calls = _open_calls(latest, len(results))
    by_name: dict[str, deque[_Exchange]] = defaultdict(deque)
    for exchange in open_calls:
        by_name[exchange.call["function"]["name"]].append(exchange)

    strays = []
    for result in results:
        waiting = by_name.get(str(result.get("name")), open_calls)
        while waiting and waiting[0].results:
            waiting.popleft()
        if waiting and not (ids_are_reliable and result.get("tool_call_id")):
            waiting[0].results.append(result)
        else:
            strays.append(result)
    return strays


def _open_calls(latest: Sequence[_Turn], num_results: int) -> deque[_Exchange]:
    """Returns the unanswered calls that so many results may answer, in their order.

    An earlier message's calls were interrupted, unless there are results left over for them.
    """
    open_calls: deque[_Exchange] = deque()
    for turn in reversed(latest):
        if len(open_calls) < num_results:
            open_calls.extendleft(each for each in reversed(turn.exchanges) if not each.results)
    return open_calls


def _flatten(turns: Sequence[_Turn]) -> Iterator[MessageDict]:
    """Yields each message, and after it the results of its calls if any must be shown."""
    for turn, following in itertools.zip_longest(turns, turns[1:]):
        yield turn.message
        is_answered = any(exchange.results for exchange in turn.exchanges)
        # A stray result right after an unanswered call would be read as its answer.
        precedes_stray = following is not None and following.message["role"] == "tool"
        if is_answered or precedes_stray:
            yield from (exchange.result() for exchange in turn.exchanges)
