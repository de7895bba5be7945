"""Digests the bytes of a model's tensors. The names of a model are made from these digests."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import xxhash

from warmfleet.checkpoint.tensors import StoredTensor

Contents: TypeAlias = Mapping[str, bytes]  # a digest for each tensor, by its name

_NUM_READERS = 8
_READ_BYTES = 1 << 20
_NUM_SAMPLES = 16
_SAMPLE_BYTES = 16 << 10


def whole_contents(tensors: Mapping[str, StoredTensor]) -> Contents:
    """Reads every byte of the tensors, on several threads."""
    with ThreadPoolExecutor(_NUM_READERS) as readers:
        digests = readers.map(_whole_digest, tensors.values())
        return dict(zip(tensors, digests, strict=True))


def sampled_contents(tensors: Mapping[str, StoredTensor], whole: Contents) -> Contents:
    """Reads evenly spaced samples of each large tensor. A small one keeps its digest in `whole`."""
    sampled = {
        name: _sampled_digest(tensor)
        for name, tensor in tensors.items()
        if tensor.num_bytes > _NUM_SAMPLES * _SAMPLE_BYTES
    }
    return {**whole, **sampled}


def _whole_digest(tensor: StoredTensor) -> bytes:
    return _digest(tensor, range(0, tensor.num_bytes, _READ_BYTES), _READ_BYTES)


def _sampled_digest(tensor: StoredTensor) -> bytes:
    last = tensor.num_bytes - _SAMPLE_BYTES
    starts = (last * index // (_NUM_SAMPLES - 1) for index in range(_NUM_SAMPLES))
    return _digest(tensor, starts, _SAMPLE_BYTES)


def _digest(tensor: StoredTensor, starts: Iterable[int], max_bytes: int) -> bytes:
    digest = xxhash.xxh3_128()
    with tensor.opened() as file:
        for start in starts:
            num_bytes = min(max_bytes, tensor.num_bytes - start)
            digest.update(os.pread(file.fileno(), num_bytes, tensor.offset + start))
    return digest.digest()
