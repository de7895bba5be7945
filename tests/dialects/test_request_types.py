"""No field of the `openai` and `anthropic` packages' request types is ignored in silence.

Each one changes the outcome, is refused by name, or is listed here as having no effect on the
answer. So a new field in either package fails this test until somebody has decided about it.
"""

import re
from typing import Literal, TypedDict

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import InputTokenCountParams, ResponseCompactParams
from openai.types.responses import response_create_params as responses

from support.request_types import FieldWalk, Refused
from warmfleet.api.results import Chunk, ParsedText, ReasoningDelta, TextDelta, Usage
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.options import PromptOptions
from warmfleet.dialects import DIALECTS
from warmfleet.dialects.translation import Origin
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint
from warmfleet.wire.cache_report import CacheReport

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

NO_EFFECT = {
    "who asks, and how to bill, route or log it": """
        body.user body.metadata body.safety_identifier body.service_tier body.prompt_cache_key
        body.access_programs body.storage_routing body.billing_policy body.inference_geo body.speed
        body.user_profile_id body.workspace_id body.diagnostics body.betas""",
    "how a stream is cut or padded": """
        stream_options.include_obfuscation tools.eager_input_streaming""",
    "it tunes something that is refused, or that never happens here": """
        body.background_options body.max_tool_calls body.fallbacks body.fallback_credit_token
        *.block_binding *.async""",
    "a record of where an earlier item came from": """
        message.id message.status message.phase reasoning.id reasoning.status *_call.id
        *_call.status *_output.id *_output.status tool_search_call.execution
        tool_search_output.execution *.caller output_text.annotations output_text.logprobs
        text.citations""",
    "only the service that wrote it can read it": """
        reasoning.encrypted_content redacted_thinking.data""",
    "reasoning is always given whole, and a schema is always enforced": """
        reasoning.generate_summary json_schema.strict json_schema.name""",
    "it has one value": "prompt_cache_breakpoint.mode text.media_type",
    "media is replaced by a note, which the reply mentions": """
        body.image image.* image_url.image_url input_image.[dfi]* input_file.[df]* file.file*
        input_audio.[afi]* input_video_reference.[efv]* audio.id base64.* url.url""",
    "the reply's notes say that the object is not applied": """
        one.type one.compact_threshold clear_tool_uses_*.* compact_*.* tokens.*""",
}
# What one dialect has no use for, though another has.
NO_EFFECT_IN = {CHAT: ["body.store"], RESPONSES: ["body.stream_options", "reasoning.summary"]}
# The walk's values cannot show what these do, so each has a test of its own.
TESTED_APART = ["body.model", "body.stream", "body.include", "thinking.signature"]

