"""Any history that an agent sends reaches the model whole, through a template of any kind."""

import json

import pytest
from transformers import TokenizersBackend

from support.histories import agent_history, ordinary_chat
from support.templates import KINDS, byte_tokenizer, write_model
from warmfleet import InvalidRequestError
from warmfleet.api.request import Chat, Request

SEEDS = range(60)
USER = {"role": "user", "content": "Go"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2**23}}

every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bytes")


@pytest.fixture(scope="module")
def preparer(folder, tiny_model):
    return write_model(folder, tiny_model, byte_tokenizer())


@pytest.fixture(scope="module")
def prompt(preparer):
    def prompt(kind, messages, tools=None, **settings):
        chat = Chat(messages, tools, template=KINDS.get(kind, kind), **settings)
        return preparer.tokenize(Request(chat))

    return prompt


def calls(*ids, content=None):
    made = [{"id": id, "function": {"name": f"f{id}", "arguments": "{}"}} for id in ids]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(call_id, content, **keys):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **keys}


@every_kind
def test_every_text_of_an_agents_history_reaches_the_prompt(prompt, kind):
    for seed in SEEDS:
        history = agent_history(seed)
        text = prompt(kind, history.messages, history.tools).text
        assert [each for each in history.texts if each not in text] == [], seed


@every_kind
def test_results_follow_their_calls_and_come_in_the_same_order(prompt, kind):
    for seed in SEEDS:
        history = agent_history(seed)
        text = prompt(kind, history.messages, history.tools).text
        places = [(text.index(call), text.index(answer)) for call, answer in history.pairs]
        assert all(call < answer for call, answer in places), seed
        assert sorted(places) == sorted(places, key=lambda place: place[1]), seed


@every_kind
def test_an_ordinary_chat_has_exactly_the_ids_of_transformers(prompt, folder, kind):
    reference = TokenizersBackend.from_pretrained(folder)
    for seed in SEEDS:
        messages = ordinary_chat(seed, has_system=seed % 2 and kind != "alternates")
        if kind == "parts":
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        expected = reference.apply_chat_template(
            messages, chat_template=KINDS[kind], add_generation_prompt=True
        )
        assert prompt(kind, messages).tokens.tolist() == expected["input_ids"], seed


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"short ids", "channels"}))
def test_an_agents_next_step_begins_with_its_last_prompt(prompt, kind):
    """The two that are left out rewrite earlier turns themselves."""
    tools = [{"type": "function", "function": {"name": "fa"}}]
    messages = [{"role": "system", "content": "Be brief"}, USER]
    steps = [
        [calls("a", "b", content="First"), result("b", "B"), result("a", "A")],
        [calls("c"), result("c", "C"), USER],
        [{"role": "assistant", "content": "Done"}, {"role": "system", "content": "Mind"}, USER],
    ]
    for step in steps:
        before = prompt(kind, messages, tools, add_generation_prompt=False).text
        messages = messages + step
        assert prompt(kind, messages, tools).text.startswith(before)


BRIEF = (
    "{% for m in messages[1:] %}{{ m.role[0] }}:{{ m.content }}"
    "{{ m.tool_calls | map(attribute='function') | map('tojson') | join if m.tool_calls }}|"
    "{% endfor %}{{ messages[0].content }}"
)


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ([calls("a", "b"), result("b", "B"), result("a", "A")], "a t:A t:B"),
        ([calls("a", "b"), result("b", "B")], "a t:[no_result] t:B"),
        ([calls("a"), calls("b"), result("b", "B"), result("a", "A")], "a t:A a t:B"),
        ([calls("a"), USER, result("a", "A")], "a t:A u:Go"),
        ([calls("a"), result("a", "A"), calls("a"), result("a", "B")], "a t:A a t:B"),
        ([calls("a", "a"), result("a", "A"), result("a", "B")], "a t:A t:B"),
        ([calls("a"), result("a", "A"), result("a", "B")], "a t:A\n\nB"),
        ([calls("a", "b"), result(None, "A"), result(None, "B")], "a t:A t:B"),
        ([calls("a", "b"), result(None, "B"), result("a", "A")], "a t:A t:B"),
        ([calls("a", "b"), result(None, "B", name="fb"), result(None, "A")], "a t:A t:B"),
        ([calls("a", "b"), result("b", "B"), result("x", "X")], "a t:[no_result] t:B t:X"),
        ([calls("a"), USER, calls("b"), result(None, "B")], "a u:Go a t:B"),
    ],
)
def test_a_result_is_paired_with_its_call_by_id_then_by_name_then_by_order(prompt, sent, shown):
    turns = prompt(BRIEF, [USER, *sent]).text.split("|")[:-1]
    brief = ["a" if turn.startswith("a:") else turn.replace(" ", "_") for turn in turns]
    assert " ".join(brief) == shown


@pytest.mark.parametrize("kind", ["alternates", "short ids", "runs on"])
def test_messages_that_must_be_joined_are_not_glued(prompt, kind):
    messages = [{"role": role, "content": text} for role, text in [
        ("user", "One"), ("user", "two"), ("assistant", "Three"), ("assistant", "four"),
    ]]  # fmt: skip
    text = prompt(kind, [*messages, USER]).text
    assert "One\n\ntwo" in text and "Three\n\nfour" in text


def test_a_greeting_stays_as_it_is_where_only_tools_make_the_template_strict(prompt):
    messages = [{"role": "assistant", "content": "Hello"}, USER]
    assert "Continue" not in prompt("one call", messages).text
    with_tools = prompt("one call", messages, [{"function": {"name": "f"}}]).text
    assert "<|turn|>assistant\nHello" in with_tools


