"""Puts images into a step's plan: their embeddings, and the positions that they bring about."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from warmfleet.core.arrays import Floats, Ints
from warmfleet.models.vision import Vision
from warmfleet.wire.generation import ImageSpan, Submission
from warmfleet.workers.runner.plan import ImageRows, StepPlan


def images_within(submission: Submission, start: int, end: int) -> tuple[ImageSpan, ...]:
    """Returns the images that have a token from `start` up to `end`."""
    images = submission.images
    if not images or images[-1].end <= start:
        return ()
    first = bisect.bisect_right(images, start, key=lambda image: image.end)
    return images[first : bisect.bisect_left(images, end, key=lambda image: image.start)]


def with_images(
    plan: StepPlan,
    submissions: Sequence[Submission],
    vision: Vision,
    output_of: Callable[[Submission, ImageSpan], Floats],
) -> StepPlan:
    """Returns the plan with all that images add to it. Each sequence has one of `submissions`."""
    if vision.pair_axes and any(submission.images for submission in submissions):
        plan = replace(plan, rotary_positions=_rotary_positions(plan, submissions))
    rows = []
    embeddings = []
    last_seen = plan.positions.copy() if vision.two_way_layers else None
    for submission, (start, end, offset) in zip(submissions, _chunks_of(plan), strict=True):
        for image in images_within(submission, start, end):
            first = max(start, image.start)
            left = first + np.flatnonzero(submission.prompt[first : image.end] == vision.token_id)
            rows.append(left[left < end] + offset)
            # An output may have only its last rows, so they are counted from its end.
            output = output_of(submission, image)[:, -len(left) :]
            embeddings.append(output[:, : len(rows[-1])])
            if last_seen is not None:
                assert image.end <= end, "A chunk has cut an image."
                last_seen[rows[-1]] = image.end - 1
    if not any(map(len, rows)):
        return plan
    images = ImageRows(np.concatenate(rows, dtype=np.int32), np.concatenate(embeddings, axis=1))
    plan.token_ids[images.rows] = vision.input_token_id
    return replace(plan, images=images, last_seen=last_seen)


def _chunks_of(plan: StepPlan) -> list[list[int]]:
    """Lists each sequence's first position, its end, and its offset from positions to rows."""
    starts = plan.context_lens - np.diff(plan.query_starts)
    offsets = plan.query_starts[:-1] - starts
    chunks: list[list[int]] = np.stack([starts, plan.context_lens, offsets], axis=1).tolist()
    return chunks


def _rotary_positions(plan: StepPlan, submissions: Sequence[Submission]) -> Ints:
    """Returns the time, the row and the column of each of a step's tokens: [3, tokens].

    An image's placeholders have one time, and count rows and columns from it. Text goes on after
    the largest of those. With one token before and after an image of 2 rows and 3 columns:

        time     0   1 1 1 1 1 1   4
        row      0   1 1 1 2 2 2   4
        column   0   1 2 3 1 2 3   4

    They follow from the submission alone, so they are the same after a hit or a failover.
    """
    positions = np.tile(plan.positions, (3, 1))
    for submission, (start, end, offset) in zip(submissions, _chunks_of(plan), strict=True):
        # An image of so many tokens takes fewer positions, and all after it move up by the rest.
        num_saved = 0
        for image in submission.images:
            if image.start >= end:
                break
            if image.end > start:
                inside = np.arange(max(start, image.start), min(end, image.end))
                rows, columns = np.divmod(inside - image.start, image.grid[1])
                in_grid = np.stack([np.zeros_like(rows), rows, columns])
                positions[:, inside + offset] = image.start - num_saved + in_grid
            num_saved += image.length - max(image.grid)
            after = slice(max(start, image.end) + offset, end + offset)
            positions[:, after] = plan.positions[after] - num_saved
    return positions
