import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import checkpoints
from support.served import Served
from warmfleet.workers.gpu.driver import count_gpus

# Seeded and quick. No deadline, because a first call may compile.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not count_gpus():  # Triton reads it on its first import.
    os.environ["TRITON_INTERPRET"] = "1"
# Tests share the cores. A thread that spins for one that is not running makes a step ten times
# dearer, and the actors of a `ray start`, which are nice, would starve beside any other test.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1", RAY_worker_niceness="0")
os.environ["PATH"] += os.pathsep + str(Path(__file__).parents[1] / ".tools" / "bin")
for name in [name for name in os.environ if name.startswith("WARMFLEET_") or name == "RAY_ADDRESS"]:
    del os.environ[name]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A process takes a whole file, or all the tests that run Ray, which take longest."""

    def runs_ray(item):
        return "fleet" in item.fixturenames or item.get_closest_marker("ray") is not None

    items.sort(key=runs_ray, reverse=True)
    for item in items:
        group = "ray" if runs_ray(item) else item.path.relative_to(item.config.rootpath)
        item.add_marker(pytest.mark.xdist_group(str(group)))


@pytest.fixture(scope="session")
def real_model():
    """The folder of SmolLM2-135M-Instruct."""
    return checkpoints.real_model()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights and the real model's tokenizer."""
    return checkpoints.write_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def fleet(real_model):
    """`warmfleet serve` with two workers and the real model, shared: leave it as you found it."""
    options = ["--workers", 2, "--dtype", "float32", "--num-blocks", 512, "--log-level", "debug"]
    with Served("serve", *options) as served:
        yield served
