"""With this folder on PYTHONPATH, every worker runs the GPU's kernels in Triton's interpreter.

Python imports this file by itself, so it also reaches the workers that Ray starts.
"""

import functools
import os
import sys
from pathlib import Path

from warmfleet.workers.start import build

os.environ["TRITON_INTERPRET"] = "1"


@functools.cache
def _pretend():
    sys.path.append(str(Path(__file__).parents[3] / "tests"))
    import pytest

    from support.gpu_doubles import pretend_gpu
    from warmfleet.workers.gpu import graphs

    monkeypatch = pytest.MonkeyPatch()
    # Each way is still checked. Then the quickest to interpret is used, with few graphs.
    pretend_gpu(monkeypatch).is_faster = False
    monkeypatch.setattr(graphs, "SIZES", (2, 2048))
    build.count_gpus = _count_gpus


def _count_gpus(device):
    _pretend()
    return 1


build.count_gpus = _count_gpus
