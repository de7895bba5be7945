"""The README's examples run as they are written, and the manual's links and paths exist."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.served import WARMFLEET

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"
FOLDERS = [
    "benchmarks",
    "cache",
    "controller",
    "deploy",
    "docs",
    "examples",
    "proto",
    "tests",
    "warmfleet",
    "workers",
    ".ci",
]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README.read_text(), re.DOTALL)


def commands(start):
    lines = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith(start)]


def run(command, folder=ROOT):
    line = f"PATH={Path(WARMFLEET).parent}:$PATH; {command}"
    done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_make_targets_run_the_demo_and_the_tests():
    demo, tests = (run(line.replace("make", "make --dry-run", 1)) for line in commands("make"))
    assert "warmfleet demo" in demo and "pytest" in tests


def test_the_served_fleet_answers_the_commands(fleet):
    assert commands("warmfleet serve")[0].split()[2:4] == ["--workers", "2"]  # as `fleet` is
    (generate,), (curl,) = commands("warmfleet generate"), commands("curl")
    assert run(f"WARMFLEET_ADDRESS={fleet.address} {generate}").strip()
    answer = json.loads(run(curl.replace("127.0.0.1:8000", fleet.http_address)))
    assert answer["choices"][0]["message"]["content"] and answer["cache_report"]


def test_the_script_reuses_its_prefix(real_model):
    (script,) = blocks("python")
    printed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True)
    # The shorter prompt goes first, and computes the prefix for both.
    first, second = sorted(int(line.split()[0]) for line in printed.stdout.splitlines())
    assert first == 0 and second >= 16


def test_the_commands_that_need_no_server_run(real_model, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (batch,), (simulate,) = commands("warmfleet batch"), commands("warmfleet simulate")
    assert "0 with errors" in run(batch, tmp_path)
    assert "Hit rate" in run(simulate, tmp_path)
    assert "can be reused" in run(commands("warmfleet explain")[0], tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in README.read_text() for page in PAGES[1:])


def missing_paths(text):
    """Returns the words in `text`'s backticks that look like repository paths, and are none."""
    prose = re.sub(r"(?ms)^```.*?^```", "", text)
    words = " ".join(re.findall(r"`([^`]*)`", prose)).split()
    paths = [word for word in words if "/" in word and word.split("/")[0] in FOLDERS]
    return [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_the_paths_in_the_manual_exist(page):
    assert missing_paths(page.read_text()) == []


def test_a_wrong_path_in_the_manual_is_found():
    text = "`cache/pool.py` and `python benchmarks/gone.py DIR` serve `/v1/models`."
    assert missing_paths(text) == ["benchmarks/gone.py"]


def test_the_manual_points_to_code_that_is_in_the_file_it_names():
    text = (ROOT / "docs" / "architecture.md").read_text()
    pointers = re.findall(r"`([\w.]+)` in `(\S+\.py)`", text)
    assert pointers
    for name, path in pointers:
        defined = re.findall(r"\b(?:class|def) (\w+)", (ROOT / path).read_text())
        assert set(name.split(".")) <= set(defined), f"{name} in {path}"
