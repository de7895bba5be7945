"""Each format, from its template through a worker's masks to what a client reads."""

import functools
import json
import random
import re

import jsonschema
import pytest

import support.speakers
from support.arguments import random_call
from support.speakers import HELLO, MARKERS, TEMPLATES, calls_of, tool, turn
from warmfleet import InvalidRequestError, StructuredOutputsParams
from warmfleet.chat.formats import Formats, numbered_id

NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"enum": [1, 10]}}}
TRIP = {
    "$defs": {"node": NODE},
    "properties": {
        "city": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 3},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "fast": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "route": {"$ref": "#/$defs/node"},
        "tags": {"type": "array", "items": {"enum": ["a", "b c"]}, "minItems": 1, "maxItems": 3},
    },
    "required": ["code", "days"],
}
TOOLS = [tool("trip", True, **TRIP), tool("clock", properties={})]
ARGUMENTS = {
    "city": 'Zürich "1 < 2"\n\\ {x}',
    "code": "42",
    "days": 3,
    "fast": None,
    "route": {"next": {"n": 10}},
    "tags": ["b c", "a"],
}
TWO_PATTERNS = {"type": "string", "allOf": [{"pattern": "^a+$"}, {"pattern": "^[ab]+$"}]}
SEVEN = {"structured_outputs": StructuredOutputsParams(json={"const": {"a": 7}})}
THINKERS = [
    name for name, source in TEMPLATES.items() if re.search("m.(reasoning|thinking)", source)
]

every_format = pytest.mark.parametrize("name", TEMPLATES)


def calls_for(name):
    calls = [("trip", ARGUMENTS), ("clock", {})]
    return calls[:1] if name in ("llama", "llama 4 json", "channels") else calls


written = functools.partial(support.speakers.written, tools=TOOLS)


def said(speaker, name, calls=(), content=""):
    lead = "<|channel|>final<|message|>" if name == "channels" and not calls else ""
    reasoning = "Hm.\n\nSo <tool_call>?" if name in THINKERS else None
    return written(speaker, name, turn(calls, lead + content, reasoning))


@every_format
def test_a_turn_as_the_template_writes_it_is_read_back_and_may_be_enforced(speakers, name):
    for speaker in speakers:
        calls = calls_for(name)
        text = written(speaker, name, turn(calls, reasoning="Hm.\n\nSo."))
        for choice in ("auto", "required"):
            prepared = speaker.prepare(name, tools=TOOLS, tool_choice=choice)
            output = speaker.read(prepared, text)
            assert (output.content, calls_of(output)) == ("", calls)
            assert output.reasoning == ("Hm.\n\nSo." if name in THINKERS else "")
            assert speaker.accepts(prepared, text + "\n" * (name == "xml"))


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "gemma" not in name])
def test_any_arguments_as_the_template_writes_them_are_allowed_and_read_back(speakers, name):
    """Gemma is left out, since it has no way to write most of these keys."""
    for seed, speaker in enumerate(speakers):
        arguments, schema = random_call(random.Random(f"{name} {seed}"), num_arguments=16)
        tools = [tool("f", **schema)]
        text = written(speaker, name, turn([("f", arguments)], reasoning="Hm."), tools=tools)
        free = speaker.prepare(name, tools=tools)
        enforced = speaker.prepare(name, tools=[tool("f", True, **schema)], tool_choice="required")
        assert speaker.accepts(enforced, text), text
        for prepared in (free, enforced):
            # As JSON, in which `True` is not `1`.
            read_back = json.dumps(calls_of(speaker.read(prepared, text)))
            assert read_back == json.dumps([("f", arguments)]), text


@every_format
def test_a_string_may_have_a_generous_limit_on_its_length(speakers, name):
    tools = [tool("f", True, properties={"a": {"type": "string", "maxLength": 10**6}})]
    for speaker in speakers:
        text = written(speaker, name, turn([("f", {"a": "it's"})], reasoning="Hm."), tools=tools)
        assert speaker.accepts(speaker.prepare(name, tools=tools, tool_choice="required"), text)


@every_format
def test_whatever_a_required_call_s_grammar_allows_is_a_valid_call(speakers, name):
    schemas = {"trip": TRIP | {"additionalProperties": False}, "clock": {"const": {}}}
    for speaker in speakers:
        prepared = speaker.prepare(name, tools=TOOLS, tool_choice="required")
        for seed in range(3):
            output = speaker.read(prepared, speaker.ramble(prepared, seed))
            assert output.tool_calls and not output.content
            for called, arguments in calls_of(output):
                jsonschema.validate(arguments, schemas[called])


