"""Launches the kernels of sparse attention with published widths, for the machine-code scan."""

import functools

import numpy as np
import torch

from warmfleet.models.config import PoolTable, Rope
from warmfleet.models.mixers.sparse import Attend, Compress, FormHeads, HeadNorm, Rotation, Select
from warmfleet.workers.gpu import sparse_attention, sparse_rows, streams
from warmfleet.workers.torch.sparse import AttendedTables, PlacedTable
from warmfleet.workers.torch.streams import ConnectionLayer

_floats = functools.partial(torch.empty, device="meta")
_rows = functools.partial(_floats, 9, dtype=torch.bfloat16)
_WORDS = _floats(64, dtype=torch.int32)
_VECTOR = _floats(512)
_ROPE = Rope.identity(64)
_ANY = PoolTable("", 0)


def _table(dtype, width, rate=1, column=None):
    rows = _floats(9, 4, -(-16 // rate), width, dtype=dtype)[:, 0]
    return PlacedTable(rows, width, rate, 16, column)


def _select(launch, keys, num_heads, count):
    op, scores = Select("", "", _ANY, num_heads, count), _floats(9, 1 << 17)
    sparse_attention.select(
        launch, _WORDS, op, _rows(num_heads * 128), _rows(num_heads), keys, scores, 512
    )


def indexed(pool, num_heads, gpu, launch):
    """DeepSeek V3.2's, with all of its heads or with those of one rank of eight."""
    keys = _table(pool, 128)
    op = FormHeads("", "", 128, norm=HeadNorm("layer", 1e-6, None), rotation=Rotation(_ROPE))
    arrays = dict.fromkeys(("gains", "bias", "rotation"), _VECTOR)
    sparse_rows.form_heads(launch, _WORDS, op, arrays, _rows(128), keys)
    _select(launch, keys, 64, 2048)
    op = Attend("", "", num_heads, 512, 0.1, num_selected=2048)
    tables = AttendedTables(None, _table(pool, 512), _table(pool, 64))
    queries = _rows(num_heads * 512), _rows(num_heads * 64)
    sparse_attention.attend(launch, _WORDS, op, *queries, _WORDS, None, tables)


def compressed(pool, gpu, launch):
    """DeepSeek V4 Flash's layers of both rates."""
    rotation = Rotation(_ROPE, 448, is_interleaved=True)
    op = FormHeads("", "", 512, 64, norm=HeadNorm("rms", 1e-6, None), rotation=rotation)
    arrays, queries = dict.fromkeys(("gains", "rotation"), _VECTOR), _rows(64 * 512)
    sparse_rows.form_heads(launch, _WORDS, op, arrays, queries, queries)
    _select(launch, _table(pool, 128, rate=4), 64, 512)
    for rate, width, count in ((4, 1024, 512), (128, 512, 0)):
        inputs = _table(torch.bfloat16, 2 * width, column=1)
        op = Compress(_ANY, "", 512, np.zeros((rate, width)))
        sparse_rows.compress(launch, _WORDS, op, _VECTOR, inputs, 9)
        op = Attend("", "", 64, 512, 0.1, num_selected=count, window=128)
        tables = AttendedTables(_table(pool, 512, column=1), _table(pool, 512, rate), None)
        chosen = _WORDS if count else None
        sparse_attention.attend(launch, _WORDS, op, queries, None, chosen, _VECTOR, tables)


def connection(gpu, launch):
    """DeepSeek V4 Pro's."""
    layer = ConnectionLayer(4, _floats(24, 4 * 7168), _VECTOR, _VECTOR, 1e-6, 1e-6, 20)
    streams.connect(launch, layer, _rows(7168), streams.connect(launch, layer, _rows(7168)))


PARTS = {
    "indexed-attention": functools.partial(indexed, torch.bfloat16, 128),
    "indexed-fp8-attention": functools.partial(indexed, torch.float8_e4m3fn, 16),
    "compressed-attention": functools.partial(compressed, torch.bfloat16),
    "compressed-fp8-attention": functools.partial(compressed, torch.float8_e4m3fn),
    "hyper-connection": connection,
}
