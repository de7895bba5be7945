"""The private parts of dependencies that the source uses are listed, and are still there."""

import ast
import pkgutil
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SECTION = (ROOT / "docs" / "contributing.md").read_text().split("## Private APIs")[1].split("##")[0]
ROWS = re.findall(r"^\| (`.*?) \|", SECTION, re.MULTILINE)
# A row gives a module or a class, and then names in it.
LISTED = [
    f"{parent}.{name}"
    for parent, *names in (re.findall("`(.*?)`", row) for row in ROWS)
    for name in names
]


def private_names(path):
    """What a file reaches through its imports, where some part of the way starts with `_`."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: parent + alias.name for alias in node.names}
    found = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in imported and re.fullmatch(r"[\w.]+", rest):
                found.add(f"{imported[first]}.{rest}")
    return {name for name in found if re.search(r"\._(?!_)", name) and "warmfleet" not in name}


@pytest.mark.parametrize("name", LISTED)
def test_it_is_still_there(name):
    pkgutil.resolve_name(name)


def test_the_source_uses_none_that_is_not_listed():
    tops = ["warmfleet", "cache", "controller", "workers"]
    paths = [path for top in tops for path in (ROOT / top).rglob("*.py") if "_pb2" not in path.name]
    used = set().union(*map(private_names, paths))
    assert "threading._register_atexit" in used
    for name in used - {"os._exit"}:  # which is public
        assert any(f"{name}.".startswith(f"{x}.") or x.startswith(f"{name}.") for x in LISTED), name


def test_rays_names_that_the_source_spells_out_are_unchanged():
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

    from warmfleet.fleet import job
    from warmfleet.wire.actor import ON_HEAD

    assert list(ON_HEAD["resources"]) == [HEAD_NODE_RESOURCE_NAME]
    assert job._JOB_CONFIG == RAY_JOB_CONFIG_JSON_ENV_VAR


@pytest.mark.parametrize("package", ["ray", "numba"])
def test_only_the_tested_minor_version_is_allowed(package):
    major, minor = map(int, version(package).split(".")[:2])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (line,) = (line for line in project["dependencies"] if line.startswith(package))
    assert line.endswith(f">={major}.{minor},<{major}.{minor + 1}")