@every_format
def test_strict_binds_a_call_s_arguments_and_leaves_the_rest_free(speakers, name):
    for speaker in speakers:
        prepared = speaker.prepare(name, tools=TOOLS)

        def accepts(*calls, content="", speaker=speaker, prepared=prepared):
            text = said(speaker, name, calls, content).replace("So <tool_call>?", "So?")
            return speaker.accepts(prepared, text)

        assert accepts(content="Just {text} < 2.") and accepts(("clock", {"any": "thing"}))
        assert not accepts(("trip", ARGUMENTS | {"days": 31}))
        assert not accepts(("trip", ARGUMENTS | {"more": 1}))
        assert not accepts(("trip", {"code": "42"}))
        assert not accepts(("other", {}))


@every_format
def test_with_tools_and_a_schema_an_answer_is_a_call_or_fits_the_schema(speaker, name):
    prepared = speaker.prepare(name, params=SEVEN, tools=TOOLS, split_reasoning=True)
    reasoning = "Hm." if name in THINKERS else None
    lead = "<|channel|>final<|message|>" * (name == "channels")
    for calls, content in [(calls_for(name), ""), ([], '{"a":7}')]:
        text = written(speaker, name, turn(calls, content and lead + content, reasoning))
        output = speaker.read(prepared, text)
        assert speaker.accepts(prepared, text)
        assert (calls_of(output), output.content) == (calls, content)
    for wrong in ("Text", '{"name": "clock", "arguments": {}}'):
        assert not speaker.accepts(prepared, written(speaker, name, turn([], wrong, reasoning)))


@every_format
def test_a_text_cut_anywhere_parses_as_the_whole_does(speakers, name):
    speaker, rng = speakers[1], random.Random(name)
    whole = said(speaker, name, calls_for(name))
    scraps = [*MARKERS, *' \n"\\{}[],:<', "trip", "</parameter>", whole]
    for split in (True, False):
        new_reader = speaker.prepare(name, tools=TOOLS, split_reasoning=split).new_reader

        def parse(pieces, new_reader=new_reader):
            reader = new_reader("")
            for piece in pieces:
                reader.feed(piece)
            reader.finish()
            return reader.take().parts

        for _ in range(25):
            text = whole
            for _ in range(rng.randrange(4)):
                at = rng.randrange(len(text) + 1)
                text = text[:at] + rng.choice(scraps) + text[at + rng.choice([0, 0, 3, 999]) :]
            cuts = sorted(rng.choices(range(len(text) + 1), k=8))
            pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            assert parse([text]) == parse(pieces) == parse(text), text


@every_format
def test_arguments_are_passed_on_as_they_are_written(speakers, name):
    speaker = speakers[1]
    text = said(speaker, name, [("trip", {"city": "Long way"})])
    reader = speaker.prepare(name, tools=TOOLS).new_reader("")
    reader.feed(text[: text.index(" way")])
    *_, called, arguments = reader.take().parts
    assert (called.name, arguments.text) == ("trip", '{"city": "Long')


@pytest.mark.parametrize("name", ["tagged", "xml", "gemma", "glm 4.7", "deepseek 3.2", "lfm2"])
def test_an_enforced_call_has_only_the_stated_keys_unless_more_are_allowed(speaker, name):
    def accepts(arguments, **schema):
        named = {"type": "function", "function": {"name": "f"}}
        prepared = speaker.prepare(name, tools=[tool("f", **schema)], tool_choice=named)
        text = written(speaker, name, turn([("f", arguments)], reasoning="Hm."))
        return speaker.accepts(prepared, text)

    one, text = {"a": {"type": "string"}}, {"a": "x"}
    assert accepts({}, properties={}) and not accepts(text, properties={})
    assert accepts(text, properties=one) and not accepts(text | {"b": 1}, properties=one)
    assert accepts(text | {"b": 1}, properties=one, additionalProperties=True)
    assert accepts({"b": 1}, type="object") and accepts({"b": 1}, properties=one, required=["b"])
    assert not accepts({"o": {"b": 1}}, properties={"o": {"type": "object", "properties": one}})
    parts = [{"properties": one}, {"properties": {"b": {"type": "integer"}}}]
    assert accepts(text | {"b": 1}, allOf=parts)


