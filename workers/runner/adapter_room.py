"""Completes what a started worker tells its fleet about the adapters that it can take."""

from dataclasses import replace

from warmfleet.checkpoint.added_tokens import read_added_tokens
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.runner.startup import RankSetup


def with_adapter_limits(info: RunnerInfo, setup: RankSetup, spare_bytes: int) -> RunnerInfo:
    """Adds the memory that adapters' saved tensors may take, and the served tokenizer's tokens.

    No memory is set aside for those tensors, so a fleet without any keeps its whole pool. They get
    `spare_bytes`, which the pool has left on this rank. All ranks must call this.
    """
    if info.adapters is None:
        return info
    checkpoint = setup.checkpoint
    room = replace(
        info.adapters,
        spare_bytes=max(0, min(setup.links.share(spare_bytes))),
        added_tokens=read_added_tokens(checkpoint.name, checkpoint.folder),
    )
    return replace(info, adapters=room)
