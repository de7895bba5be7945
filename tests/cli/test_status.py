import io
import json
import signal
import subprocess
from dataclasses import replace

import psutil
import pytest
from rich.console import Console

from support.monitoring import fleet_status
from support.served import WARMFLEET, warmfleet
from warmfleet.cli import status as command
from warmfleet.cli.status import draw
from warmfleet.cli.status_counts import Window
from warmfleet.core.errors import UnavailableError
from warmfleet.wire.status import IndexStats


def lines(*arguments):
    """What an 80-column terminal shows, with single spaces."""
    console = Console(file=io.StringIO(), width=80)
    console.print(draw(*arguments))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_the_hit_rate_comes_first_then_causes_curve_and_workers():
    window = Window(60)
    window.add(fleet_status(100), 0)
    shown = lines(fleet_status(104), window.add(fleet_status(104), 2))
    assert shown[:3] == [
        "Fleet default: a/model, 2 of 2 workers ready",
        "prompt tokens last 2 s since start",
        "Hit rate 75.0% 75.0% " + "#" * 15,
    ]
    assert "miss_new 25.0% 25.0% #####" in shown
    assert "2x the cache 60.0% 60.0% " + "#" * 12 in shown
    assert "Tokens a second: 2,400 of prompts, 300 generated" in shown
    assert "1 ready 75.0% 5 3 10%/70%/20% 25% 48 72 32 0" in shown


def test_the_causes_of_misses_come_by_their_loss_with_what_to_do():
    shown = lines(fleet_status(100))
    assert shown[shown.index("lost tokens prompts part cause") + 1 :][:4] == [
        "9,000 100 messages[0] changed",
        "Move the time.",
        "7,000 200 tools key_order",
        "Keep the keys' order.",
    ]
    assert "lost tokens prompts part cause" not in lines(fleet_status(0))


def test_an_idle_fleet_has_no_hit_rate():
    assert lines(fleet_status(0))[2] == "Hit rate -"


def test_it_says_whether_answers_are_exact_and_which_other_models_are_down():
    assert "Exact: yes" in lines(replace(fleet_status(0), exact=True))
    others = {"coder": "", "large": "It has no config."}
    shown = lines(replace(fleet_status(0), why_not_exact="of a GPU", other_models=others))
    assert shown[-3:] == [
        "Exact: no, because of a GPU",
        "Model coder: served; see --model",
        "Model large: It has no config.",
    ]


def test_names_and_causes_stay_text():
    status = fleet_status(1)
    dead = replace(
        status.workers[0], state="restarting", stats=None, detail="[/b] :fire:\x1b[2J\nx"
    )
    shown = lines(replace(status, model="[red]m", workers=(dead,)))
    assert shown[0] == "Fleet default: [red]m, 0 of 2 workers ready"
    assert shown[-1] == "Worker 0 (restarting): [/b] :fire: [2J x"


def test_the_window_forgets_what_is_older_than_its_length():
    window = Window(10)
    for second in range(30):
        counts = window.add(fleet_status(min(second, 25)), second)
    assert counts.duration_s == 10
    assert counts.total()["generated_tokens"] == 6 * 150


def test_the_window_counts_on_across_restarts_and_silence():
    silent = fleet_status(0)
    silent = replace(
        silent,
        controller=replace(silent.controller, index=IndexStats()),
        workers=tuple(replace(worker, stats=None) for worker in silent.workers),
    )
    window = Window(60)
    looks = [fleet_status(5), silent, fleet_status(7), fleet_status(9, restarts=1)]
    for second, look in enumerate(looks):
        total = window.add(look, second).total()
    assert total["generated_tokens"] == (2 + 9) * 150
    assert total["curve_prompt_tokens"] == (2 + 9) * 1000


def test_watching_outlasts_a_gateway_but_needs_one_to_begin(monkeypatch):
    def reader(*answers):
        def read(left=list(answers)):  # noqa: B006
            if (answer := left.pop(0)) is None:
                raise UnavailableError("Gone.")
            return answer

        return read

    monkeypatch.setattr(command, "_INTERVAL_S", 0)
    status = fleet_status(1)
    looks = command._poll(reader(status, None, status))
    assert [next(looks) for _ in range(3)] == [status, "Gone. Trying again.", status]
    with pytest.raises(UnavailableError):
        next(command._poll(reader(None)))


def test_json_names_the_processes(fleet):
    status = json.loads(warmfleet("status", "--json", "--address", fleet.address).stdout)
    assert [(w["id"], w["state"]) for w in status["workers"]] == [(0, "ready"), (1, "ready")]
    pids = {status["controller"]["pid"], *(worker["pid"] for worker in status["workers"])}
    assert len(pids) == 3 and all(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(("flags", "mark"), [([], "Hit rate  "), (["--json"], '{"name": ')])
def test_watch_repeats_until_ctrl_c(fleet, flags, mark):
    with subprocess.Popen(
        [WARMFLEET, "status", "--watch", "--address", fleet.address, *flags],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            looks = (line for line in process.stdout if line.startswith(mark))
            assert next(looks) and next(looks)
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
    assert process.returncode == 0
