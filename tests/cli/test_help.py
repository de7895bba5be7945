"""`--help` on a terminal of 80 columns."""

import re

import pytest
import typer
from typer.testing import CliRunner

from warmfleet.cli.main import app

COMMANDS = typer.main.get_command(app).commands


def help_of(*command):
    result = CliRunner().invoke(app, [*command, "--help"], terminal_width=80)
    assert result.exit_code == 0
    assert max(map(len, result.output.splitlines())) <= 80
    return result.output


def on_one_line(text):
    return " ".join(text.split())


def test_each_command_is_listed_with_its_whole_summary():
    shown = on_one_line(help_of())
    for name, command in COMMANDS.items():
        assert f"{name} {command.help}" in shown


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_variable_and_meaning_is_whole(name):
    shown = help_of(name)
    for parameter in COMMANDS[name].params:
        assert on_one_line(parameter.help) in on_one_line(shown)
        if parameter.param_type_name == "option":
            words = {*parameter.opts, *parameter.secondary_opts, parameter.envvar} - {None}
            assert words <= set(re.findall(r"[\w-]+", shown))


def test_flags_are_grouped_and_a_meaning_has_the_whole_width():
    groups = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", help_of("serve"), re.MULTILINE))
    assert list(groups) == ["Arguments", "Options", "Engine", "Fleet", "Prompts", "Gateway"]
    assert "--ray-address" in groups["Fleet"] and "--http-port" in groups["Gateway"]
    assert (
        "  -tp, --tensor-parallel-size <int>\n"
        "      Ranks that share one worker's model.\n"
        "      [env var: WARMFLEET_TENSOR_PARALLEL_SIZE; default: 1]\n"
    ) in groups["Engine"]


def test_a_commands_own_option_is_not_filed_with_its_namesake():
    assert re.findall(r"^(\w+):$", help_of("status"), re.MULTILINE) == ["Options"]
    assert "Gateway:" not in help_of("batch")