@pytest.mark.parametrize("name", ["xml", "gemma", "deepseek 3.2", "lfm2"])
def test_a_strict_call_fits_every_part_of_its_schema(speaker, name):
    parts = [
        {"type": "integer", "minimum": 5, "maximum": 9},
        {"type": ["number", "null"], "minimum": 1},
        {"type": ["integer", "string"], "maximum": 7, "maxLength": 2},
        {"type": "string", "minLength": 2, "maxLength": 3},
        {"enum": [3, 6, 8, "x", "xy", "xyz", None]},
        {"enum": [6, 9, "xyz", None]},
        {"anyOf": [{"const": 8}, {"type": "string"}]},
        {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    ]
    rng = random.Random(name)
    verdicts = set()
    for _ in range(20):
        first, second = rng.sample(parts, 2)
        schema = rng.choice(
            [
                {"properties": {"a": {"allOf": [first, second]}}},
                {"properties": {"a": first | {"allOf": [second]}}},
                {"allOf": [{"properties": {"a": first}}, {"properties": {"a": second}}]},
                {"allOf": [{"properties": {"a": first}}, {"additionalProperties": second}]},
            ]
        )
        named = {"type": "function", "function": {"name": "f"}}
        check = jsonschema.Draft202012Validator(schema).is_valid
        values = [3, 6, 8, 9, 6.5, "x", "xy", "xyz", None]
        if not any(check({"a": value}) for value in values):
            continue
        prepared = speaker.prepare(name, tools=[tool("f", True, **schema)], tool_choice=named)
        for value in values:
            text = written(speaker, name, turn([("f", {"a": value})], reasoning="Hm."))
            is_allowed = speaker.accepts(prepared, text)
            assert is_allowed or not check({"a": value}), (schema, value)
            if is_allowed:  # An XML call may spell a number just as it does a string.
                ((_, arguments),) = calls_of(speaker.read(prepared, text))
                assert check(arguments), (schema, value)
            verdicts.add(is_allowed)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("name", "wrong", "cause"),
    [
        ("tagged", tool("f", properties={"a": {"type": "x"}}), "cannot be enforced"),
        ("xml", tool("f g", properties={}), "cannot spell the name 'f g'"),
        ("xml", tool("f", properties={"a>": {}}), "cannot spell the key 'a>'"),
        ("lfm2", tool("f(", properties={}), "cannot spell the name"),
        ("lfm2", tool("f", properties={"a=": {}}), "cannot spell the key 'a='"),
        ("gemma", tool("f", properties={"a": {"const": {"b}": 1}}}), "cannot spell the key 'b}'"),
        ("xml", tool("f", properties={"a": TWO_PATTERNS}), "pattern in two joined schemas"),
        ("gemma", tool("f", properties={"a": {"$ref": "#/no"}}), "'/no' does not exist"),
        ("gemma", tool("f", properties={"a": {"$ref": "#/properties/a"}}), "refers to itself"),
        ("gemma", tool("f", properties={"a": {"enum": list(range(2000))}}), "more than 1024"),
    ],
)
def test_a_tool_that_cannot_be_enforced_is_refused_only_if_it_is_strict(
    speaker, name, wrong, cause
):
    assert speaker.prepare(name, tools=[wrong]).sampling.grammar is None
    with pytest.raises(InvalidRequestError, match=f"tools: .*{cause}"):
        speaker.prepare(name, tools=[{**wrong, "function": wrong["function"] | {"strict": True}}])


def test_gpt_oss_may_name_its_tool_after_the_channel_and_speak_before_a_call(speaker):
    prepared = speaker.prepare("channels", tools=TOOLS)
    text = (
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}"
    )
    output = speaker.read(prepared, text + "<|call|>")
    assert (output.content, calls_of(output)) == ("Wait.", [("clock", {})])
    assert speaker.accepts(prepared, text)
    assert speaker.encode("<|call|>")[0] in prepared.sampling.stop_token_ids


def test_any_call_id_reaches_mistral_s_template_as_nine_letters_and_digits(speaker):
    template = "{# [CALL_ID] #}{{ messages[1].tool_calls[0].id }} {{ messages[2].tool_call_id }}"
    message = turn([("clock", {})])
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "noon"}
    made, answered = speaker.prepare(template, [*HELLO, message, result]).prompt_text.split()
    assert made == answered and len(made) == 9 and made.isalnum()


def test_parallel_calls_reach_a_template_that_takes_one_each_with_its_result(speaker):
    template = (
        "{# ipython #}{% for m in messages[1:] %}{{ m.content }}"
        "{{ m.tool_calls | map(attribute='function.name') | join if m.tool_calls }}|{% endfor %}"
    )
    message = turn([("a", {}), ("b", {})], "So ")
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": call["function"]["name"].upper()}
        for call in reversed(message["tool_calls"])
    ]
    assert speaker.prepare(template, [*HELLO, message, *results]).prompt_text == "So a|A|b|B|"


def test_glm_may_begin_a_required_call_on_a_new_line_without_reasoning(speakers):
    for speaker in speakers:
        prepared = speaker.prepare("glm 4.5", tools=TOOLS, tool_choice="required")
        assert speaker.accepts(prepared, written(speaker, "glm 4.5", turn([("clock", {})])))


def test_only_kimi_asks_for_numbered_ids():
    numbered = [name for name in TEMPLATES if Formats.of(TEMPLATES[name]).calls.has_numbered_ids]
    assert (numbered, numbered_id("clock", 3)) == (["kimi"], "functions.clock:3")
