"""warmfleet installed outside its checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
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


def test_python_is_allowed_only_in_the_versions_that_ray_is_built_for():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = SpecifierSet(project["requires-python"])
    classifiers = importlib.metadata.metadata("ray").get_all("Classifier")
    rays = {each.rpartition(" ")[2] for each in classifiers if " :: Python :: 3." in each}
    ours = set(allowed.filter(f"3.{minor}" for minor in range(30)))
    assert "3.11" in ours and ours <= rays


def install(target, folder):
    """The dependencies are this environment's; its own copy of warmfleet stays out of reach."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    python = folder / "bin" / "python"
    (site,) = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *flags, target, cwd=folder)

    where = run(python, "-c", "import warmfleet.cache as c; print(c.__file__)", cwd=folder)
    assert Path(where.strip()).is_relative_to(site)
    assert not {"cache", "controller", "workers", "proto"} & {path.name for path in site.iterdir()}
    assert run(python.with_name("warmfleet"), "--version", cwd=folder).strip()
    files = (path for path in (site / "warmfleet").rglob("*.*") if path.suffix != ".pyc")
    return {path.relative_to(site): path.read_bytes() for path in files}


@pytest.mark.ray
def test_a_wheel_and_git_install_the_same_files_and_they_run_the_demo(
    repository, tmp_path, real_model
):
    from_git = install(f"git+{repository.as_uri()}", tmp_path / "git")
    run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, cwd=repository)
    (wheel,) = tmp_path.glob("*.whl")  # built by way of the sdist
    assert install(wheel, tmp_path / "wheel") == from_git
    names = {path.name for path in from_git}
    assert {"index.html", "main.js", "console.css", "cache.json", "tenants.json"} <= names

    shown = run(tmp_path / "wheel/bin/warmfleet", "demo", "--num-blocks", 128, cwd=tmp_path)
    assert "forty minutes" in shown and "/console" in shown
    assert (shown.count("│ cold"), shown.count("│ warm")) == (2, 4)
    assert "cache_advice: messages[0] changed" in shown
