"""Prints the versions of what a GPU machine must have, and fails if it lacks any.

A bundle brings the rest. These are too large for it, or come with every image that has torch and
transformers.
"""

import shutil
import sys
from importlib import metadata

MACHINES_OWN = (
    "torch triton transformers tokenizers safetensors huggingface-hub jinja2 numpy numba filelock "
    "fsspec psutil pyyaml rich uvloop xxhash prometheus-client pytest pytest-xdist pytest-timeout "
    "hypothesis"
)
FROM_THE_BUNDLE = "pydantic llguidance orjson pillow typer ml-dtypes"


def missing_of(names):
    missing = []
    for name in names.split():
        try:
            print(name, metadata.version(name))
        except metadata.PackageNotFoundError:
            missing.append(name)
    return missing


if __name__ == "__main__":
    print("Python", sys.version.split()[0])
    problems = []
    if missing := missing_of(MACHINES_OWN):
        problems.append(f"This machine lacks {', '.join(missing)}, which no bundle brings.")
    if missing := missing_of(FROM_THE_BUNDLE):
        problems.append(f"It lacks {', '.join(missing)}; bring the folder of `make gpu-bundle`.")
    if not (shutil.which("gcc") or shutil.which("clang")):
        problems.append("It has no C compiler, which Triton needs.")
    sys.exit("\n".join(problems) or None)
