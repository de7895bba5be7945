import subprocess
import sys

import pytest

from support.stepping import small_options
from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.models import open_checkpoint
from warmfleet.workers.gpu.driver import count_gpus
from warmfleet.workers.start.build import build_runner, check_model


def test_a_cpu_runner_starts_without_torch(tiny_model):
    code = (
        "import sys; from warmfleet.workers.start.build import *;"
        "from warmfleet.core.options import EngineOptions;"
        "runner = build_runner(EngineOptions(model=sys.argv[1], device='cpu', dtype='float32'));"
        "assert runner.info.num_blocks > 512 and not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tiny_model], check=True)


@pytest.mark.parametrize(
    ("changes", "error", "sentence"),
    [
        ({"tensor_parallel_size": 2}, ModelError, "9 attention heads.* 2 ranks.* can be 1, 3, 9"),
        ({"max_model_len": 9000}, ConfigError, "9000.* 8192 positions"),
    ],
)
def test_options_that_do_not_suit_the_model_are_refused(real_model, changes, error, sentence):
    with pytest.raises(error, match=sentence):
        check_model(small_options(real_model, **changes), open_checkpoint(real_model))


def test_a_pool_larger_than_the_machine_is_refused_before_loading(tiny_model):
    with pytest.raises(ModelError, match=r"Too little memory.*--num-blocks"):
        build_runner(small_options(tiny_model, device="cpu", num_blocks=2**31 - 1))


@pytest.mark.skipif(count_gpus() > 0, reason="this machine has a GPU")
def test_asking_for_a_missing_gpu_is_refused(tiny_model):
    with pytest.raises(ModelError, match="--device is cuda, but"):
        build_runner(small_options(tiny_model, device="cuda"))
