"""Compares each fast GPU path with a plain one at start-up, and falls back loudly."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from warmfleet.core.errors import ModelError
from warmfleet.workers.attention.base import AttentionBackend, AttentionShape
from warmfleet.workers.attention.check import TOLERANCES, attention_error
from warmfleet.workers.attention.flash import FlashAttention2, FlashAttention4
from warmfleet.workers.attention.plain import PlainAttention
from warmfleet.workers.parallel.links import Links
from warmfleet.workers.runner.device import Device
from warmfleet.workers.runner.graphs import DecodeGraphs
from warmfleet.workers.runner.probes import probe_step
from warmfleet.workers.runner.startup import Check
from warmfleet.workers.runner.torch_runner import TorchRunner

_log = logging.getLogger(__name__)

# Padding changes which kernels run, so rounding differs. A wrong input gives an error near 1.
GRAPH_TOLERANCE = 0.1


class SelfCheck:
    """All ranks make each choice together: a path is used only if it passes on all of them."""

    def __init__(self, links: Links) -> None:
        self.checks: list[Check] = []
        self._links = links

    def passes(
        self, name: str, measure: Callable[[], float], tolerance: float, fallback: str
    ) -> bool:
        try:
            check = Check.of(name, measure(), tolerance)
        except Exception as error:  # A kernel library can raise anything.
            check = Check(name, False, f"{type(error).__name__}: {error}")
        if failures := self._objections(None if check.passed else check.detail):
            check = Check(name, False, failures[0])
            _log.warning(
                "The start-up check of %s FAILED (%s), so %s.", name, failures[0], fallback
            )
        self.checks.append(check)
        return not failures

    def pick_backend(
        self, shape: AttentionShape, block_size: int | None, device: Device
    ) -> tuple[AttentionBackend, int]:
        """The first back end that takes the shape and is right, and its block size."""
        backends: list[AttentionBackend] = [FlashAttention4(), FlashAttention2(), PlainAttention()]
        for backend in backends:
            shape = replace(shape, block_size=block_size or backend.default_block_size)
            if refusals := self._objections(backend.refusal(shape, device.capability)):
                self.checks.append(Check(backend.name, None, refusals[0]))
                continue
            if backend is backends[-1]:
                _log.warning(
                    "Attention runs in plain torch, which is several times slower (%s). Install "
                    "warmfleet[flash-attn-4] or warmfleet[flash-attn].",
                    "; ".join(f"{check.name}: {check.detail}" for check in self.checks),
                )
            measure = functools.partial(attention_error, backend, shape, device.where)
            if self.passes(backend.name, measure, TOLERANCES[shape.dtype], "it is not used"):
                return backend, shape.block_size
        raise ModelError(
            f"No attention back end is right on {device.name} ({self.checks[-1].detail})."
        )

    def _objections(self, objection: str | None) -> list[str]:
        return [text for text in self._links.share(objection) if text]


def graph_error(runner: TorchRunner, graphs: DecodeGraphs) -> float:
    """Decodes with and without each graph, and compares the last layer's keys and the scores.

    The lengths differ from those at capture and from step to step, as they will in service.
    The runner is left with the graphs.
    """
    info = runner.info
    size, longest = info.spec.block_size, info.spec.max_model_len
    errors = [0.0]
    for count in sorted({max(1, n - 1) for n in graphs.sizes} | set(graphs.sizes[:2])):
        count = min(count, info.num_blocks)
        # Every sequence writes a block of its own, after a first block that they all share.
        shared = int(count < info.num_blocks and longest >= 2 * size)
        tables = np.zeros((count, shared + 1), np.int32)
        tables[:, -1] = shared + np.arange(count)
        lens = shared * size + 1 + (np.arange(count) + count) % min(size, longest)
        plan = probe_step(info, [1] * count, lens.tolist(), tables)
        outcomes = []
        for used in (None, graphs):
            runner.graphs = used
            _fill(runner.pool[:, :, : count + shared])
            result = runner.run(plan)
            slots = runner.pool[-1].flatten(1, 2)[:, plan.kv_slots.tolist()]
            outcomes.append((slots.float().cpu().numpy(), result.logprobs))
        (expected, plain), (written, replayed) = outcomes
        errors.append(relative_error(written, expected))
        if plain and replayed:
            errors.append(relative_error(replayed.top, plain.top))
    return float(np.max(errors))


def _fill(blocks: torch.Tensor) -> None:
    """Made-up keys and values that differ from block to block, and are the same at every call."""
    shape = blocks.shape[3:]
    blocks.copy_(torch.arange(shape.numel(), device=blocks.device).float().sin().view(shape))
    blocks.mul_(torch.arange(blocks.shape[2], device=blocks.device).float().cos().view(-1, 1, 1, 1))


def relative_error(values: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(values - expected) / (np.linalg.norm(expected) + 1e-9))
