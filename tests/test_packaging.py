"""warmfleet installed outside its checkout."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the source as it stands, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ["warmfleet", "cache", "controller", "workers", "proto"]:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ["pyproject.toml", "MANIFEST.in", "README.md"]:
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", *identity, "commit", "--no-gpg-sign", "-m", "Add the source", cwd=folder)
    return folder


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        "warmfleet." + ".".join(path.parent.relative_to(ROOT).parts).removeprefix("warmfleet.")
        for top in ["warmfleet", "cache", "controller", "workers"]
        for path in (ROOT / top).rglob("*.py")
    }
    assert set(listed) == found - {"warmfleet.warmfleet"} | {"warmfleet"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(source, repository, tmp_path, real_model):
    """The dependencies are this environment's; its own copy of warmfleet stays out of reach."""
    if source == "wheel":  # by way of the sdist
        run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, cwd=repository)
        (target,) = tmp_path.glob("*.whl")
    else:
        target = f"git+{repository.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python = tmp_path / "env" / "bin" / "python"
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *flags, target, cwd=tmp_path)

    where = run(python, "-c", "import warmfleet.cache as c; print(c.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(site)
    assert not {"cache", "controller", "workers", "proto"} & {path.name for path in site.iterdir()}
    shown = run(python.with_name("warmfleet"), "demo", "--num-blocks", 128, cwd=tmp_path)
    assert "forty minutes" in shown
    assert (shown.count("│ cold"), shown.count("│ warm")) == (2, 4)
