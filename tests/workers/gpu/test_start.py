"""What a rank decides as it starts, on a pretended GPU. `test_checks.py` has the checks."""

import pytest
import torch

from support import flash_stand_in
from support.families import family_folder, write_family, write_fp8
from support.gpu_doubles import GIB, HAS_GPU, pass_start_checks, pretend_gpu
from support.shapes import SHAPES, config_of
from support.stepping import assert_like_transformers, generate, random_prompts, small_options
from warmfleet.core.errors import ModelError, RunnerBrokenError
from warmfleet.models.registry import parse_config
from warmfleet.workers.gpu import checks, graphs
from warmfleet.workers.gpu import start as start_gpu
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.runner.startup import Deviation
from warmfleet.workers.start.build import MachineShare, start_runner

pytestmark = pytest.mark.skipif(HAS_GPU, reason="test_on_gpu.py starts the real thing")

RIGHT, WRONG = Deviation(0.0, 0.1), Deviation(0.5, 0.1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("llama"), "llama-3")


@pytest.fixture
def pretend(monkeypatch):
    """Every check passes unless a test says otherwise, and no kernel runs until it has started."""

    def set_up(*args, **kwargs):
        cuda = pretend_gpu(monkeypatch, *args, **kwargs)
        cuda.runs_kernels = False
        pass_start_checks(monkeypatch)
        return cuda

    return set_up


def start(model, **changes):
    values = {"dtype": "float16", "max_num_seqs": 8, "max_model_len": 320} | changes
    return start_runner(small_options(model, **values), MachineShare(), None)


def verdicts(started):
    return {check.name: check.passed for check in started.checks}


def ways(started):
    return started.runner.info.description.split(", ")[2:]


def test_each_way_is_used_only_if_it_is_faster(model, pretend, monkeypatch, tmp_path, caplog):
    cuda = pretend()
    flash_stand_in.install(monkeypatch, tmp_path, 4)
    flash = "flash-attn-4 for long chunks"
    fastest = ["Triton", "thin products", "early launches", flash, "CUDA graphs"]
    assert ways(start(model, max_num_batched_tokens=2049)) == fastest
    cuda.is_faster = False
    started = start(model, max_num_batched_tokens=2049)
    assert ways(started) == ["Triton", "CUDA graphs"] and verdicts(started)[flash]
    assert not caplog.records


def test_a_plain_install_on_an_a100_needs_no_warning(model, pretend, monkeypatch, caplog):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    pretend((8, 0))
    started = start(model, max_num_batched_tokens=2049)
    assert ways(started) == ["Triton", "thin products", "CUDA graphs"]
    assert verdicts(started)["flash-attn-4"] is None and not caplog.records
    assert started.runner.info.spec.numerics.why_not_exact == "its GPUs run without --exact"


def test_enforce_eager_captures_nothing(model, pretend):
    cuda = pretend()
    assert "CUDA graphs" not in ways(start(model, enforce_eager=True)) and not cuda.graphs


@pytest.mark.parametrize(
    "fault", [lambda: WRONG, lambda: Deviation(float("nan"), 0.1), lambda: 1 / 0]
)
def test_a_way_that_is_wrong_is_dropped_loudly_and_alone(
    model, pretend, monkeypatch, caplog, fault
):
    pretend()
    monkeypatch.setattr(
        checks, "kernel_deviation", lambda k, *_: fault() if k.tuning.thin_products else RIGHT
    )
    assert ways(start(model)) == ["Triton", "early launches", "CUDA graphs"]
    assert "thin products FAILED" in caplog.text


@pytest.mark.parametrize("name", ["Triton kernels", "the full pool"])
def test_wrong_kernels_leave_plain_torch_with_a_warning(model, pretend, monkeypatch, caplog, name):
    def deviation(kernels, state, *_):
        return RIGHT if name == "the full pool" and len(state.pool) < 1000 else WRONG

    pretend()
    monkeypatch.setattr(checks, "kernel_deviation", deviation)
    started = start(model, num_blocks=1000)
    assert ways(started) == ["plain torch"] and verdicts(started)[name] is False
    assert "many times slower" in caplog.text
    assert_like_transformers(started.runner, model, random_prompts(5, 20), tolerance=0.03)


def test_wrong_graphs_and_a_wrong_sampler_are_dropped_loudly(model, pretend, monkeypatch, caplog):
    def capture_wrongly(kernels, info, sizes, state):
        kernels.capture(sizes, state)
        return WRONG

    cuda = pretend()
    monkeypatch.setattr(checks, "graph_deviation", capture_wrongly)
    monkeypatch.setattr(checks, "sampler_deviation", lambda *_: WRONG)
    started = start(model, max_num_batched_tokens=32)
    assert "CUDA graphs FAILED (error" in caplog.text and "fused sampler FAILED" in caplog.text
    assert cuda.graphs and all(graph.operations is None for graph in cuda.graphs)
    cuda.runs_kernels = True
    monkeypatch.delattr(started.runner.kernels, "_sampler")
    assert_like_transformers(started.runner, model, random_prompts(5), tolerance=0.03, num_tokens=2)


