import hashlib
import struct

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from warmfleet.cache.hashing import chain_root, hash_blocks, hash_next_blocks

ROOT = chain_root(b"spec", "tenant", "salt")
tokens = st.lists(st.integers(0, 2**31 - 1), max_size=70)


@given(
    st.sampled_from([0, 250, 600]),
    tokens,
    st.sampled_from([1, 3, 16, 300]),
    st.sampled_from([ROOT, bytes(16)]),
)
def test_a_hash_is_sha256_of_its_parent_and_its_tokens(shared, tail, size, root):
    token_ids, chain = [*range(shared), *tail], [root]
    for start in range(0, len(token_ids) - size + 1, size):
        block = struct.pack(f"<{size}i", *token_ids[start : start + size])
        chain.append(hashlib.sha256(chain[-1] + block).digest()[:16])
    assert [row.tobytes() for row in hash_blocks(root, token_ids, size)] == chain[1:]


def test_a_changed_token_changes_its_block_and_all_later_ones():
    first, second = np.arange(64), np.arange(64)
    second[20] += 1
    same = (hash_blocks(ROOT, first, 16) == hash_blocks(ROOT, second, 16)).all(axis=1)
    assert same.tolist() == [True, False, False, False]


def test_many_chains_continue_as_each_would_alone():
    prompts = np.random.default_rng(0).integers(0, 50_000, (9, 32), np.int32)
    whole = np.stack([hash_blocks(ROOT, prompt, 16) for prompt in prompts])
    assert (hash_next_blocks(whole[:, 0], prompts[:, 16:]) == whole[:, 1]).all()


def test_names_that_concatenate_alike_have_different_roots():
    cuts = [("abcd"[:i], "abcd"[i:j], "abcd"[j:]) for i in range(5) for j in range(i, 5)]
    roots = {chain_root(spec.encode(), tenant, salt) for spec, tenant, salt in cuts}
    assert len(roots) == len(cuts)
