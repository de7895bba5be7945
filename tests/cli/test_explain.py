import json
import random

import pytest
from typer.testing import CliRunner

from support import misses
from warmfleet.cli.main import app
from warmfleet.core.errors import ConfigError


@pytest.fixture
def explain(tmp_path, real_model):
    (tmp_path / "chat.jinja").write_text(misses.TEMPLATES[0])
    flags = ["--model", real_model, "--chat-template", tmp_path / "chat.jinja"]

    def run(text, *more):
        (tmp_path / "in.jsonl").write_bytes(text.encode())
        arguments = map(str, ["explain", tmp_path / "in.jsonl", *flags, *more])
        return CliRunner().invoke(app, list(arguments), catch_exceptions=False)

    return run


def lines_of(*kinds):
    w = misses.Writer(random.Random(0))
    chats = [chat for kind in kinds for chat in kind(w).prompts]
    bodies = ({"messages": chat.messages, "tools": chat.tools} for chat in chats)
    return [json.dumps({"url": "/v1/chat/completions", "body": body}) for body in bodies]


def test_causes_come_largest_first_each_with_a_line_however_the_file_was_saved(explain):
    lines = lines_of(misses.reordered_tools, misses.stamp_in_system_prompt)
    found = json.loads(explain("\n".join(lines), "--json").stdout)
    causes = {(each["part"], each["cause"]): each for each in found["causes"]}
    tools, stamp = causes.pop(("tools", "reordered")), causes.pop(("messages[0]", "changed"))
    assert (causes, tools["requests"], stamp["requests"]) == ({}, 1, 2)
    assert tools["line"] == 2 and stamp["line"] in (4, 5)
    losses = [each["lost_tokens"] for each in found["causes"]]
    assert losses == sorted(losses, reverse=True) and sum(losses) == found["lost_tokens"]
    assert 0 < found["cached_tokens"] < found["prompt_tokens"] - found["lost_tokens"]
    saved = "\ufeff" + "\r\n".join(lines) + "\r\n\r\n"
    assert json.loads(explain(saved, "--json").stdout) == found
    shown = " ".join(explain("\n".join(lines)).stdout.split())
    assert f"{tools['lost_tokens']} 1 tools reordered Line 2: tools[" in shown


def test_bad_lines_are_named_and_skipped_and_salts_stay_apart(explain):
    first, second, _ = map(json.loads, lines_of(misses.stamp_in_system_prompt))
    second["body"]["cache_salt"] = "other"
    done = explain("\n".join([json.dumps(first), '{"prompt": ""}', "{", json.dumps(second)]))
    assert done.stdout.startswith("4 lines, 2 of them skipped for errors: 0 of ")
    assert "No prompt loses reuse" in done.stdout
    assert "Line 2: prompt" in done.stderr and "Line 3 " in done.stderr


@pytest.mark.parametrize(("text", "problem"), [("\n", "has no lines"), ("{}", "No line was good")])
def test_a_file_with_no_prompt_is_an_error(explain, text, problem):
    with pytest.raises(ConfigError, match=problem):
        explain(text)


def test_lines_of_different_adapters_share_nothing(explain):
    def cached_tokens(*models, flags=()):
        lines = [json.dumps({"prompt": list(range(40)), "model": each}) for each in models]
        return json.loads(explain("\n".join(lines), "--json", *flags).stdout)["cached_tokens"]

    assert cached_tokens(None, "sql", "legal") == 0
    assert cached_tokens("sql", "legal", "sql") == 32
    assert cached_tokens(None, "gpt", flags=["--served-model-name", "gpt"]) == 32
