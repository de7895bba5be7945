"""A prompt is tokens and spans, and each span's digest enters the hash chain."""

import hashlib

import numpy as np
import pytest

from support.scripted import ScriptedBackend
from warmfleet import SamplingParams
from warmfleet.api.request import Request
from warmfleet.cache.hashing import Span, hash_prompt, scope_span
from warmfleet.frontend.frontend import Frontend
from warmfleet.models import open_checkpoint

TOKENS = np.arange(100, 170, dtype=np.int32)  # four blocks of 16, and a tail


def stored_chain(parts):
    """Returns the root and the hashes of `TOKENS`, as the disk tier's first format has them."""
    framed = b"".join(len(part).to_bytes(8, "little") + part for part in parts)
    chain = [hashlib.sha256(framed).digest()[:16]]
    for block in TOKENS[:64].reshape(4, 16):
        chain.append(hashlib.sha256(chain[-1] + block.tobytes()).digest()[:16])
    return chain[0], b"".join(chain[1:])


def hashes_with(*spans):
    return hash_prompt(b"spec", TOKENS, [scope_span("", ""), *spans], 16).hashes


async def test_a_request_is_hashed_under_its_tenant_and_salt_as_stored_blocks_were(tiny_model):
    backend = ScriptedBackend()
    frontend = Frontend(backend, open_checkpoint(tiny_model))
    with await frontend.start(Request(TOKENS, SamplingParams(cache_salt="salt"), tenant="team")):
        submission = backend.calls[0].submission
    expected = stored_chain([backend.spec.digest(), b"team", b"salt"])
    assert (submission.root, submission.hashes.tobytes()) == expected


def test_an_adapter_is_part_of_the_scope():
    chain = hash_prompt(b"spec", TOKENS, [scope_span("team", "", "abc")], 16)
    assert (chain.root, chain.hashes.tobytes()) == stored_chain([b"spec", b"team", b"", b"abc"])


@pytest.mark.parametrize(("start", "num_shared"), [(3, 0), (31, 1), (32, 2), (66, 4)])
def test_a_span_changes_the_hashes_from_its_own_block_on(start, num_shared):
    expected = [True] * num_shared + [False] * (4 - num_shared)
    with_span = hashes_with(Span(start, b"one"))
    for other in (hashes_with(), hashes_with(Span(start, b"two"))):
        assert (with_span == other).all(axis=1).tolist() == expected
