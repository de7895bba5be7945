"""Finds out whether this process is the entry point of a Ray job, and where its files are."""

import json
import os
from pathlib import Path

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def in_ray_job() -> bool:
    """Says whether `ray job submit` started this process."""
    return _JOB_CONFIG in os.environ


def ray_job_working_dir() -> Path | None:
    """Returns the job's copy of its `--working-dir`, if any. Ray deletes it when it likes."""
    if not in_ray_job():
        return None
    runtime_env = json.loads(os.environ[_JOB_CONFIG]).get("runtime_env") or {}
    if not runtime_env.get("working_dir"):
        return None
    here = Path.cwd().resolve()
    # The entry point may have changed into a folder below it.
    copies = [path for path in (here, *here.parents) if path.parent.name == "working_dir_files"]
    return copies[0] if copies else None
