"""The config and tokenizer of the model that a fleet started with, which outlast its weights.

A trainer that keeps only its latest checkpoints deletes that model's folder sooner or later. So the
supervisor keeps a copy of these few files, and a worker falls back on it.
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from warmfleet.core.options import EngineOptions
from warmfleet.models import Checkpoint, checkpoint_of
from warmfleet.models.files import SETTINGS, vocabulary_files

MAX_FILES_BYTES = 128 * 2**20  # The largest tokenizers take about a quarter of this.


def read_model_files(folder: Path) -> dict[str, bytes]:
    """Returns the config and tokenizer files by relative path, or none if not all can be kept."""
    with contextlib.suppress(OSError):
        settings = (path for pattern in SETTINGS for path in folder.glob(pattern))
        paths = sorted([*settings, *vocabulary_files(folder)])
        if sum(path.stat().st_size for path in paths) <= MAX_FILES_BYTES:
            return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return {}


def open_first_model(
    options: EngineOptions, files: Mapping[str, bytes], scratch: Path
) -> Checkpoint:
    """Opens the model's own folder if it still has `files`, and else a copy in `scratch`."""
    if not files or read_model_files(Path(options.model)) == files:
        return checkpoint_of(options)
    copied = options.model_copy(update={"model": str(_write_copy(files, scratch))})
    return replace(checkpoint_of(copied), name=options.model)


def _write_copy(files: Mapping[str, bytes], scratch: Path) -> Path:
    """Writes the files into a folder in `scratch`, unless it is there, and returns the folder.

    The folder is named by its content, so a machine has one however often workers restart.
    """
    digest = hashlib.sha256()
    for name, data in sorted(files.items()):
        digest.update(f"{name} {len(data)} ".encode() + data)
    folder = scratch / f"warmfleet-model-{digest.hexdigest()[:32]}"
    if folder.is_dir():
        return folder
    # Write elsewhere and rename, so that no other rank ever opens half a copy.
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        draft = Path(temporary, "draft")
        for name, data in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # Else another rank on this machine was first.
                raise
    return folder
