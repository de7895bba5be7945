"""The list of cache groups: its rule for a hit, and the names that files on disk depend on."""

import dataclasses
import hashlib
import json

import numpy as np
import pytest

from support.engines import only_window, with_state, with_window
from warmfleet.cache.prefixes import closing_hashes, longest_prefix, tail_hashes
from warmfleet.core.spec import FULL_ONLY, FleetSpec

HASHES = np.arange(20, dtype=np.uint64).reshape(10, 2)


@pytest.mark.parametrize(
    ("groups", "digest", "names"),
    [
        (FULL_ONLY, "28c68a75daea1f7b", "e3b0c44298fc1c14"),
        (with_window(40, width=2), "3aa4ca349bdb03bb", "383eab572005044c"),
        (only_window(40, width=2), "b1d13fc445ebb6c1", "847bea90f889ab5c"),
        (with_state(width=3), "ace78e7b5f00eb0f", "3f3e9505459c8a05"),
    ],
)
def test_the_digest_and_the_names_of_blocks_are_those_of_disk_format_1(groups, digest, names):
    spec = FleetSpec("m", "float32", "l", 16, 1, 64, groups)
    assert spec.digest().hex()[:16] == digest
    assert hashlib.sha256(closing_hashes(groups, 16, HASHES).tobytes()).hexdigest()[:16] == names
    assert FleetSpec.from_dict(json.loads(json.dumps(dataclasses.asdict(spec)))) == spec


@pytest.mark.parametrize(
    ("groups", "num_usable"), [(with_window(33, width=2), 4), (with_state(width=2), 6)]
)
def test_a_hit_is_the_longest_prefix_that_every_group_can_continue_from(groups, num_usable):
    held = np.concatenate([HASHES[:6], tail_hashes(groups, HASHES[[0, 2, 3, 5, 7]])]).tolist()

    def is_held(hashes):
        return np.array([each in held for each in hashes.tolist()], bool)

    assert longest_prefix(groups, 16, HASHES, is_held) == (num_usable, 6)
