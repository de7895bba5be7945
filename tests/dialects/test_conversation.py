"""Every dialect reads into one `Conversation`, whose parts remember where they came from."""

import json

import pytest

from warmfleet.api.conversation import Chat, Conversation, normalize
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects import DIALECTS
from warmfleet.dialects.responses_record import stored_conversation, write_record
from warmfleet.dialects.translation import Origin

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"

HI = {"role": "user", "content": "Hi"}
PLAIN_BODIES = {
    CHAT: {"messages": [HI]},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": [HI], "max_tokens": 9},
}


def chat_of(path, body, earlier=None):
    translation = DIALECTS[path](PLAIN_BODIES[path] | body, Origin("id", earlier=earlier))
    return normalize(translation.call.requests[0].prompt)


def test_a_template_gets_unknown_keys_in_the_callers_order():
    function = {"arguments": '{"b": 1, "a": 2}', "name": "f", "note": None}
    call = {"function": function, "index": 0, "id": None}
    sent = [
        {"mood": "calm", "content": ["a", "b"], "name": None, "role": "developer"},
        {"tool_calls": [call], "role": "assistant", "weight": 0},
    ]
    parsed = {"arguments": {"b": 1, "a": 2}, "name": "f", "note": None}
    shown_call = {"function": parsed, "index": 0, "type": "function"}
    expected = [
        {"mood": "calm", "content": "a\nb", "role": "system"},
        {"role": "assistant", "weight": 0, "content": "", "tool_calls": [shown_call]},
    ]
    conversation = Conversation.read(sent)
    assert json.dumps(conversation.for_template()) == json.dumps(expected)
    # A client sends it to a gateway in OpenAI's shape, where it is read again.
    assert json.dumps(Conversation.read(list(conversation)).for_template()) == json.dumps(expected)


def test_each_message_knows_its_place_though_the_dialect_joins_and_reorders_them():
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f"}]}
    result = {"type": "tool_result", "tool_use_id": "a"}
    answer = {"role": "user", "content": [{"type": "text", "text": "Here."}, result]}
    chat = chat_of(MESSAGES, {"system": "Be brief.", "messages": [HI, HI, call, answer]})
    assert [(message.role, message.field) for message in chat.messages.messages] == [
        ("system", "system"),
        ("user", "messages[0]"),
        ("assistant", "messages[2].content[0]"),
        ("tool", "messages[3].content[1]"),
        ("user", "messages[3]"),
    ]


IMAGE_BLOCK = {"role": "user", "content": [{"type": "text", "text": "See"}, {"type": "image"}]}
IMAGE_ITEM = {"role": "user", "content": [{"type": "input_image"}]}
FUNCTION = {"type": "function", "name": "f"}
SPACE = {"type": "namespace", "name": "n", "tools": [FUNCTION, FUNCTION | {"name": "g"}]}
DEFERRED = {"name": "later", "input_schema": {}, "defer_loading": True}
BAD_GRAMMAR = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "peg"}}


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, {"messages": [HI, {"content": "?"}]}, "messages[1].role"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [1]}]},
            "messages[0].tool_calls[0]",
        ),
        (MESSAGES, {"system": "S", "messages": [HI, IMAGE_BLOCK]}, "messages[1].content[1]"),
        (MESSAGES, {"tools": [DEFERRED, {"name": "", "input_schema": {}}]}, "tools[1].name"),
        (MESSAGES, {"output_config": {"effort": "vast"}}, "output_config.effort"),
        (MESSAGES, {"reasoning_effort": "vast"}, "reasoning_effort"),
        (MESSAGES, {"output_format": {"type": "json_schema"}}, "output_config.format"),
        (RESPONSES, {"instructions": "S", "input": [IMAGE_ITEM]}, "input[0].content[0]"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"tools": [SPACE, FUNCTION | {"parameters": 1}]}, "tools[1].parameters"),
        (RESPONSES, {"tools": [FUNCTION, SPACE, SPACE]}, "tools[2].tools[0].name"),
        (RESPONSES, {"tools": [SPACE, BAD_GRAMMAR]}, "tools[1].format.syntax"),
    ],
)
def test_a_refusal_names_the_callers_own_field(path, body, field):
    with pytest.raises(InvalidRequestError) as refusal:
        chat_of(path, body).messages.check_media(continues_last=False, reads_images=False)
    assert refusal.value.field == field


def test_a_refusal_of_pythons_messages_names_their_place():
    with pytest.raises(InvalidRequestError) as refusal:
        normalize(Chat([HI, {"role": "user", "content": [{"type": "text", "text": 1}]}]))
    assert refusal.value.field == "messages[1].content[0].text"


RECORD = [
    b'{"id":"resp_1"}',
    b'{"top_p":1}',
    b'{"tools":{"g":{"chat":{"type":"function","function":{"name":"g"}},'
    b'"call_fields":{"type":"function_call","name":"g"}}}}',
    b'{"role":"user","content":"Look."}',
    b'{"role":"assistant","content":"","reasoning":"Hm.","tool_calls":[{"id":"a",'
    b'"type":"function","function":{"name":"g","arguments":"{\\"x\\":  1}"}}]}',
    b'{"role":"tool","content":[{"type":"text","text":"A chart."},{"type":"image"}],'
    b'"tool_call_id":"a"}',
    b'{"role":"assistant","content":"Nice."}',
]


def test_a_stored_response_is_continued_and_stored_again_byte_for_byte():
    stored = stored_conversation("previous_response_id", RECORD)
    assert write_record({"id": "resp_1"}, {"top_p": 1}, stored) == RECORD

    chat = chat_of(RESPONSES, {"previous_response_id": "resp_1"}, earlier=RECORD)
    _, asked, result, _, question = chat.messages.for_template()
    assert asked["tool_calls"][0]["function"] == {"name": "g", "arguments": {"x": 1}}
    assert result["content"].startswith("A chart.\n[image left out")
    assert question == HI
    assert chat.tools == [{"type": "function", "function": {"name": "g"}}]
