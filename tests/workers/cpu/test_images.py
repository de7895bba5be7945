"""Each family's vision tower and text model together, on the CPU's kernels and in plain torch."""

import shutil
import socket
from concurrent.futures import CancelledError, ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from support.adapters import write_adapter
from support.families import edit_tensors
from support.pictures import picture, saved
from support.stepping import small_options
from support.sweeps import sweep
from support.torch_runners import plain_runner
from support.towers import (
    TOWERS,
    ask_about_images,
    assert_sees_like_transformers,
    load_tower,
    logprobs_of,
    tower_folder,
)
from warmfleet.core.errors import InvalidRequestError, ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.lora import pack_adapter, read_adapter, unpack_adapter
from warmfleet.workers.engine.updates import WeightSwap
from warmfleet.workers.runner.machine import HostMemory, MachineShare
from warmfleet.workers.runner.tower import KEPT_OUTPUT_BYTES
from warmfleet.workers.start.build import ALONE, RankGroup, start_runner
from warmfleet.workers.torch import tower as torch_tower

# One of each way that images enter a text model.
QUICK = ("smolvlm", "qwen3-vl", "gemma-3")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in TOWERS]
FILE = saved(picture(0, 88, 88))  # Qwen makes more patches of it than one part has.


def start(folder, share=ALONE, group=None, **changes):
    return start_runner(small_options(folder, device="cpu", **changes), share, group)


def encode(tower, file=FILE):
    return tower.encode(file, lambda: True)


@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_sees_like_transformers_with_the_same_bits_whatever_is_cached(name):
    folder = tower_folder(name)
    started = start(folder, num_blocks=256)
    cached = assert_sees_like_transformers(started.runner, folder, started.tower)
    started.tower.set_num_threads(3)
    _, plain = ask_about_images(
        started.runner, folder, started.tower, chunk_tokens=0, enable_prefix_caching=False
    )
    for (*_, ours), (*_, theirs) in zip(cached, plain, strict=True):
        np.testing.assert_array_equal(logprobs_of(ours), logprobs_of(theirs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "qwen3.5", "gemma-3", "gemma-4"])
def test_plain_torch_sees_like_transformers(name):
    assert_sees_like_transformers(plain_runner(tower_folder(name)), tower_folder(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma-4-moe"])
def test_two_ranks_see_like_transformers_with_one_tower(name):
    folder = tower_folder(name)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        groups = [RankGroup(rank, 2, "127.0.0.1", probe.getsockname()[1]) for rank in range(2)]

    def start_rank(group):
        return start(folder, MachineShare(2, 1), group, tensor_parallel_size=2, num_blocks=256)

    with ThreadPoolExecutor(2) as threads:
        leader, follower = threads.map(start_rank, groups)
        threads.submit(follower.runner.follow)
        try:
            assert_sees_like_transformers(leader.runner, folder, leader.tower)
        finally:
            leader.runner.close()
    assert follower.tower is None and not follower.memory.tower_bytes


@pytest.mark.slow
def test_qwen3_vls_experts_are_read_either_way_round(tmp_path):
    def transpose(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].transpose(1, 2).contiguous()

    folder = tower_folder("qwen3-vl-moe")
    edit_tensors(shutil.copytree(folder, tmp_path / "other"), transpose)
    assert_sees_like_transformers(plain_runner(str(tmp_path / "other")), folder)


@sweep("name", ["qwen2.5-vl", "smolvlm", "mistral-small-3", "gemma-4"])
def test_a_towers_bits_do_not_depend_on_its_threads_and_it_leaves_torchs_alone(name):
    def count_torchs_threads():
        with ThreadPoolExecutor(1) as new_thread:
            return torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()

    before = count_torchs_threads()
    tower = load_tower(tower_folder(name))
    alone = encode(tower)
    tower.set_num_threads(3)
    np.testing.assert_array_equal(encode(tower), alone)
    inputs = tower._plan.processor.preprocess(FILE)
    np.testing.assert_allclose(tower._run(tower._model, inputs), alone, atol=1e-4)
    assert count_torchs_threads() == before


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl"])
def test_an_image_that_nobody_wants_any_more_is_given_up(name):
    answers = iter([True] * 20)
    with pytest.raises(CancelledError):
        load_tower(tower_folder(name)).encode(FILE, lambda: next(answers, False))


def test_an_image_is_refused_if_the_machine_has_no_memory_to_encode_it(monkeypatch):
    monkeypatch.setattr(torch_tower, "host_memory", lambda: HostMemory(1000, 1000))
    with pytest.raises(InvalidRequestError, match="to encode, but the worker's machine has"):
        encode(load_tower(tower_folder("qwen3-vl")))


def test_the_tower_is_in_the_memory_plan_unless_no_images_are_allowed():
    folder = tower_folder("smolvlm")
    seeing, blind = start(folder), start(folder, limit_mm_per_prompt={"image": 0})
    weights = [each for name, each in seeing.tower._model.named_parameters() if "text" not in name]
    added = seeing.memory.fixed_bytes - blind.memory.fixed_bytes
    assert added == KEPT_OUTPUT_BYTES + sum(each.nbytes for each in weights)
    assert blind.tower is None and blind.runner.info.spec == seeing.runner.info.spec


def test_a_workers_kind_names_the_libraries_that_encode_its_images():
    started = start(tower_folder("smolvlm"))
    [kind] = started.runner.info.spec.numerics.kinds
    for library in ("torch", "transformers", "pillow"):
        assert f"{library} {metadata.version(library)}" in kind


def without_projection(folder, target):
    def drop(tensors):
        del tensors[next(name for name in tensors if "connector" in name)]

    edit_tensors(shutil.copytree(folder, target), drop)
    return str(target)


def test_a_checkpoint_whose_tower_cannot_load_still_serves_text(tmp_path, caplog):
    started = start(without_projection(tower_folder("smolvlm"), tmp_path / "model"))
    assert started.tower is None
    assert "lacks the tensor connector" in caplog.text and "Only text is served" in caplog.text


def test_an_adapter_says_whether_it_changes_the_tower():
    base = tower_folder("gemma-3")
    folder = write_adapter(base, auto="AutoModelForImageTextToText", target_modules=["q_proj"])
    assert unpack_adapter(pack_adapter(read_adapter(folder, 8))).changes_tower
    file = Path(folder) / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    for name, tensor in tensors.items():
        if "vision" in name and "lora_B" in name:  # as training on text leaves it
            tensors[name] = np.zeros_like(tensor)
    safetensors.numpy.save_file(tensors, file)
    assert not read_adapter(folder, 8).changes_tower


def test_an_update_brings_the_towers_weights_and_names_them(tmp_path):
    folder = tower_folder("smolvlm")
    started = start(folder)
    swap = WeightSwap(started.runner, small_options(folder), None, started.tower)
    served = open_checkpoint(folder)
    with pytest.raises(ModelError, match="lacks the tensor connector"):
        swap.stage(served, without_projection(folder, tmp_path / "blind"), None)

    def change_tower(tensors):
        tensors[next(name for name in tensors if "connector" in name)] *= 2

    edit_tensors(shutil.copytree(folder, tmp_path / "new"), change_tower)
    before = encode(started.tower)
    spec, _ = swap.stage(served, str(tmp_path / "new"), None)
    np.testing.assert_array_equal(encode(started.tower), before)
    swap.swap()
    np.testing.assert_array_equal(encode(started.tower), 2 * before)
    assert spec.digest() != started.runner.info.spec.digest()
