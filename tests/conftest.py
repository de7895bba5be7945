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
os.environ["PATH"] += os.pathsep + str(Path(__file__).parents[1] / ".tools" / "bin")
for name in [name for name in os.environ if name.startswith("WARMFLEET_") or name == "RAY_ADDRESS"]:
    del os.environ[name]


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
