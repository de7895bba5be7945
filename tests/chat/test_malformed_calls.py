"""A call that a model breaks, or that is cut short, never reaches a client as wrong arguments."""

import json
import random
import re

import pytest

from support.speakers import TEMPLATES, calls_of, tool, turn, written
from warmfleet.api.results import Chunk
from warmfleet.chat.cursor import Ending
from warmfleet.chat.formats import Formats, Syntax

TEXT = {"type": "string"}
EDIT = {"lines": {"type": "integer"}, "mode": {"type": "object"}, "path": TEXT, "text": TEXT}
TOOLS = [tool("edit", properties=EDIT), tool("clock", properties={})]
EDIT_CALL = ("edit", {"lines": 12, "path": "a.txt", "text": "Hello"})
TEXTS = ["Hello", "", "two\nlines", "if a < b: c", "<p>Hi</p>", "Zürich", " 7"]
FORMS = {name: Formats.of(source).calls for name, source in TEMPLATES.items()}
XML_NAMES = [name for name, form in FORMS.items() if form.syntax is Syntax.XML]

every_format = pytest.mark.parametrize("name", TEMPLATES)
every_xml_format = pytest.mark.parametrize("name", XML_NAMES)


class Client:
    """Reads what a model of one format writes, as a whole answer and as a stream."""

    def __init__(self, speaker, name, **settings):
        self.prepared = speaker.prepare(name, tools=TOOLS, **settings)
        self._speaker = speaker
        self._name = name

    def text_of(self, calls):
        return written(self._speaker, self._name, turn(calls, reasoning="Hm."), TOOLS)

    def read(self, pieces, ending=Ending.NATURAL, is_stream=False):
        reader, parts = self.prepared.new_reader(""), []
        for piece in pieces:
            reader.feed(piece)
            parts += reader.take().parts if is_stream else []
        reader.finish(ending)
        parsed = reader.take()
        parsed.parts[:0] = parts
        return Chunk(0, "", [], finish_reason="stop", parsed=parsed)

    def both_ways(self, text, ending=Ending.NATURAL):
        return self.read([text], ending), self.read(text, ending, is_stream=True)


def finished_calls(output):
    """The calls that a client could act on."""
    calls = []
    for call in output.tool_calls:
        try:
            calls.append((call.name, json.loads(call.arguments)))
        except ValueError:
            assert call.index == len(output.tool_calls) - 1
    return calls


def without(text, start, size):
    return text[:start] + text[start + size :]


def places(text, piece):
    return [match.start() for match in re.finditer(re.escape(piece), text)]


def random_calls(rng, name):
    def edit():
        values = {
            "lines": rng.randrange(100),
            "mode": rng.choice([{"a": 1}, {"a": {"b": True}, "c": "d"}]),
            "path": rng.choice(TEXTS),
            "text": rng.choice(TEXTS),
        }
        return "edit", {key: value for key, value in values.items() if rng.random() < 0.7}

    calls = [edit(), rng.choice([edit(), ("clock", {})])]
    return calls[: 1 if FORMS[name].gap is None else rng.randint(1, 2)]


def structure(text, form):
    """The place and size of each tag, bracket, quote and separator outside the values."""
    if form.syntax is Syntax.XML:
        tags = form.tags
        pieces = [tags.opener, tags.closer, tags.value_opener.strip(), form.name_tag]
        pieces += [form.opener, form.tail.strip(), form.closer.strip()]
        pattern = "|".join(re.escape(piece) for piece in pieces if piece)
        pattern += r"|<(?:parameter|function|invoke|arg_key)[^<>]*>|</arg_key>"
        wholes = r"<[^<>/]*(?:parameter|function|invoke)[^<>]*>|<arg_key>\w+</arg_key>"
        matches = [*re.finditer(pattern, text), *re.finditer(wholes, text)]
    else:
        matches = re.finditer(r'<[^<>\s]{4,}>|\[[A-Z_]+\]|[{}",]|(?<!b):', text)
    start = text.find("Hm.") + 1 and re.search(r"Hm\.\n?(<[^>]*>|\[/THINK\])", text).end()
    return [(match.start(), len(match[0])) for match in matches if match.start() >= start]


