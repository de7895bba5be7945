"""A worker's identity is of the bytes that it loaded, whatever happens to the files meanwhile."""

import contextlib
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.adapters import adapter_folder
from support.engines import Driver
from support.families import edit_config, edit_tensors, write_family
from support.stepping import random_prompts, small_options
from warmfleet.models import fetch_weights, fingerprint, identity, loading, lora, open_checkpoint
from warmfleet.models.files import FileChangedError, FileStamp
from warmfleet.models.loading import identified
from warmfleet.models.weights import Weights
from warmfleet.workers.engine.updates import WeightSwap
from warmfleet.workers.parallel.links import Links, RankGroup
from warmfleet.workers.start import build

WEIGHTS = "model.safetensors"
MODEL_OF_THE_RELEASE = Path(__file__).parents[1] / "compatibility/0.1.0/model"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Path(write_family(tmp_path_factory.mktemp("original"), "llama-3"))


@pytest.fixture(scope="module")
def other(original, tmp_path_factory):
    folder = shutil.copytree(original, tmp_path_factory.mktemp("other") / "model")
    edit_tensors(folder, lambda tensors: [each.mul_(-1) for each in tensors.values()])
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def rename_over(path, source):
    os.replace(shutil.copy2(source, path.with_suffix(".new")), path)


