"""Copies between a GPU's pool and host memory, against plain indexing."""

import gc

import numpy as np
import pytest
import torch

from support.gpu_doubles import HAS_GPU, pretend_gpu
from warmfleet.workers.gpu import device
from warmfleet.workers.torch import blocks as torch_blocks
from warmfleet.workers.torch.blocks import DeviceBlocks

only_doubles = pytest.mark.skipif(HAS_GPU, reason="It looks into the doubles.")


def pool_on(gpu, block_bytes=64):
    values = np.random.default_rng(0).integers(0, 256, (40, block_bytes), np.uint8)
    pool = torch.tensor(values, device=gpu.where)
    gpu.mark()()
    return values, pool, DeviceBlocks(pool, gpu)


@pytest.mark.parametrize("block_bytes", [64, 36])
@pytest.mark.parametrize("pinned", [True, False])
def test_any_blocks_go_to_any_rows_and_back(gpu, monkeypatch, pinned, block_bytes):
    monkeypatch.setattr(torch_blocks, "COPY_BYTES", 3 * block_bytes)
    (values, pool, blocks), rng = pool_on(gpu, block_bytes), np.random.default_rng(1)
    host = blocks.allocate(30) if pinned else np.empty((30, block_bytes), np.uint8)
    assert gpu.is_pinned(host[2:]) == pinned
    host[:] = 7
    expected = host.copy()
    for count in (0, 1, 3, 20, 30):
        sources, targets, rows = (rng.permutation(n)[:count].astype(np.int32) for n in (40, 40, 30))
        blocks.read(sources, host, rows)
        expected[rows] = values[sources]
        np.testing.assert_array_equal(host, expected)
        blocks.write(targets, host, rows)
        values[targets] = expected[rows]
        np.testing.assert_array_equal(pool.cpu(), values)


@only_doubles
def test_consecutive_rows_of_pinned_memory_take_one_copy_in_any_order(gpu):
    _, _, blocks = pool_on(gpu)
    host, block_ids = blocks.allocate(20), np.arange(0, 40, 2, dtype=np.int32)
    rows = np.random.default_rng(0).permutation(20).astype(np.int32)
    blocks.read(block_ids, host, rows)
    assert [stream.num_ended for stream in gpu._copy_streams] == [0, 2]  # with that of the ids
    blocks.write(block_ids, host, rows)
    assert [stream.num_ended for stream in gpu._copy_streams] == [2, 2]


@only_doubles
def test_memory_is_unpinned_with_its_last_view(monkeypatch):
    cuda = pretend_gpu(monkeypatch)
    view = pool_on(device.Gpu(0))[2].allocate(3)[1:]
    gc.collect()
    assert list(cuda.registered.values()) == [3 * 64]
    del view
    assert not cuda.registered


@only_doubles
def test_memory_that_cannot_be_pinned_still_works(monkeypatch, caplog):
    monkeypatch.setattr(device._log, "handlers", [caplog.handler])
    pretend_gpu(monkeypatch).pin_error = 2
    values, _, blocks = pool_on(device.Gpu(0))
    host, rows = blocks.allocate(3), np.arange(3, dtype=np.int32)
    blocks.read(rows, host, rows)
    np.testing.assert_array_equal(host, values[:3])
    assert "Cannot pin host memory" in caplog.text
