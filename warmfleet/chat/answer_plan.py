"""Decides, for one chat, what binds its answer and how that answer is read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from warmfleet.api.conversation import read_message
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
    """Holds the rules that a worker applies to an answer, and the way to read it at the gateway."""

    constraint: StructuredOutputsParams | None = None
    frame: AnswerFrame | None = None  # a grammar around the constraint, or in its place
    budget: ThinkingBudget | None = None
    barred: tuple[tuple[int, ...], ...] = ()  # runs of tokens that must not be generated
    end_ids: tuple[int, ...] = ()  # tokens that end the turn, beside the model's own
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
    """Returns the plan for a chat that has been rendered as `prompt`. `params` must be valid.

    With `always_splits`, reasoning is told apart from the text whatever the request says.
    """
    thinking = traits.formats.thinking
    tools = tool_use(chat)
    # An answer that must be a call has no text to constrain.
    constraint = None if tools and tools.required else params.structured_outputs
    must_split = always_splits or _must_split_reasoning(chat, params, thinking)
    splits = must_split or chat.split_reasoning is None

    stage = _stage(chat, prompt, thinking)
    if constraint and not must_split:  # This caller expects the whole text to fit.
        stage = "after"
    may_think = stage == "inside" or (stage == "before" and traits.formats.thinks)

    enforced = None
    if tools is not None and (chat.tool_choice is not None or tools.strict):
        enforced = _enforced_tools(tools, constraint)
    shape = AnswerShape(
        traits.formats,
        stage,
        splits_reasoning=splits,
        tools=tools,
        is_enforced=enforced is not None,
    )

    plan = AnswerPlan(constraint)
    if enforced or (constraint and may_think):
        frame = AnswerFrame(
            shape,
            tools=enforced,
            answer=constraint,
            may_think=may_think,
            special=tokenizer.special_by_text,
        )
        plan = replace(plan, frame=frame)
    num_thinking_tokens = _budget(chat, params, traits) if may_think else None
    if num_thinking_tokens is not None:
        plan = _with_budget(plan, num_thinking_tokens, shape, tokenizer)
    if tools or must_split or (splits and may_think):
        plan = _with_reader(plan, shape, params, tokenizer)
    return plan


def _must_split_reasoning(chat: Chat, params: SamplingParams, thinking: ThinkingFormat) -> bool:
    """Tells whether the request shows that it knows of reasoning, or the format forces a split."""
    if chat.split_reasoning or chat.reasoning_effort:
        return True
    return params.thinking_token_budget is not None or not thinking.may_be_inline


def _stage(chat: Chat, prompt: str, thinking: ThinkingFormat) -> Stage:
    """Tells whether the answer begins before, inside or after its reasoning."""
    if chat.continue_final_message:
        begun = read_message("messages", chat.messages[-1]).text
        return "inside" if begun.rfind(thinking.opener) > begun.rfind(thinking.closer) else "after"
    end = prompt.rstrip()
    if end.endswith(thinking.opener):
        return "inside"
    # With channels, every turn begins as reasoning ends.
    return "after" if end.endswith(thinking.closer) and not thinking.answer_opener else "before"


def _enforced_tools(tools: ToolUse, answer: StructuredOutputsParams | None) -> ToolUse | None:
    """Returns the tools if their calls are enforced, each with the schema that binds it."""
    if answer and answer.json is None:  # No call fits a regex or a choice.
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
    """Returns the most tokens that the reasoning may take, or None for no limit."""
    effort = chat.reasoning_effort
    if params.thinking_token_budget is not None:
        return params.thinking_token_budget
    if traits.efforts and effort != "none":  # The template tells the model of the effort.
        return None
    return _EFFORT_BUDGETS.get(effort or "")


def _with_budget(
    plan: AnswerPlan, num_tokens: int, shape: AnswerShape, tokenizer: Tokenizer
) -> AnswerPlan:
    """Adds a thinking budget, with the tokens that close the reasoning once it is spent."""

    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False).tolist())

    thinking = shape.formats.thinking
    budget = ThinkingBudget(
        num_tokens,
        opener=thinking.opener if shape.stage == "before" else "",
        closer=formats.split_markers(thinking.closer)[0],
        closing=encode(thinking.pad + thinking.closer),
    )
    if not thinking.answer_opener or plan.frame is not None:
        return replace(plan, budget=budget)
    # With channels and no grammar, a model could simply begin to reason again.
    again = thinking.closer + thinking.opener.removesuffix(formats.MESSAGE)
    return replace(plan, budget=budget, barred=(encode(again),))


def _with_reader(
    plan: AnswerPlan, shape: AnswerShape, params: SamplingParams, tokenizer: Tokenizer
) -> AnswerPlan:
    """Adds the reader of the answer, and the special tokens that it needs to see."""
    special = tokenizer.special_by_text
    markers = frozenset(shape.formats.markers(shape.tools is not None) & special.keys())
    hidden = markers if params.skip_special_tokens else frozenset()
    calls = shape.formats.calls
    # A call shows in an answer's tokens by its opener, or by the token that ends its turn.
    signs = (formats.first_marker(calls.opener), *calls.ends[:1]) if shape.tools else ()
    sign_ids = (tokenizer.token_id(sign) for sign in signs if sign)
    return replace(
        plan,
        call_ids=tuple(token_id for token_id in sign_ids if token_id is not None),
        end_ids=tuple(special[end] for end in calls.ends if end in markers),
        marker_ids=frozenset(special[marker] for marker in hidden),
        new_reader=functools.partial(AnswerReader, shape, hidden),
    )
