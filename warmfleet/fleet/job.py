"""Whether this process is the entry point of a Ray job."""

import json
import os
from pathlib import Path

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def in_ray_job() -> bool:
    return _JOB_CONFIG in os.environ


def ray_job_working_dir() -> Path | None:
    """The job's copy of its `--working-dir`, which Ray deletes when it likes."""
    if not in_ray_job():
        return None
    runtime_env = json.loads(os.environ[_JOB_CONFIG]).get("runtime_env") or {}
    if not runtime_env.get("working_dir"):
        return None
    here = Path.cwd().resolve()
    # The entry point may have changed into a folder below it.
    copies = [path for path in (here, *here.parents) if path.parent.name == "working_dir_files"]
    return copies[0] if copies else None
