"""Finds the prefixes that recent prompts share, from a few of each prompt's block hashes.

A block's hash covers all the blocks before it, so two prompts with the same hash at block 40 share
their first 40 blocks. A prompt's *path* is its hashes at fixed depths: every block up to the 20th,
and then each at most a tenth deeper than the last. So a prompt of a million tokens has a path of
under 1 KB, and a shared prefix is known to within a tenth of its length.

Hashes are keyed by tenant and salt, so no prefix spans two of them.
"""

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from warmfleet.core.arrays import Hashes
from warmfleet.wire.timeline import SharedPrefix

MAX_PREFIXES = 8  # The tree also has their ancestors.

_DEPTHS = [1]  # in blocks
while _DEPTHS[-1] < 2**20:
    _DEPTHS.append(_DEPTHS[-1] + max(_DEPTHS[-1] // 10, 1))
_INDICES = np.array(_DEPTHS) - 1
_WORD_BYTES = 8


def path_of(hashes: Hashes) -> bytes:
    """Returns the path of the prompt that has these block hashes."""
    num_words = bisect_right(_DEPTHS, len(hashes))
    path: bytes = hashes[_INDICES[:num_words], 0].tobytes()
    return path


@dataclass(frozen=True, slots=True)
class PromptPath:
    """Holds what the tree needs to know of one request."""

    path: bytes
    tenant: str
    num_cached_tokens: int


@dataclass(slots=True)
class _PrefixNode:
    """Stands for the tokens from `start` to `end`, which all of `prompts` have in common."""

    prompts: Sequence[PromptPath]
    start: int
    end: int
    parent: "_PrefixNode | None"
    children: list["_PrefixNode"] = field(default_factory=list)
    is_shown: bool = False

    @property
    def reusable_tokens(self) -> int:
        """Counts the tokens that a perfect cache would save on this stretch."""
        return (self.end - self.start) * (len(self.prompts) - 1)

    def hit_rate(self) -> float:
        """Returns the share of this stretch that its requests took from the cache."""
        reached = (min(prompt.num_cached_tokens, self.end) for prompt in self.prompts)
        num_hits = sum(max(end - self.start, 0) for end in reached)
        return num_hits / ((self.end - self.start) * len(self.prompts))


def shared_prefixes(prompts: Sequence[PromptPath], block_size: int) -> tuple[SharedPrefix, ...]:
    """Returns the prefixes with the most reusable tokens, and their ancestors, as a tree."""
    # Once sorted, the prompts that share a prefix are next to each other.
    in_order = sorted(prompts, key=lambda prompt: prompt.path)
    roots = _branch(in_order, 0, None, block_size)
    ranked = sorted(_walk(roots), key=lambda node: node.reusable_tokens, reverse=True)
    for best in ranked[:MAX_PREFIXES]:
        node: _PrefixNode | None = best
        while node is not None:
            node.is_shown = True
            node = node.parent
    return tuple(_describe(roots, level=0))


def _branch(
    prompts: Sequence[PromptPath], num_words: int, parent: _PrefixNode | None, block_size: int
) -> list[_PrefixNode]:
    """Returns the subtrees of sorted prompts whose paths agree in their first `num_words`."""
    next_word = slice(num_words * _WORD_BYTES, (num_words + 1) * _WORD_BYTES)
    nodes = []
    for word, members in itertools.groupby(prompts, lambda prompt: prompt.path[next_word]):
        group = list(members)
        if not word or len(group) < 2:
            continue
        # What the first and the last of a sorted group share, all of it shares.
        num_shared = _count_shared_words(group[0].path, group[-1].path)
        start = 0 if parent is None else parent.end
        node = _PrefixNode(group, start, _DEPTHS[num_shared - 1] * block_size, parent)
        node.children = _branch(group, num_shared, node, block_size)
        nodes.append(node)
    return nodes


def _count_shared_words(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    # Read as two numbers, the paths first differ at the highest bit of their XOR.
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (8 * size - difference.bit_length()) // (8 * _WORD_BYTES)


def _walk(nodes: Sequence[_PrefixNode]) -> Iterator[_PrefixNode]:
    for node in nodes:
        yield node
        yield from _walk(node.children)


def _describe(nodes: Sequence[_PrefixNode], level: int) -> Iterator[SharedPrefix]:
    """Yields the nodes that are shown, depth first, with the most valuable subtree first."""

    def worth(node: _PrefixNode) -> int:
        return sum(each.reusable_tokens for each in _walk([node]))

    for node in sorted((node for node in nodes if node.is_shown), key=worth, reverse=True):
        tenant = node.prompts[0].tenant
        yield SharedPrefix(level, tenant, node.end, len(node.prompts), node.hit_rate())
        yield from _describe(node.children, level + 1)