@every_kind
@pytest.mark.parametrize("arguments", ['{"path": "src/ma', '["src/ma"]', '{"a": "src/ma\\ud800"}'])
def test_arguments_that_are_no_json_object_are_shown(prompt, kind, arguments):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    messages = [USER, {"role": "assistant", "tool_calls": [call]}, result("a", "Error")]
    assert "src/ma" in prompt(kind, messages).text


def test_a_tool_that_the_template_trips_over_keeps_the_templates_form_and_its_schema(prompt):
    def shown(schema):
        function = {"name": "f", "parameters": {"type": "object", "properties": {"n": schema}}}
        return prompt("channels", [USER], [{"type": "function", "function": function}]).text

    assert "// fn: integer  = 2" in shown({"type": "integer", "enum": [1, 2], "default": 2})
    assert '// fn: object JSON schema: {"type": ["string", "null"]}' in shown(
        {"type": ["string", "null"]}
    )


@pytest.mark.parametrize("kind", ["any role", "alternates"])
def test_tools_and_documents_go_in_the_system_prompt_if_the_template_has_no_place(prompt, kind):
    tool, document = {"type": "function", "function": {"name": "größe"}}, {"text": "Paris"}
    messages = [{"role": "system", "content": "Be brief"}, USER]
    text = prompt(kind, messages, [tool], documents=[document]).text
    parts = ["Be brief", json.dumps(document), json.dumps(tool, ensure_ascii=False), "<tool_call>"]
    assert all(0 <= text.find(part) < text.index("Go") for part in parts)


def test_a_history_that_fails_in_a_way_that_no_probe_shows_becomes_plain_turns(prompt):
    picky = "{{ raise_exception('No') if messages | selectattr('role', 'eq', 'tool') | list | "
    template = picky + "length > 2 }}" + KINDS["tagged"]
    messages = [USER, calls("a", "b", "c"), *(result(each, each * 3) for each in "abc")]
    text = prompt(template, messages).text
    assert all(each in text for each in ("fa", "fb", "fc", "aaa", "bbb", "ccc"))


def test_a_role_that_the_template_would_pass_over_is_refused(prompt):
    messages = [USER, {"role": "critic", "content": "Wrong"}]
    assert "critic\nWrong" in prompt("any role", messages).text
    with pytest.raises(InvalidRequestError, match=r"messages\[1\]\.role: .*no place .*'critic'"):
        prompt("three roles", messages)


def test_openais_older_function_messages_are_a_call_and_its_result(prompt):
    function = {"name": "f", "arguments": "{}"}
    older = [{"role": "assistant", "function_call": function}, {"role": "function", "content": "A"}]
    newer = [{"role": "assistant", "tool_calls": [{"function": function}]}, result(None, "A")]
    assert prompt("tagged", [USER, *older]).text == prompt("tagged", [USER, *newer]).text


@pytest.mark.parametrize(
    "later",
    [
        [{"role": "assistant", "content": "A cat"}, USER],
        [calls("a"), result("a", "A")],
        [USER],
    ],
)
def test_an_earlier_image_becomes_a_note_however_large_it_is(prompt, later):
    asking = {"role": "user", "content": [{"type": "text", "text": "What is it?"}, IMAGE]}
    tokenized = prompt("tagged", [asking, *later])
    assert "What is it?\n[image left out" in tokenized.text
    assert len(tokenized.notes) == 1 and "1 image part " in tokenized.notes[0]


def test_media_in_the_newest_result_become_notes_too(prompt):
    content = [IMAGE, IMAGE, {"type": "file", "file": {"file_id": "f"}}]
    notes = prompt("tagged", [USER, calls("a"), result("a", content)]).notes
    assert ["2 image parts" in notes[0], "1 file part" in notes[1]] == [True, True]
    assert prompt("tagged", [USER]).notes == ()


@pytest.mark.parametrize(
    ("later", "is_open"),
    [([], False), ([{"role": "system", "content": "Mind"}], False), ([calls(content="It")], True)],
)
def test_an_image_in_the_newest_user_turn_is_refused(prompt, later, is_open):
    messages = [{"role": "user", "content": [IMAGE]}, *later]
    with pytest.raises(InvalidRequestError, match="newest user turn has image"):
        prompt("tagged", messages, continue_final_message=is_open)


def test_kimi_gets_ids_that_count_the_conversations_calls(prompt):
    template = (
        "{# <|tool_calls_section_begin|> #}{% for m in messages %}{{ m.content }} "
        "{% for c in m.tool_calls or [] %}{{ c.id }} {{ c.function.arguments | tojson }} "
        "{% endfor %}{{ m.tool_call_id }} {% endfor %}"
    )
    messages = [USER, calls("a"), result("a", "A"), calls("b"), result("b", "B")]
    expected = "Go functions.fa:0 {} A functions.fa:0 functions.fb:1 {} B functions.fb:1"
    assert prompt(template, messages).text.split() == expected.split()


def test_tools_that_a_template_shows_only_beside_a_user_are_shown_with_no_user_too(prompt):
    template = (
        "{% for m in messages %}{{ tools | tojson if m.role == 'user' and tools }}"
        "{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    tools = [{"function": {"name": "find"}}]
    text = prompt(template, [{"role": "system", "content": "Begin"}], tools).text
    assert "find" in text and "Begin" in text
