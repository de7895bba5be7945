import os
import shutil
import subprocess
import sys
from pathlib import Path

from warmfleet.core import jit

OUTER = """
from warmfleet.core.jit import compiled
from warmfleet.inner import inner

@compiled()
def outer():
    return inner()
"""
INNER = "from warmfleet.core.jit import compiled\n@compiled()\ndef inner():\n    return {}\n"
RUN = "from warmfleet.outer import outer; print(outer(), len(outer.stats.cache_hits))"


def test_machine_code_is_reused_until_a_file_that_it_imports_changes(tmp_path):
    package = tmp_path / "warmfleet"
    shutil.copytree(Path(jit.__file__).parent, package / "core")
    (package / "__init__.py").touch()
    (package / "outer.py").write_text(OUTER)
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}

    def run(value):
        (package / "inner.py").write_text(INNER.format(value))
        return subprocess.check_output([sys.executable, "-c", RUN], cwd=tmp_path, env=env).split()

    assert [run(1), run(1), run(2)] == [[b"1", b"0"], [b"1", b"1"], [b"2", b"0"]]
