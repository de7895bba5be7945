"""Compiles loops with numba, and keeps the machine code on disk under its source's digest."""

import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
from numba.core import caching

_P = ParamSpec("_P")
_R = TypeVar("_R")

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from (warmfleet[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def compiled(**options: Any) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Compiles a function as `numba.njit` does, caches it on disk, and keeps its type for mypy."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        return cast(Callable[_P, _R], numba.njit(cache=True, **options)(function))

    return decorate


@functools.cache
def _sources(module: str) -> frozenset[Path]:
    """Returns the file of one of our modules, and of every module of ours that it imports.

    Only top-level `from warmfleet... import` lines are followed. Anything that is not a plain
    module of ours (a package, a class, a function) has no files.
    """
    path = _PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py")
    if module == "warmfleet" or not path.is_file():
        return frozenset()
    found = {path}
    for parent, names in _IMPORT.findall(path.read_text(encoding="utf-8")):
        found |= _sources(parent)
        # An imported name may itself be a module, as in `from warmfleet.core import errors`.
        for name in re.findall(r"\w+", names):
            found |= _sources(f"{parent}.{name}")
    return frozenset(found)


@functools.cache
def _source_digest(module: str) -> str:
    """Returns a digest of all the source text that a module's compiled code may depend on."""
    parts = (path.read_bytes() for path in sorted(_sources(module)))
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:20]


@functools.cache
def cache_root() -> Path:
    """Returns the folder that holds compiled kernels, and creates it if need be."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or home) / "warmfleet" / "kernels"
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:  # A read-only home costs a compilation at each start, and nothing else.
        return Path(tempfile.mkdtemp(prefix="warmfleet-kernels-"))
    return root


class _DigestLocator(caching._CacheLocator):  # type: ignore[misc]
    """Tells numba to key a function's cache on its source text, imports included.

    numba's own key is one file's modification time. That keeps stale code when a function that it
    inlined from another file changes, and compiles again after every reinstall.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._py_file = function.__code__.co_filename

    @classmethod
    def from_function(cls, function: Any, path: str) -> "_DigestLocator | None":
        """Returns a locator for a function of ours, or None to leave it to numba's locators."""
        module = function.__module__ or ""
        if module.startswith("warmfleet.") and _sources(module):
            return cls(function)
        return None

    def get_source_stamp(self) -> str:
        """Returns the value whose change makes the cached code stale."""
        return _source_digest(self._function.__module__)

    def get_cache_path(self) -> str:
        """Returns a folder for this version of the module, so that versions can share a cache."""
        return str(cache_root() / f"{self._function.__module__}-{self.get_source_stamp()}")

    def get_disambiguator(self) -> str:
        """Returns the function's line number, which tells apart two functions of one name."""
        return str(self._function.__code__.co_firstlineno)


# numba takes the first locator that accepts a function.
caching.CacheImpl._locator_classes.insert(0, _DigestLocator)
