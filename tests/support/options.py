"""Reads a command line as `warmfleet serve` does, and starts nothing."""

import typer
from typer.testing import CliRunner

from warmfleet.cli.options import with_options
from warmfleet.cli.serve import Model
from warmfleet.cli.spellings import VllmSpellings
from warmfleet.core.options import ServeOptions


def parse(*arguments, env=None):
    parsed = []

    @with_options(ServeOptions)
    def command(model: Model = None, *, options: ServeOptions):
        parsed.append(options)

    app = typer.Typer()
    app.command(cls=VllmSpellings)(command)
    result = CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return parsed[0]
