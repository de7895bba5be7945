"""Makes any history fit a template: the one path from a dialect's messages to a template's."""

import functools
from collections.abc import Collection

from warmfleet.chat import repairs
from warmfleet.chat.formats import CallFormat
from warmfleet.chat.pairing import pair_results
from warmfleet.chat.repairs import History, Repair
from warmfleet.chat.tool_text import calls_as_text


class Fitter:
    """Applies the repairs that one template needs, in the order that lets each rely on the last."""

    def __init__(self, form: CallFormat, needed: Collection[str]) -> None:
        """Takes the model's call format, and the names of the repairs as in `_all_repairs`."""
        available = _all_repairs(form)
        assert available.keys() >= set(needed)
        self.needed = frozenset(needed)
        self._repairs = [repair for name, repair in available.items() if name in needed]

    def fit(self, messages: History) -> History:
        """Orders the results of calls, and then applies each repair."""
        fitted = pair_results(messages)
        for repair in self._repairs:
            fitted = list(repair(fitted))
        return fitted


def _all_repairs(form: CallFormat) -> dict[str, Repair]:
    """Returns every repair by its name, in the order in which they are applied."""
    return {
        # First the calls and results, since these may turn into turns of other roles.
        "answer_every_call": repairs.answer_every_call,
        "stray_results_as_user": repairs.stray_results_as_user,
        "one_call_a_message": repairs.one_call_a_message,
        "calls_as_text": functools.partial(calls_as_text, form),
        "results_as_user": repairs.results_as_user,
        # Then who speaks when.
        "drop_empty_answers": repairs.drop_empty_answers,
        "join_late_system": repairs.join_late_system,
        "lone_system_as_user": repairs.lone_system_as_user,
        "system_as_user": repairs.system_as_user,
        "start_with_user": repairs.start_with_user,
        "join_users": repairs.join_users,
        "join_assistants": repairs.join_assistants,
        "text_before_calls": repairs.text_before_calls,
        "text_before_earlier_calls": repairs.text_before_earlier_calls,
        "user_between_assistants": repairs.user_between_assistants,
        "answer_after_results": repairs.answer_after_results,
        "system_in_last_user": repairs.system_in_last_user,
        # Last, the keys of each message.
        "give_ids": repairs.give_ids,
        "number_ids": repairs.number_ids,
        "shorten_ids": repairs.shorten_ids,
        "name_results": repairs.name_results,
        "arguments_as_objects": repairs.arguments_as_objects,
        "escape_strings": functools.partial(repairs.escape_strings, form.raw_quote),
        "arguments_as_text": repairs.arguments_as_text,
        "copy_reasoning": repairs.copy_reasoning,
        "text_into_reasoning": repairs.text_into_reasoning,
        "no_text_as_none": repairs.no_text_as_none,
        "content_as_parts": repairs.content_as_parts,
    }


# These leave only users and assistants who take turns, which every template can show.
PLAIN_TURNS = frozenset(
    {
        "calls_as_text",
        "results_as_user",
        "drop_empty_answers",
        "join_late_system",
        "system_as_user",
        "start_with_user",
        "join_users",
        "join_assistants",
    }
)
