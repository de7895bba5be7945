"""Names the kind of a worker, and says whether its results can depend on the batch.

A worker's kind is all that decides its rounding, given the weights, the dtype and the number of
ranks. So an exact worker chooses its kernels from its kind alone, and never by timing them.
"""

import functools
import hashlib
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from warmfleet.core.spec import Numerics

_TRACED = "the model runs through transformers' modules"
_NO_OPTION = "its GPUs run without --exact"
_TOWER_LIBRARIES = ["transformers", "pillow"]  # They prepare and encode an image, with torch.


def cpu_numerics(instructions: str, has_tower: bool = False) -> Numerics:
    """Describes our kernels on a CPU. `instructions` names all that they choose by."""
    folders = ["models", "workers/cpu"]
    libraries = ["numba", "numpy"]
    if has_tower:
        folders.append("workers/torch")
        libraries += ["torch", *_TOWER_LIBRARIES]
    code = _code(folders, libraries)
    return Numerics((f"{platform.machine()} CPU with {instructions} ({code})",), "")


def traced_cpu_numerics() -> Numerics:
    """Describes transformers' modules on a CPU."""
    code = _code(["models", "workers/torch"], ["torch", "transformers"])
    return Numerics((f"{platform.machine()} CPU ({code})",), _TRACED)


def gpu_numerics(name: str, is_traced: bool, is_exact: bool, has_tower: bool = False) -> Numerics:
    """Describes a GPU with the product name `name`, with or without `--exact`."""
    libraries = ["torch", "triton"]
    if has_tower:
        libraries += _TOWER_LIBRARIES
    elif is_traced:
        libraries.append("transformers")
    kinds = (f"{name} ({_code(['models', 'workers/torch', 'workers/gpu'], libraries)})",)
    if is_traced:
        return Numerics(kinds, _TRACED)
    return Numerics(kinds, "" if is_exact else _NO_OPTION)


def _code(folders: Sequence[str], libraries: Sequence[str]) -> str:
    """Names our release and the libraries' versions.

    A checkout changes without a new version, so the release has a digest of our source `folders`.
    """
    digest = _source_digest(("workers/runner", "workers/parallel", *folders))
    ours = f"warmfleet {_version('warmfleet')}+{digest[:8]}"
    return ", ".join([ours, *(f"{name} {_version(name)}" for name in libraries)])


@functools.cache
def _source_digest(folders: tuple[str, ...]) -> str:
    package = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # Triton may be missing, and a bundle installs nothing.
        return "absent"