@every_format
def test_a_call_that_lacks_any_one_mark_is_the_call_that_was_meant_or_text(speakers, name):
    client, rng = Client(speakers[1], name), random.Random(name)
    num_withdrawn = 0
    for _ in range(5):
        calls = random_calls(rng, name)
        correct = client.text_of(calls)
        assert calls_of(client.read([correct])) == calls
        for start, size in structure(correct, FORMS[name]):
            text = without(correct, start, size)
            cuts = sorted(rng.choices(range(len(text) + 1), k=12))
            pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            whole, streamed = client.read([text]), client.read(pieces, is_stream=True)
            found = calls_of(whole)
            meant = iter(calls)
            assert all(call in meant for call in found), text
            assert len(found) == len(calls) or whole.content, text
            assert (finished_calls(streamed), streamed.content) == (found, whole.content), text
            assert streamed.deltas()[-1].reason == ("tool_calls" if found else "stop")
            num_withdrawn += not found
    assert num_withdrawn


@every_xml_format
def test_a_call_that_lacks_a_closing_tag_or_its_opener_is_mended(speakers, name):
    client, form = Client(speakers[1], name), FORMS[name]
    calls = [EDIT_CALL, EDIT_CALL]
    correct = client.text_of(calls)
    missing = [form.tags.closer, form.tags.pad + form.tags.closer]
    missing += [form.opener] if form.name_tag else []
    texts = [without(correct, at, len(tag)) for tag in missing for at in places(correct, tag)]
    for text in [*texts, correct.replace(form.tags.closer, "")]:
        for output in client.both_ways(text):
            assert (calls_of(output), output.content) == (calls, ""), text


@every_xml_format
def test_an_enforced_call_may_lack_the_closing_tags_of_its_strings(speakers, name):
    for speaker in speakers:
        client, tags = Client(speaker, name, tool_choice="required"), FORMS[name].tags
        text = client.text_of([EDIT_CALL])
        for value in ("a.txt", "Hello"):
            text = text.replace(value + tags.pad + tags.closer, value)
        assert speaker.accepts(client.prepared, text)
        assert calls_of(speaker.read(client.prepared, text)) == [EDIT_CALL]


@every_xml_format
def test_a_value_may_quote_a_whole_call(speakers, name):
    client = Client(speakers[1], name)
    quoted = client.text_of([EDIT_CALL]).rpartition("think>")[2].strip()
    calls = [("edit", {"text": f"Like so:\n{quoted}\nThat is all.", "lines": 1})]
    for output in client.both_ways(client.text_of(calls)):
        assert (calls_of(output), output.content) == (calls, "")


@pytest.mark.parametrize("name", ["xml", "minimax"])
@pytest.mark.parametrize(
    "value",
    [
        "It ends with </parameter> here.",
        "Close with </tool_call> and open with <tool_call> again.",
        "<function>\n</function>\n</invoke>\nmore",
        "<parameter>\n  <a/>\n  </parameter>",
        "\nblank lines\n\n\n",
    ],
)
def test_a_value_may_mention_tags(speakers, name, value):
    client, calls = Client(speakers[1], name), [("edit", {"text": value, "path": "a"})]
    for output in client.both_ways(client.text_of(calls)):
        assert calls_of(output) == calls


@pytest.mark.parametrize("closer", ["</path>", "</param>", "</parameter", "<parameter>", "</"])
def test_a_misspelled_closing_tag_does_not_become_part_of_the_value(speakers, closer):
    client = Client(speakers[1], "xml")
    text = client.text_of([EDIT_CALL]).replace("a.txt\n</parameter>", f"a.txt\n{closer}")
    whole, streamed = client.both_ways(text)
    assert not whole.tool_calls and not finished_calls(streamed)
    assert whole.content == streamed.content == text.partition("</think>\n\n")[2]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("Now.\n\n<function=clock>\n</function>\n</tool_call>", "Now.", [("clock", {})]),
        ('<tool_call>{"name": "clock", "arguments": {}}</tool_call>', "", [("clock", {})]),
        (
            "<tool_call>\n<function=edit>\n<parameter=path>\na\n</function>\n</tool_call>\nDone.",
            "\nDone.",
            [("edit", {"path": "a"})],
        ),
        ("Write <function=clock> to call it.", None, []),
        ("<function=unknown>\n</function>", None, []),
        ("<tool_call>\n<function=edit>\n<parameter=\nls\n</parameter>\n</function>", None, []),
    ],
)
def test_text_around_an_irregular_call_is_kept(speakers, text, content, calls):
    for output in Client(speakers[1], "xml").both_ways(f"</think>{text}"):
        assert (output.content, calls_of(output)) == (text if content is None else content, calls)


