"""Starts a worker as `serve` would, and finds out whether it computes the right thing."""

import contextlib
import itertools
import logging
import multiprocessing
import secrets
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import ModelError, WarmfleetError
from warmfleet.core.options import EngineOptions
from warmfleet.models import checkpoint_of
from warmfleet.models.weights import Weights
from warmfleet.workers.gpu.driver import count_gpus
from warmfleet.workers.parallel.links import RankGroup, listen
from warmfleet.workers.runner.base import Runner, RunnerInfo, run_step
from warmfleet.workers.runner.machine import MachineShare, host_memory
from warmfleet.workers.runner.memory import size_text
from warmfleet.workers.runner.plan import ScoringPlan
from warmfleet.workers.runner.probes import at_top_of_pool, probe_step
from warmfleet.workers.runner.ranks import Follower, Leader
from warmfleet.workers.runner.startup import Check, Deviation, Started
from warmfleet.workers.start.build import build_runner, check_model, start_runner
from warmfleet.workers.torch.streamed_reference import reference_bytes, reference_logprobs

_log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_NAME = "whole model"
_LENGTH = 88  # tokens: a prefill, a second chunk, and some that are decoded
_CHUNK_TOKENS = 9
_DECODED_TOKENS = 7
_NUM_TOP = 20
# An error is in standard deviations of the reference's logits. Unrelated results give 2 to 4.
# Rounding gave at most 0.08 in bfloat16, on real models and on an 8B with random weights. With
# activations in FP8 its median was 0.08 on a real one, and 0.64 on that 8B.
_LIMITS = {"float32": 0.002, "float16": 0.05, "bfloat16": 0.25, "fp8": 0.8}


def diagnose(options: EngineOptions) -> Started:
    """Runs the start-up checks, and compares the whole model with plain torch on the CPU."""
    checkpoint = checkpoint_of(options)
    check_model(options, checkpoint)
    with _worker(options.model_copy(update={"revision": checkpoint.revision})) as started:
        if checkpoint.config.is_traced:  # Its start has compared it with transformers.
            return started
        if checkpoint.pooling is not None:  # It has no log-probabilities to compare.
            return started
        weights = Weights(checkpoint)
        rounds_to_fp8 = weights.is_fp8 and count_gpus(options.device) > 0
        check = _compare(started.runner, weights, rounds_to_fp8)
    return replace(started, checks=(*started.checks, check))


def _compare(runner: Runner, weights: Weights, rounds_to_fp8: bool) -> Check:
    """Compares a runner's log-probabilities with the reference's, token id by token id."""
    info = runner.info
    needed = reference_bytes(weights)
    if needed > host_memory().available:
        return Check(_NAME, None, f"its reference needs {size_text(needed)} of free memory")
    length = _longest_probe(info)
    if length < 1:
        return Check(_NAME, None, "the pool is too small")
    errors = _errors(runner, reference_logprobs(weights, info, length))

    dtype, _, pool_dtype = info.spec.kv_dtype.partition("+")
    precision = "fp8" if rounds_to_fp8 or pool_dtype else dtype
    limit = _LIMITS[precision]
    # Coarse rounding, or a router that it tips to another expert, can move one token a long way.
    has_experts = any(layer.experts for layer in weights.config.layers)
    has_outliers = precision == "fp8" or (has_experts and precision != "float32")
    summary = np.median if has_outliers else np.max
    deviations = (
        Deviation(float(summary(errors[part.start : part.stop])), limit, name)
        for name, part in _parts(length).items()
        if part
    )
    return Check.of(_NAME, Deviation.worst(deviations))


def _longest_probe(info: RunnerInfo) -> int:
    """Returns how many tokens the probe can have. It frees no block of a window."""
    groups = info.spec.groups
    if groups.is_recurrent:
        num_blocks = info.num_blocks - groups.tail_width
    else:
        num_blocks = info.num_blocks // (1 + groups.tail_width)
    return min(_LENGTH, info.spec.max_model_len, num_blocks * info.spec.block_size)


def _parts(length: int) -> dict[str, range]:
    """Returns the positions that take each of a runner's paths."""
    first_decoded = max(1, length - _DECODED_TOKENS)
    first_of_chunk = max(1, first_decoded - _CHUNK_TOKENS)
    return {
        "prefill": range(first_of_chunk),
        "a chunk after cached tokens": range(first_of_chunk, first_decoded),
        "decoding": range(first_decoded, length),
    }


def _errors(runner: Runner, expected: Floats) -> Floats:
    """Runs the probe in the pool's last blocks, and returns the error at each position.

    It covers the runner's best tokens, the reference's best, and the token that was sampled.
    """
    info = runner.info
    length = len(expected)
    prefill, chunk, decoding = _parts(length).values()
    budget = info.max_num_batched_tokens
    starts = [*prefill[::budget], *chunk[::budget], *decoding]
    # The blocks are in falling order, so that a kernel that ignored the table would be caught.
    table = np.arange(-(-length // info.spec.block_size), dtype=np.int32)[None, ::-1].copy()
    groups = info.spec.groups
    num_used = table.size + groups.tail_width * (table.size if groups.window else 1)

    errors = np.empty(length, np.float32)
    for start, end in itertools.pairwise([*starts, length]):
        theirs = expected[start:end]  # [tokens, vocabulary]
        plan = probe_step(info, [end - start], [end], table, num_used)
        rows = np.arange(end - start, dtype=np.int32)
        scoring = ScoringPlan(rows, theirs.argmax(1).astype(np.int32), _NUM_TOP)
        result = run_step(runner, replace(at_top_of_pool(plan, info, num_used), scoring=scoring))
        assert result.scores is not None
        of_ours = result.scores.top - np.take_along_axis(theirs, result.scores.top_ids, 1)
        of_theirs = result.scores.chosen - theirs.max(1)
        errors[start:end] = np.sqrt(np.square(np.c_[of_ours, of_theirs]).mean(1))
        # Two tokens can change places if each is off by half of what lies between them.
        shortfall = theirs[-1].max() - theirs[-1, result.token_ids[0]]
        errors[end - 1] = np.maximum(errors[end - 1], shortfall / 2)
    relative: Floats = errors / expected.std(1)
    return relative


@contextlib.contextmanager
def _worker(options: EngineOptions) -> Iterator[Started]:
    """Starts a worker with rank 0 in this process, and each other rank in one of its own."""
    size = options.tensor_parallel_size
    if size == 1:
        yield start_runner(options, MachineShare(), None)
        return
    num_gpus = count_gpus(options.device)
    if 0 < num_gpus < size:
        raise ModelError(f"{size} ranks need {size} GPUs, but this machine has {num_gpus}.")
    with listen(_LOOPBACK, 0) as probe:
        group = RankGroup(0, size, _LOOPBACK, probe.getsockname()[1], secret=secrets.token_hex())
    with contextlib.ExitStack() as stack:
        for rank in range(1, size):
            process = multiprocessing.get_context("spawn").Process(
                target=_follow, args=(options, replace(group, rank=rank))
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        started = start_runner(options, MachineShare(size), group)
        assert isinstance(started.runner, Leader)
        stack.callback(started.runner.close)
        yield started


def _follow(options: EngineOptions, group: RankGroup) -> None:
    """Is the process of a rank other than 0."""
    try:
        runner = build_runner(options, MachineShare(group.size), group)
        assert isinstance(runner, Follower)
        runner.follow()
    except WarmfleetError as error:
        _log.error("Rank %d: %s", group.rank, error)
