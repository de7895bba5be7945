import json

import pytest
from tokenizers import Tokenizer, models

from support.histories import ordinary_chat
from support.templates import byte_tokenizer
from warmfleet import ConfigError, InvalidRequestError
from warmfleet.api.request import Chat, Request
from warmfleet.chat.control_tokens import ControlTokens
from warmfleet.chat.template import ChatTemplate, read_chat_template
from warmfleet.chat.template_traits import learn_traits
from warmfleet.chat.tokenizer import Tokenizer as OurTokenizer
from warmfleet.core.options import PromptOptions
from warmfleet.frontend.prepare import Preparer
from warmfleet.models import open_checkpoint
from warmfleet.models.tokenizer import LoadedTokenizer, load_tokenizer

# Uses everything that transformers adds to Jinja.
TEMPLATE = """{{ bos_token }}
{% if tools is not none %}
    {{ tools | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'skipped' %}{% continue %}{% endif %}
    {% if message.role == 'wrong' %}{{ raise_exception('No such role') }}{% endif %}
    [{{ message.role }}] {% generation %}{{ message.content }}{% endgeneration %}
    {% if 'tool_calls' in message %}{{ message.tool_calls[0].function | tojson }}{% endif %}
    {{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant {{ mood }} {{ strftime_now('%Y') }}]{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "größe", "description": "a < b & 'c'"}}]
CALL = {"type": "function", "function": {"name": "größe", "arguments": {"z": 1, "a": 2}}}
BARE = LoadedTokenizer(None, {}, {})
USER = {"role": "user", "content": "Wie groß ist 北京? {{ 1 + 1 }}"}
MESSAGES = [
    USER,
    {"role": "skipped", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "16,410"},
    {"role": "assistant", "content": "It is"},
]


@pytest.fixture(scope="module")
def preparer(tiny_model):
    return Preparer(open_checkpoint(tiny_model))


@pytest.fixture(scope="module")
def reference(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)


def render(source, messages, **settings):
    return text_of(ChatTemplate(source, {}), Chat(messages, **settings))


def text_of(template, chat):
    source = template.source_for(chat)
    controls = ControlTokens(OurTokenizer(byte_tokenizer()), source, learn_traits(source), ())
    return template.render(chat, controls, 10_000).text


@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize(("add", "keep_open"), [(True, False), (False, False), (False, True)])
def test_text_and_tokens_equal_those_of_transformers(preparer, reference, tools, add, keep_open):
    chat = Chat(MESSAGES, tools, add, keep_open, {"mood": "calm"}, TEMPLATE)
    prompt = preparer.tokenize(Request(chat))
    tokens, text = prompt.tokens, prompt.text
    settings = {"add_generation_prompt": add, "continue_final_message": keep_open, "mood": "calm"}
    settings |= {"tools": tools, "chat_template": TEMPLATE}
    assert text == reference.apply_chat_template(MESSAGES, tokenize=False, **settings)
    assert tokens.tolist() == reference.apply_chat_template(MESSAGES, **settings)["input_ids"]


def test_a_chat_in_the_model_s_own_template_has_the_tokens_of_transformers(preparer, reference):
    for seed in range(20):
        messages = ordinary_chat(seed, has_system=seed % 2)
        expected = reference.apply_chat_template(messages, add_generation_prompt=True)
        assert preparer.tokenize(Request(Chat(messages))).tokens.tolist() == expected["input_ids"]


def test_messages_as_openai_clients_send_them_render_like_plain_ones():
    call = {**CALL, "function": {**CALL["function"], "arguments": '{"z": 1, "a": 2}'}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    sent = [
        {"role": "developer", "content": parts, "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    assert render(TEMPLATE, sent) == render(
        TEMPLATE, [{"role": "system", "content": "a\nb"}, MESSAGES[2]]
    )


@pytest.mark.parametrize(
    ("source", "messages", "problem"),
    [
        (None, [USER], "--chat-template"),
        (TEMPLATE, [], "must not be empty"),
        (TEMPLATE, [{"content": "Hi"}], r"messages\[0\]\.role"),
        (TEMPLATE, [{"role": "user", "content": [{"type": "smell"}]}], "a part must be text"),
        (TEMPLATE, [{"role": "user", "content": "\ud800"}], "surrogate"),
        (TEMPLATE, [{"role": "wrong"}], "No such role"),
        ("{{ messages.__class__.__mro__[1] }}", [USER], "unsafe"),
        ("{{ messages.append(1) }}", [USER], "unsafe"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{{ 'x' * 999 }}"
            + "{% endfor %}" * 2,
            [USER],
            "10000",
        ),
    ],
    ids=lambda value: "",
)
def test_a_chat_that_cannot_be_rendered_safely_is_refused(source, messages, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        render(source, messages)


def test_template_variables_cannot_replace_the_messages():
    with pytest.raises(InvalidRequestError, match="must not set messages"):
        render(TEMPLATE, [USER], template_kwargs={"messages": []})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_file_may_be_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "chat.jinja"
    path.write_text(TEMPLATE, encoding=encoding, newline="\r\n")
    assert read_chat_template(BARE, PromptOptions(chat_template=path)).source == TEMPLATE


def test_a_broken_template_file_is_refused_at_start_with_its_line(tmp_path):
    (tmp_path / "chat.jinja").write_text("fine\n{% for %}")
    with pytest.raises(ConfigError, match="line 2"):
        read_chat_template(BARE, PromptOptions(chat_template=tmp_path / "chat.jinja"))


NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
TOOL_USE = "additional_chat_templates/tool_use.jinja"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("inline", "files", "texts"),
    [
        (NAMED, {}, ["plain", "tools"]),
        ("old", {"chat_template.jinja": "{{ eos_token }}\né"}, ["</s>\né"] * 2),
        ("old", {"chat_template.jinja": "plain", TOOL_USE: "tools"}, ["plain", "tools"]),
        ("plain", {TOOL_USE: "tools"}, ["plain", "tools"]),
        (None, {"chat_template.json": '{"chat_template": "plain"}'}, ["plain"] * 2),
    ],
    ids=["list", "file", "files", "both", "json"],
)
def test_a_model_s_templates_are_found_wherever_it_keeps_them(
    tmp_path, inline, files, texts, encoding
):
    Tokenizer(models.BPE({"a": 0}, [])).save(str(tmp_path / "tokenizer.json"))
    settings = json.dumps({"chat_template": inline, "eos_token": "</s>"})
    for name, text in {"tokenizer_config.json": settings, **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    template = read_chat_template(load_tokenizer(tmp_path), PromptOptions())
    assert [text_of(template, Chat([USER], tools)) for tools in (None, TOOLS)] == texts


def test_a_model_s_broken_template_fails_only_its_chats():
    template = ChatTemplate("{% for %}", {})
    with pytest.raises(InvalidRequestError, match="the chat template failed"):
        text_of(template, Chat([USER], TOOLS))


def test_a_late_system_message_keeps_its_place_where_a_template_has_none_for_it():
    show = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}"
    dropping = show.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
    refusing = (
        "{{ raise_exception('no') if messages[1:] | selectattr('role', 'eq', 'system') | list }}"
    )
    roles = [
        "system",
        "user",
        "system",
        "assistant",
        "system",
        "user",
        "assistant",
        "tool",
        "system",
    ]
    messages = [{"role": role, "content": str(i)} for i, role in enumerate(roles)]
    assert render(show, messages) == "s:0|u:1|s:2|a:3|s:4|u:5|a:6|t:7|s:8|"
    for source in (dropping, refusing + show):
        assert render(source, messages) == "s:0|u:1\n\n2|a:3|u:4\n\n5|a:6|t:7\n\n8|"


def test_documents_reach_a_template_that_reads_them():
    assert render("{{ documents[0].text }}", [USER], documents=[{"text": "B"}]) == "B"


def test_the_operators_variables_are_defaults_that_a_request_beats(tiny_model):
    defaults = {"mood": "calm", "enable_thinking": False}
    options = PromptOptions(default_chat_template_kwargs=defaults)
    preparer = Preparer(open_checkpoint(tiny_model), options)

    def shown(**settings):
        chat = Chat([USER], template="{{ mood }} {{ enable_thinking }}", **settings)
        return preparer.tokenize(Request(chat)).text

    assert shown() == "calm False"
    assert shown(template_kwargs={"mood": "glad"}, reasoning_effort="low") == "glad True"
    with pytest.raises(ConfigError, match="default_chat_template_kwargs must not set tools"):
        read_chat_template(BARE, PromptOptions(default_chat_template_kwargs={"tools": []}))