def test_a_gpu_too_old_for_the_kernels_or_for_torch_is_named(model, pretend, monkeypatch, caplog):
    pretend((7, 5))
    assert (
        ways(start(model)) == ["plain torch"] and "Pretend GPU is too old for them" in caplog.text
    )
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100", "sm_80"])
    with pytest.raises(ModelError, match=r"too old: it has compute capability 7\.5.* needs 8\.0"):
        start(model)


def test_the_pool_takes_what_the_largest_step_leaves_of_the_budget(model, pretend, monkeypatch):
    pretend(free=2 * GIB, total=4 * GIB, peak=700 << 20)
    started = start(model, num_blocks=None, gpu_memory_utilization=0.5)
    info, needs = started.runner.info, started.memory
    assert needs.working_bytes > 2 * 700 << 20  # The graphs keep temporaries of their own.
    assert 0 <= 2 * GIB - needs.fixed_bytes - info.num_blocks * info.block_bytes < info.block_bytes


@pytest.mark.parametrize("memory", [{"free": 1 << 20}, {"peak": 8 * GIB}])
def test_too_little_gpu_memory_is_one_sentence(model, pretend, monkeypatch, memory):
    pretend(**memory)
    with pytest.raises(ModelError, match=r"Too little memory.*--gpu-memory-utilization"):
        start(model)


def test_running_out_of_memory_while_profiling_says_what_to_lower(model, pretend, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    pretend()
    monkeypatch.setattr(start_gpu, "largest_step", exhaust)
    with pytest.raises(ModelError, match="lower --max-num-batched-tokens"):
        start(model)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_the_default_dtype_follows_the_gpu(model, pretend, monkeypatch, capability, dtype):
    pretend(capability)
    assert start(model, dtype="auto").runner.info.spec.kv_dtype == dtype


def test_the_default_dtype_is_not_float16_for_a_model_that_overflows_it(pretend):
    pretend((7, 5))
    assert start(family_folder("granite"), dtype="auto").runner.info.spec.kv_dtype == "float32"


@pytest.mark.slow
def test_fp8_stays_in_8_bits_and_goes_to_torchs_kernel_only_where_that_works(
    pretend, monkeypatch, tmp_path, caplog
):
    def assert_starts(uses_torchs, tolerance):
        cuda.runs_kernels = False
        started = start(narrow, enforce_eager=True)
        assert ("torch's scaled_mm" in ways(started)) == uses_torchs
        cuda.runs_kernels = True
        assert_like_transformers(started.runner, wide, random_prompts(20), 0, tolerance, 1)
        return started

    narrow, wide = write_fp8(tmp_path, "channel")
    cuda = pretend((8, 0))
    wide_bytes = start(wide, enforce_eager=True).memory.weight_bytes
    assert assert_starts(False, 0.03).memory.weight_bytes < 0.75 * wide_bytes
    cuda.properties.minor = 9
    assert_starts(True, 0.6)
    monkeypatch.setattr(checks, "kernel_deviation", lambda *args: WRONG if args[-1] else RIGHT)
    assert_starts(False, 0.03)
    assert "scaled_mm FAILED" in caplog.text


@pytest.mark.parametrize(
    ("capability", "dtype", "family", "is_torchs"),
    [
        ((9, 0), "bfloat16", "mixtral", True),
        ((8, 0), "bfloat16", "mixtral", False),
        ((9, 0), "float16", "mixtral", False),
        ((9, 0), "bfloat16", "gpt-oss", False),  # Its experts have biases.
    ],
)
def test_experts_go_to_torchs_kernel_wherever_it_has_one(
    pretend, capability, dtype, family, is_torchs
):
    pretend(capability)
    started = start(family_folder(family), dtype=dtype, enforce_eager=True)
    assert ("torch's grouped_mm" in ways(started)) == is_torchs


@pytest.mark.parametrize(
    ("shape", "max_tokens", "largest"),
    [
        ("llama-8b", 8192, 2048),
        ("llama-8b", 1000, 1000),
        ("qwen3-0.6b", 8192, 8192),
        ("qwen3-0.6b", 16384, 8192),
        ("qwen3-30b-a3b", 8192, 7168),
    ],
)
def test_a_model_with_small_layers_has_graphs_for_larger_steps(shape, max_tokens, largest):
    config = parse_config(shape, config_of(SHAPES[shape]))
    assert graphs.graph_sizes(config, 132, max_tokens)[-1] == largest


@pytest.mark.parametrize("is_fault", [True, False])
def test_a_cuda_fault_ends_the_worker_and_a_full_memory_only_the_step(
    model, pretend, monkeypatch, is_fault
):
    def fail(error):
        raise error("from the device")

    pretend()
    runner = start(model).runner
    monkeypatch.setattr(
        GpuKernels, "forward", lambda *_: fail(RuntimeError if is_fault else torch.OutOfMemoryError)
    )
    if is_fault:  # Triton and cuBLAS raise their own errors, so the next call has to tell.
        monkeypatch.setattr(
            torch.cuda.current_stream(), "synchronize", lambda: fail(torch.AcceleratorError)
        )
    with pytest.raises(
        RunnerBrokenError if is_fault else torch.OutOfMemoryError, match="from the device"
    ):
        generate(runner, random_prompts(3), 1)
