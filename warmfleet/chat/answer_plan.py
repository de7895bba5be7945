"""Decides, for one chat, what binds its answer and how that answer is read."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from warmfleet.api.params import SamplingParams, StructuredOutputsParams
from warmfleet.api.request import Chat
from warmfleet.chat import formats
from warmfleet.chat.answer_grammar import AnswerFrame
from warmfleet.chat.formats import AnswerShape, Stage, ThinkingFormat
from warmfleet.chat.loose_schemas import ANY_ARGUMENTS
from warmfleet.chat.reader import AnswerReader
from warmfleet.chat.template_traits import TemplateTraits
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.chat.tools import ToolUse, tool_use
from warmfleet.wire.generation import ThinkingBudget

# In tokens, where the template has no use for an effort. Higher ones have no bound.
_EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}


@dataclass(frozen=True, slots=True)
class AnswerPlan:
    constraint: StructuredOutputsParams | None = None
    frame: AnswerFrame | None = None  # a grammar around the constraint, or in its place
    budget: ThinkingBudget | None = None
    barred: tuple[tuple[int, ...], ...] = ()  # runs of tokens
    end_ids: tuple[int, ...] = ()
    call_ids: tuple[int, ...] = ()  # tokens that only an answer with a tool call has
    marker_ids: frozenset[int] = frozenset()  # special tokens that the reader must see
    new_reader: Callable[[str], AnswerReader] | None = None  # unless the answer is plain text


def plan_answer(
    chat: Chat,
    prompt: str,
    params: SamplingParams,
    traits: TemplateTraits,
    tokenizer: Tokenizer,
    always_splits: bool,
) -> AnswerPlan:
    """For a chat that has been rendered as `prompt`, and valid `params`."""
    known, thinking = traits.formats, traits.formats.thinking
    tools = tool_use(chat)
    constraint = None if tools and tools.required else params.structured_outputs
    is_asked = bool(
        always_splits
        or chat.split_reasoning
        or chat.reasoning_effort
        or params.thinking_token_budget is not None
        or not thinking.may_be_inline
    )
    stage = _stage(chat, prompt, thinking)
    if constraint and not is_asked:  # This caller expects the whole text to fit.
        stage = "after"
    may_think = stage == "inside" or (stage == "before" and known.thinks)
    may_bind = chat.tool_choice is not None or (tools is not None and tools.strict)
    bound = _bound_tools(tools, constraint) if may_bind else None
    splits = is_asked or chat.split_reasoning is None
    shape = AnswerShape(known, stage, splits, tools, is_enforced=bound is not None)
    plan = AnswerPlan(constraint)
    if bound or (constraint and may_think):
        frame = AnswerFrame(shape, bound, constraint, may_think, tokenizer.special_by_text)
        plan = replace(plan, frame=frame)
    if may_think and (num_tokens := _budget(chat, params, traits)) is not None:
        plan = _with_budget(plan, num_tokens, shape, tokenizer)
    if tools or is_asked or (splits and may_think):
        plan = _with_reader(plan, shape, params, tokenizer)
    return plan


def _stage(chat: Chat, prompt: str, thinking: ThinkingFormat) -> Stage:
    if chat.continue_final_message:
        message = chat.messages[-1]
        begun = json.dumps(message.get("content"))
        return "inside" if begun.rfind(thinking.opener) > begun.rfind(thinking.closer) else "after"
    end = prompt.rstrip()
    if end.endswith(thinking.opener):
        return "inside"
    # With channels, every turn begins as reasoning ends.
    return "after" if end.endswith(thinking.closer) and not thinking.answer_opener else "before"


def _bound_tools(tools: ToolUse | None, answer: StructuredOutputsParams | None) -> ToolUse | None:
    """Returns the tools if their calls are enforced, each with the schema that binds it."""
    if tools is None or (answer and answer.json is None):  # No call fits a regex or a choice.
        return None
    if tools.required or answer:
        return tools
    if not tools.strict:
        return None
    # The grammar is only there for the strict tools, so it leaves the others' arguments alone.
    schemas = {
        name: schema if name in tools.strict else ANY_ARGUMENTS
        for name, schema in tools.schemas.items()
    }
    return replace(tools, schemas=schemas)


def _budget(chat: Chat, params: SamplingParams, traits: TemplateTraits) -> int | None:
    effort = chat.reasoning_effort
    if params.thinking_token_budget is not None:
        return params.thinking_token_budget
    return _EFFORT_BUDGETS.get(effort or "") if effort == "none" or not traits.efforts else None


def _with_budget(
    plan: AnswerPlan, num_tokens: int, shape: AnswerShape, tokenizer: Tokenizer
) -> AnswerPlan:
    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, False).tolist())

    thinking = shape.formats.thinking
    budget = ThinkingBudget(
        num_tokens,
        opener=thinking.opener if shape.stage == "before" else "",
        closer=formats.split_markers(thinking.closer)[0],
        closing=encode(thinking.pad + thinking.closer),
    )
    # With channels, a model could simply begin to reason again.
    again = thinking.closer + thinking.opener.removesuffix(formats.MESSAGE)
    is_needed = thinking.answer_opener and plan.frame is None
    return replace(plan, budget=budget, barred=(encode(again),) if is_needed else ())


def _with_reader(
    plan: AnswerPlan, shape: AnswerShape, params: SamplingParams, tokenizer: Tokenizer
) -> AnswerPlan:
    special = tokenizer.special_by_text
    markers = frozenset(shape.formats.markers(shape.tools is not None) & special.keys())
    hidden = markers if params.skip_special_tokens else frozenset()
    calls = shape.formats.calls
    signs = (formats.first_marker(calls.opener), *calls.ends[:1]) if shape.tools else ()
    spelled = (tokenizer.token_id(sign) for sign in filter(None, signs))
    return replace(
        plan,
        call_ids=tuple(token_id for token_id in spelled if token_id is not None),
        end_ids=tuple(special[end] for end in calls.ends if end in markers),
        marker_ids=frozenset(special[marker] for marker in hidden),
        new_reader=functools.partial(AnswerReader, shape, hidden),
    )