@pytest.mark.parametrize(
    "call",
    [
        '{"name": "edit", "path": "a"}',
        '{"name": "edit", "args": {"path": "a"}}',
        '{"name": "edit", "arguments": {"path": "a"}, "text": "b"}}',
        '{"name": "edit", "arguments": {"text": "print("}")"}}',
        '{"name": "edit", "arguments": {"mode": {"a": 1, "path": "b"}}',
    ],
)
def test_json_whose_arguments_are_out_of_place_is_text(speakers, call):
    text = f"<tool_call>\n{call}\n</tool_call>"
    whole, streamed = Client(speakers[1], "tagged").both_ways(text)
    assert (whole.content, whole.tool_calls, finished_calls(streamed)) == (text, [], [])


@every_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_is_cut_anywhere_is_whole_or_not_json(speakers, name, choice):
    client = Client(speakers[1], name, tool_choice=choice)
    calls = [EDIT_CALL, ("edit", {"lines": 345, "mode": {"a": {}}})]
    calls = calls[: 1 if FORMS[name].gap is None else 2]
    text = client.text_of(calls)
    for size in range(len(text) + 1):
        cut = client.read([text[:size]], Ending.OUT_OF_TOKENS)
        finished = finished_calls(cut)
        assert finished == calls[: len(finished)], text[:size]
        for call, (meant_name, meant) in zip(cut.tool_calls, calls, strict=False):
            assert call.name == meant_name and call.arguments
            assert json.dumps(meant).startswith(call.arguments), text[:size]
        stopped = client.read([text[:size]], Ending.STOPPED)
        assert calls_of(stopped) == finished
    assert finished == calls


def test_the_finish_reason_decides_whether_an_unfinished_call_is_kept(speaker):
    text = '<tool_call>\n{"name": "edit", "arguments": {"path": "a.txt", "text": "He'
    cut = speaker.read(speaker.prepare("tagged", tools=TOOLS), text, "length")
    assert [call.arguments for call in cut.tool_calls] == ['{"path": "a.txt", "text": "He']
    stopped = speaker.read(speaker.prepare("tagged", params={"stop": [","]}, tools=TOOLS), text)
    assert not stopped.tool_calls
    text = "</think><function=edit>\n<parameter=text>\na\n</function>\nSTOP\n</parameter>"
    stopped = speaker.read(speaker.prepare("xml", params={"stop": ["STOP"]}, tools=TOOLS), text)
    assert not stopped.tool_calls and "<parameter=text>" in stopped.content


def test_kimi_may_call_without_closing_its_reasoning_or_naming_the_namespace(speakers):
    client = Client(speakers[1], "kimi")
    text = client.text_of([EDIT_CALL]).replace("</think>", "").replace("functions.", "")
    for output in client.both_ways(text):
        assert (output.reasoning, output.content, calls_of(output)) == ("Hm.", "", [EDIT_CALL])


def test_beside_a_strict_tool_a_call_without_its_opener_is_still_read_and_bound(speakers):
    tools = [tool("edit", True, properties=EDIT)]
    text = "</think>Now.\n<function=edit>\n<parameter=lines>\n12\n</parameter>\n</function>\n"
    text += "</tool_call>"
    for speaker in speakers:
        prepared = speaker.prepare("xml", tools=tools)
        output = speaker.read(prepared, text)
        assert (output.content, calls_of(output)) == ("Now.", [("edit", {"lines": 12})])
        assert speaker.accepts(prepared, text)
        assert not speaker.accepts(prepared, text.replace("12", "many"))


def test_an_object_in_python_s_spelling_is_read_and_a_malformed_one_is_text(speakers):
    client = Client(speakers[1], "xml")
    calls = [("edit", {"mode": {"a": [True]}})]
    text = client.text_of(calls)
    assert calls_of(client.read([text.replace('"a": [true]', "'a': [True]")])) == calls
    assert not client.read([text.replace("[true]", "[true")]).tool_calls
