"""The advice names the first part that differs, and the place within it."""

import json
import random
import unicodedata

import pytest
from typer.testing import CliRunner

from support.misses import TEMPLATES, Sender, Writer
from warmfleet.advice.causes import Difference, Ranking, advice_for, with_offset
from warmfleet.api.params import SamplingParams
from warmfleet.api.request import Chat, Request
from warmfleet.cli.main import app
from warmfleet.frontend.outline import char_offset

# As Qwen's: the tools follow the system message, or stand first if there is none.
SYSTEM_THEN_TOOLS = (
    "<|im_start|>system\n{% if messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
    "{% endif %}{% for t in tools %}{{ t | tojson }}\n{% endfor %}<|im_end|>\n"
    "{% for m in messages if not (m.role == 'system' and m is sameas messages[0]) %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture
def w():
    return Writer(random.Random(0))


@pytest.mark.parametrize("same_question", [True, False])
@pytest.mark.parametrize("changed_tool", [0, 2])
@pytest.mark.parametrize("kind", ["inserted", "removed"])
def test_a_system_message_ahead_of_a_changed_tool_is_named(
    preparer, w, kind, changed_tool, same_question
):
    w.template, tools, question = SYSTEM_THEN_TOOLS, w.tools() + w.tools(), w.say("user")
    other_tools = list(tools)
    other_tools[changed_tool] = w.tools()[0]
    without = w.chat(question, tools=tools)
    asked = question if same_question else w.say("user")
    with_system = w.chat(w.say("system"), asked, tools=other_tools)
    first, second = (without, with_system) if kind == "inserted" else (with_system, without)

    sender = Sender(preparer)
    sender.send(first)
    advice = sender.send(second)
    assert (advice.where, advice.kind) == ("messages[0]", kind)


def test_a_changed_tool_ahead_of_a_new_system_message_is_named(preparer, w):
    w.template, tools, question = TEMPLATES[1], w.tools() + w.tools(), w.say("user")
    sender = Sender(preparer)
    sender.send(w.chat(question, tools=tools))
    advice = sender.send(w.chat(w.system(), question, tools=[w.tools()[0], *tools[1:]]))
    assert advice.where == "tools[0]"


def offset_of_marker(preparer, prompt, where):
    """The offset for the first token of the word `hedgehog`, which follows a line break."""
    prepared = preparer.prepare(Request(prompt, SamplingParams(max_tokens=1)))
    tokenizer, tokens = preparer.tokenizer, prepared.tokens
    token = next(i for i in range(len(tokens)) if tokenizer.decode(tokens[i:]).startswith("hedge"))
    return char_offset(prepared, tokenizer, where, token)


@pytest.mark.parametrize(
    "head",
    [
        "Plain text.",
        "  \n A template trims this.",
        "\u4e2d\u6587 \U0001f600 " * 20,
        unicodedata.normalize("NFD", "d\u00e9j\u00e0 " * 20),
        "the same again " * 50,
    ],
    ids=["plain", "trimmed", "several bytes", "accents", "repeats"],
)
def test_the_offset_counts_the_characters_of_the_part(preparer, w, head):
    text = f"{head}\nhedgehog {head}"
    said = {"role": "user", "content": head}
    blocks = {"role": "user", "content": [{"type": "text", "text": text}]}
    chat = w.chat(said, w.say("assistant"), blocks)
    assert offset_of_marker(preparer, chat, "messages[2]") == len(head) + 1
    assert offset_of_marker(preparer, text, "prompt") == len(head) + 1


@pytest.mark.parametrize("indent", ["", "(indent=4)"])
def test_the_offset_in_a_tool_counts_its_json(preparer, w, indent):
    tools = w.tools()
    tools[1]["function"]["description"] = "Finds a (hedgehog that is asleep in the garden)."
    template = f"{{% for t in tools %}}{{{{ t | tojson{indent} }}}}{{% endfor %}}{{{{ messages }}}}"
    chat = Chat([w.say("user")], tools=tools, template=template)
    assert offset_of_marker(preparer, chat, "tools[1]") == json.dumps(tools[1]).index("hedgehog")


def test_token_ids_and_a_part_that_is_gone_have_no_offset(preparer, w):
    for prompt, where in [([5, 6, 7], "prompt"), (w.chat(w.say("user")), "tools[3]")]:
        prepared = preparer.prepare(Request(prompt, SamplingParams(max_tokens=1)))
        assert char_offset(prepared, preparer.tokenizer, where, 1) is None


def test_the_ranking_takes_the_offset_of_its_costliest_advice_and_counts_it_once():
    difference = Difference("changed", "messages", 0, "system")
    costly, cheap = advice_for(difference, 16, 500), advice_for(difference, 32, 40)
    ranking = Ranking()
    for advice, offset in [(costly, 70), (cheap, 140)]:
        ranking.add("changed", advice)
        ranking.complete(with_offset(advice, offset))
    [cause] = ranking.causes()
    assert (cause.requests, cause.lost_tokens, cause.costliest.char_offset) == (2, 540, 70)


def test_explain_gives_the_offset(real_model, tmp_path, w):
    head, rest = f"{w.text(8, 8)} Working directory: /home/me/", w.text(8, 8)
    bodies = [
        {"messages": [{"role": "system", "content": f"{head}{folder}\n{rest}"}, w.say("user")]}
        for folder in ("shop", "blog")
    ]
    path = tmp_path / "in.jsonl"
    path.write_text("\n".join(map(json.dumps, bodies)))
    done = CliRunner().invoke(app, ["explain", str(path), "--model", str(real_model), "--json"])
    [cause] = json.loads(done.stdout)["causes"]
    assert len(head) - 80 <= cause["costliest"]["char_offset"] <= len(head)
