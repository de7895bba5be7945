"""Commands whose Ray does not start, or does not answer."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.cluster import Host, require_namespaces
from support.served import FREE_PORTS, START_TIMEOUT_S, WARMFLEET, assert_one_sentence, warmfleet

# The command, on a machine whose last Ray head accepts connections and says nothing.
BESIDE_A_SILENT_HEAD = """
import os, pathlib, socket
from warmfleet.cli.main import main
from warmfleet.fleet import cluster
head = socket.create_server(("127.0.0.1", 6399))
folder = pathlib.Path(os.environ["RAY_TMPDIR"], "ray")
folder.mkdir()
(folder / "ray_current_cluster").write_text("127.0.0.1:6399")
cluster.ANSWER_TIMEOUT_S = 2
main()
"""


@pytest.fixture
def ray_folder():
    """Short, because Ray's socket paths are made from it."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        yield folder


@pytest.mark.slow
def test_a_ray_that_times_out_is_tried_again_and_then_its_log_is_named(tiny_model, ray_folder):
    impatient = os.environ | {"RAY_gcs_server_port_wait_time_s": "0", "RAY_TMPDIR": ray_folder}
    done = warmfleet("serve", tiny_model, *FREE_PORTS, check=False, env=impatient)
    assert_one_sentence(done, "Ray did not start in 2 attempts", "Timed out")
    assert len(done.stderr.splitlines()) == 3  # after two lines of progress
    _, last = sorted(Path(ray_folder).glob("ray/session_2*/logs"))
    assert done.stderr.endswith(f"its logs are in {last}.\n")


def test_a_head_that_was_found_and_says_nothing_is_named_after_a_time(ray_folder):
    require_namespaces()  # so that it finds no other
    with Host({"RAY_TMPDIR": ray_folder}) as host:
        done = host.run(sys.executable, "-c", BESIDE_A_SILENT_HEAD, "list", check=False)
    assert done.returncode == 1
    assert done.stderr == "error: The Ray cluster at 127.0.0.1:6399 did not answer in 2 s.\n"


@pytest.mark.parametrize(
    "command",
    ["list", "stop chat", "gateway {ports}", "serve {ports}", "demo", "batch in.jsonl out.jsonl"],
    ids=lambda command: command.split()[0],
)
def test_sigterm_ends_a_command_that_waits_for_a_head(command, tiny_model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n')
    with socket.create_server(("127.0.0.1", 0)) as head:
        head.settimeout(START_TIMEOUT_S)
        address = f"127.0.0.1:{head.getsockname()[1]}"
        with subprocess.Popen(
            [WARMFLEET, *command.format(ports=" ".join(FREE_PORTS)).split()],
            env=os.environ | {"WARMFLEET_RAY_ADDRESS": address, "WARMFLEET_MODEL": tiny_model},
            cwd=tmp_path,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                with head.accept()[0], head.accept()[0]:  # our own look, and then Ray's client
                    process.terminate()
                    said = process.communicate(timeout=20)[1]  # less than its own time limit
            finally:
                process.kill()
    assert process.returncode == 130
    assert not re.search("Traceback|error", said)
