import contextlib
import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from support.monitoring import dashboards
from support.timelines import ended_request
from warmfleet.cli.connection import ConnectionOptions
from warmfleet.cli.main import app
from warmfleet.core.errors import ConfigError

ODD_NAME = "[red]a\x1b[2J"


@pytest.fixture
def run(monkeypatch):
    """Runs `warmfleet requests` against a gateway that has two requests."""
    known = [ended_request("first").timeline(), ended_request("second", ODD_NAME).timeline()]

    def requests(request_id, **_):
        return [each for each in known if request_id in ("", each.request_id)]

    client = contextlib.nullcontext(SimpleNamespace(requests=requests))
    monkeypatch.setattr(ConnectionOptions, "connect", lambda *_: client)
    return lambda *words: CliRunner().invoke(app, ["requests", *words], catch_exceptions=False)


def test_the_list_has_a_row_for_each_request_and_names_stay_text(run):
    heading, first, second = run().stdout.splitlines()
    assert heading.split()[:4] == ["arrived", "id", "tenant", "outcome"]
    assert " ".join(first.split()[1:]) == "first search completed 100 64% 7 500.0 ms 2.50 s"
    assert "[red]a [2J" in second


def test_one_request_shows_each_phase_and_the_reason_for_its_worker(run):
    lines = run("first").stdout.splitlines()
    rows = {line.split()[0]: line for line in lines[lines.index("") + 1 :]}
    assert "worker 1: it could pull the prefix from a peer" in rows["placement"]
    assert "50.0 ms" in rows["fetch_peer"]
    assert rows["decode"].count("#") == 19
    [as_json] = json.loads(run("first", "--json").stdout)
    assert [phase["name"] for phase in as_json["phases"]] == list(rows)


def test_an_unknown_id_is_an_error(run):
    with pytest.raises(ConfigError, match="No recent request has the id 'third'"):
        run("third")


def test_the_dashboards_are_written_as_they_ship(tmp_path):
    CliRunner().invoke(app, ["dashboards", str(tmp_path / "new")], catch_exceptions=False)
    written = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "new").iterdir()}
    assert written == {f"warmfleet-{name}": board for name, board in dashboards().items()}