def rewrite_in_place(path, source):
    """As `rsync --inplace --times` does, with the same inode, size and time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(source.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path, source):
    os.truncate(path, 100)


def before_loading(monkeypatch, action):
    """Runs `action` once a model has been named, and before it is loaded."""
    start = build._start_on_device

    def act_and_start(*arguments):
        action()
        return start(*arguments)

    monkeypatch.setattr(build, "_start_on_device", act_and_start)


def answer_of(runner):
    return Driver(runner).generate(random_prompts(20)[0], 6).tokens


def fingerprint_of(folder):
    return fingerprint(open_checkpoint(str(folder)))


@pytest.mark.parametrize("impl", ["auto", "transformers"])
@pytest.mark.parametrize("change", [rename_over, rewrite_in_place, truncate])
def test_a_start_is_refused_if_the_weights_change_after_they_were_named(
    folder, other, tmp_path, monkeypatch, change, impl
):
    monkeypatch.setattr(loading, "_SETTLED_AFTER_NS", -(10**12))  # Stamps alone must tell.
    before_loading(monkeypatch, lambda: change(folder / WEIGHTS, other / WEIGHTS))
    options = small_options(folder, device="cpu", model_impl=impl, disk_cache_dir=tmp_path / "kv")
    with pytest.raises(FileChangedError, match=f"{WEIGHTS} changed while it was being read"):
        build.build_runner(options)
    assert not list(tmp_path.glob("kv/*/*"))


def test_a_link_that_moves_during_a_start_leaves_it_the_weights_that_it_named(
    original, other, tmp_path, monkeypatch
):
    def move_link():
        (tmp_path / "latest").unlink()
        (tmp_path / "latest").symlink_to(other)

    expected = answer_of(build.build_runner(small_options(original, device="cpu")))
    (tmp_path / "latest").symlink_to(original)
    before_loading(monkeypatch, move_link)
    runner = build.build_runner(small_options(tmp_path / "latest", device="cpu"))
    assert runner.info.spec.model_fingerprint == fingerprint_of(original)
    assert answer_of(runner) == expected


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", WEIGHTS, "shard"])
def test_every_file_that_says_what_is_loaded_is_watched(original, tmp_path, name):
    write_family(tmp_path, "llama-3", "80KB")
    path = max(tmp_path.glob("model-*")) if name == "shard" else tmp_path / name
    source = path if path.exists() else original / name  # A single file would beat the shards.
    with (
        pytest.raises(FileChangedError, match=path.name),
        identified(open_checkpoint(str(tmp_path))),
    ):
        rename_over(path, source)


def test_a_folder_that_is_swapped_only_while_it_is_loaded_is_noticed(folder, other, tmp_path):
    with identified(open_checkpoint(str(folder))) as model:
        aside = folder.rename(tmp_path / "aside")
        folder.symlink_to(other)
        with pytest.raises(FileChangedError):
            Weights(model.checkpoint).final_norm()
        folder.unlink()
        aside.rename(folder)


def test_a_fresh_file_is_read_again_since_its_stamp_may_not_have_moved(folder, other, monkeypatch):
    stamp = FileStamp.of(folder / WEIGHTS)
    monkeypatch.setattr(FileStamp, "of", lambda file: stamp)
    with pytest.raises(FileChangedError), identified(open_checkpoint(str(folder))):
        rewrite_in_place(folder / WEIGHTS, other / WEIGHTS)


def test_an_update_is_refused_if_its_weights_change_while_it_loads(
    original, folder, other, monkeypatch
):
    options = small_options(original, device="cpu")
    runner = build.build_runner(options)
    stage = runner.stage_weights

    def stage_and_change(checkpoint):
        swap = stage(checkpoint)
        rewrite_in_place(folder / WEIGHTS, other / WEIGHTS)
        return swap

    monkeypatch.setattr(runner, "stage_weights", stage_and_change)
    with pytest.raises(FileChangedError):
        WeightSwap(runner, options, None).stage(open_checkpoint(str(original)), str(folder), None)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
@pytest.mark.parametrize("impl", ["auto", "transformers"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loaded_and_staged_weights_keep_no_view_of_their_file(folder, impl, dtype):
    """A view would follow a later write to the file, under the identity of the old bytes."""

    def convert(tensors):
        tensors.update({name: each.to(getattr(torch, dtype)) for name, each in tensors.items()})

    edit_tensors(folder, convert)  # Weights that need no conversion are the ones left in place.
    options = small_options(folder, device="cpu", model_impl=impl, dtype=dtype)
    runner = build.build_runner(options)
    checkpoint = open_checkpoint(str(folder), impl=impl)
    update = WeightSwap(runner, options, None)
    update.stage(checkpoint, str(folder), None)
    assert str(folder) not in Path("/proc/self/maps").read_text()


def in_ranks(work, size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        groups = [RankGroup(rank, size, *probe.getsockname()) for rank in range(size)]

    with ThreadPoolExecutor(size) as threads, contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(contextlib.closing(each)) for each in threads.map(Links, groups)
        ]
        return list(threads.map(work, ranks))


def test_ranks_divide_the_reading_only_of_files_that_they_share(original, other, monkeypatch):
    folders, read, read_whole = [original, original, other], [], loading.whole_contents

    def note_and_read(tensors):
        read.extend((tensor.path, name) for name, tensor in tensors.items())
        return read_whole(tensors)

    def name_model(links):
        with identified(open_checkpoint(str(folders[links.rank])), links) as model:
            return model.fingerprint

    monkeypatch.setattr(loading, "_SETTLED_AFTER_NS", -(10**12))
    monkeypatch.setattr(loading, "whole_contents", note_and_read)
    assert in_ranks(name_model, 3) == list(map(fingerprint_of, folders))
    assert len(read) == len(set(read)) == 2 * len(fetch_weights(open_checkpoint(str(original))))


def test_a_model_keeps_the_digest_that_its_disk_files_are_stored_under():
    with identified(open_checkpoint(str(MODEL_OF_THE_RELEASE))) as model:
        assert model.arithmetic_digest == (
            "f30b75ad7a7a01d83b383476680d1df681835437fd6d587ac69f4bb42fee0485"
        )


def test_an_adapter_that_is_replaced_while_it_is_read_is_refused(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(adapter_folder(tiny_model, 0), tmp_path / "adapter")
    read_header = lora.read_header

    def replace_and_read(path):
        rename_over(path, Path(adapter_folder(tiny_model, 1)) / path.name)
        return read_header(path)

    monkeypatch.setattr(lora, "read_header", replace_and_read)
    with pytest.raises(FileChangedError, match="adapter_model"):
        lora.read_adapter(str(folder), 8)


def test_both_names_follow_one_bit_of_a_large_model_and_its_arithmetic(folder, monkeypatch):
    def names():
        with identified(open_checkpoint(str(folder))) as model:
            return {model.fingerprint, model.arithmetic_digest}

    monkeypatch.setattr(identity, "WHOLE_MODEL_BYTES", 0)
    monkeypatch.setattr(identity, "_SAMPLE_BYTES", 4)
    first = names()
    edit_config(folder, transformers_version="9.9")
    assert names() == first
    tensor = fetch_weights(open_checkpoint(str(folder)))["model.layers.0.self_attn.k_proj.weight"]
    data = bytearray(tensor.path.read_bytes())
    data[tensor.offset + 8] ^= 1
    tensor.path.write_bytes(data)
    second = names()
    edit_config(folder, rms_norm_eps=0.01)
    assert len(first | second | names()) == 6


def test_workers_whose_layers_have_other_windows_share_no_blocks_and_no_fleet(tmp_path):
    def spec_with(*layer_types):
        edit_config(tmp_path, layer_types=layer_types)
        return build.build_runner(small_options(tmp_path, device="cpu")).info.spec

    write_family(tmp_path, "qwen2", use_sliding_window=True, sliding_window=24)
    first = spec_with("full_attention", "sliding_attention")
    second = spec_with("sliding_attention", "full_attention")
    assert first.differences(second) and first.digest() != second.digest()