TEMPLATE = """\
{{ tools | tojson }} <tool_call></tool_call> <think></think> {{ reasoning_effort }}
{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }} {{ m.tool_call_id }}
{{ m.reasoning_content }} {{ m.content }} {{ m.tool_calls or "" }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{% endif %}"""
QUESTION = {"role": "user", "content": "Hi"}
THOUGHTS = {
    CHAT: [],
    RESPONSES: [{"type": "reasoning", "summary": "Hm."}],
    MESSAGES: [{"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}],
}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": name}} for name in ("one", "two")],
    RESPONSES: [{"type": "function", "name": name} for name in ("one", "two")],
    MESSAGES: [{"name": name, "input_schema": {}} for name in ("one", "two")],
}
OTHER_TOOL = {
    CHAT: {"type": "function", "function": {"name": "other"}},
    RESPONSES: {"type": "tool_search", "execution": "client"},
    MESSAGES: {"name": "other", "input_schema": {}},
}
UNSTABLE = re.compile(r'[0-9a-f]{24,}|"(created|created_at|completed_at)":\d+')


def in_context(path, body):
    """Surrounds what the walk wrote with a history and tools, which some fields act on."""
    body = {"temperature": 1, "seed": 1} | body | {"model": "tiny"}
    if path == COMPLETIONS:
        return body
    key = "input" if path == RESPONSES else "messages"
    if isinstance(turns := body.get(key, []), list):
        later = [*THOUGHTS[path], {"role": "assistant", "content": "So."}, QUESTION]
        body[key] = [QUESTION, *turns, *later, *later]
    if "tools" not in body:
        return body | {"tools": TOOLS[path]} if "tool_choice" in body else body
    # A tool is deferred only if there is another to find it with.
    is_deferring = "defer_loading" in str(body["tools"])
    return body | {"tools": [*body["tools"], OTHER_TOOL[path]]} if is_deferring else body


def completed(label, name, value):
    """Adds to an object what its field `name` needs in order to matter."""
    if label == "tool_search" and name != "execution":
        return value | {"execution": "client"}
    if name == "clear_at":
        return value | {"content": "Hurry."}
    if (label, name) == ("function_call_output", "namespace"):
        return value | {"name": "one"}
    return value


@pytest.fixture(scope="module")
def preparer(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("types") / "chat.jinja"
    template.write_text(TEMPLATE)
    return Preparer(open_checkpoint(tiny_model), PromptOptions(chat_template=template), 4096)


def outcome(preparer, path, body):
    """What the model is given for a body, and what the client gets for one fixed answer."""
    try:
        translation = DIALECTS[path](in_context(path, body), Origin("id"))
        with translation.naming_fields():
            prepared = preparer.prepare(translation.call.requests[0])
    except InvalidRequestError as error:
        return Refused(error.field)
    translation.note_prepared(prepared)
    translation.begin("tiny", [prepared.tokens], preparer.tokenizer.token_bytes)
    said = ParsedText([ReasoningDelta("a"), TextDelta("b")], 0, 0)
    totals = {"usage": Usage(1, 1, 0), "cache_report": CacheReport()}
    chunk = Chunk(0, "b", [], finish_reason="stop", parsed=said, **totals)
    # The last event of Responses is left out, since to repeat a setting is not to heed it.
    reply = UNSTABLE.sub("", translation.events(0, chunk, False).decode())
    call = translation.call
    is_parallel = getattr(prepared.request.prompt, "parallel_tool_calls", None)
    delivery = (reply, is_parallel, call.include_usage, tuple(call.notes), translation.key is None)
    params = prepared.params
    text_flags = (params.include_stop_str_in_output, params.skip_special_tokens, params.detokenize)
    text = (params.stop, params.stop_token_ids, text_flags, prepared.echo)
    asked = (prepared.tokens.tobytes(), prepared.sampling, prepared.n, text)
    retention = (bool(prepared.salt), call.params.cache_retention_s)
    return asked, retention, delivery


@pytest.mark.parametrize(
    ("path", "root"),
    [
        (COMPLETIONS, completions.CompletionCreateParamsNonStreaming),
        (CHAT, chat.CompletionCreateParamsNonStreaming),
        (RESPONSES, responses.ResponseCreateParamsNonStreaming),
        (MESSAGES, beta_messages.MessageCreateParamsNonStreaming),
    ],
    ids=["completions", "chat", "responses", "messages"],
)
def test_each_field_is_used_or_refused_or_listed(preparer, path, root):
    listed = [*" ".join(NO_EFFECT.values()).split(), *NO_EFFECT_IN.get(path, ()), *TESTED_APART]
    walk = FieldWalk(lambda body: outcome(preparer, path, body), completed, listed)
    assert sorted(walk.unheeded(root)) == []


def test_the_walk_finds_a_field_that_is_ignored(preparer):
    class Config(TypedDict, total=False):
        effort: Literal["low", "high"]
        mood: str

    class Body(TypedDict, total=False):
        reasoning: Config

    walk = FieldWalk(lambda body: outcome(preparer, RESPONSES, body), completed, [])
    assert walk.unheeded(Body) == {"reasoning.mood"}


def test_the_other_request_types_have_no_further_field(preparer):
    def names(kind):
        return kind.__annotations__.keys()

    assert names(messages.MessageCreateParamsBase) <= names(beta_messages.MessageCreateParamsBase)
    others = names(ResponseCompactParams) | names(InputTokenCountParams)
    for name in others - names(responses.ResponseCreateParamsBase):
        assert outcome(preparer, RESPONSES, {name: "one"}) == Refused(name)
