"""Decides which head a model drafts with, from the options and from what its checkpoint has."""

import logging
from typing import Any

from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.core.options import EngineOptions
from warmfleet.models.checkpoint import Checkpoint
from warmfleet.models.heads import eagle, mtp
from warmfleet.models.heads.base import HeadBuilder, PlannedHead, PredictionHead
from warmfleet.models.heads.weights import HeadWeights
from warmfleet.models.layout import block_layout
from warmfleet.models.shard import Shard

_log = logging.getLogger(__name__)


def head_of(options: EngineOptions, checkpoint: Checkpoint) -> PredictionHead | None:
    """Returns the head that the options ask for, or else the checkpoint's own if it has one."""
    asked = options.speculative_config
    if not _may_use_head(options, checkpoint):
        return None
    shard = Shard(0, options.tensor_parallel_size)
    if asked is None:
        return _default_head(checkpoint, shard)
    if asked.kind == "eagle3":
        return _checked(eagle.open_eagle_head(options, checkpoint.config), checkpoint, shard)
    if head := mtp.find_mtp_head(checkpoint):
        return _checked(head, checkpoint, shard)
    reason = mtp.why_no_mtp_head(checkpoint)
    missing = mtp.missing_mtp_head(checkpoint)
    if missing is None or not asked.allow_missing_head:
        raise ConfigError(f"Option speculative_config asks for MTP, but {reason}.")
    _log.warning("This worker drafts without a head, since %s.", reason)
    return missing


def planned_head(options: EngineOptions, checkpoint: Checkpoint) -> PlannedHead | None:
    """Describes the head that a worker would load, without downloading any weights."""
    if not _may_use_head(options, checkpoint):
        return None
    if options.speculative_config and options.speculative_config.kind == "eagle3":
        return eagle.planned_eagle_head(options, checkpoint.config)
    return mtp.planned_mtp_head(checkpoint)


def _may_use_head(options: EngineOptions, checkpoint: Checkpoint) -> bool:
    asked = options.speculative_config
    if options.speculation == "off" or (asked and asked.kind == "ngram"):
        return False
    return checkpoint.pooling is None


def _default_head(checkpoint: Checkpoint, shard: Shard) -> PredictionHead | None:
    """Returns the model's MTP head if it can run. Nobody asked for it, so nothing is refused."""
    try:
        if head := mtp.find_mtp_head(checkpoint):
            return _checked(head, checkpoint, shard)
    except ModelError as error:
        _log.warning("The model's prediction head is not used. %s", error)
        return None
    if mtp.names_mtp_head(checkpoint):
        reason = mtp.why_no_mtp_head(checkpoint)
        _log.warning("The model's prediction head is not used: %s.", reason)
    return None


class _DryRun(HeadBuilder[Any]):
    """Builds nothing, so that a family only reads its weights, and refuses what is amiss."""


_DryRun.__abstractmethods__ = frozenset()  # Each of those has no body, and so does nothing.


def _checked(head: PredictionHead, model: Checkpoint, shard: Shard) -> PredictionHead:
    """Raises `ModelError` unless the head can run beside the model, and has all its weights."""
    # A head's layer borrows the block tables of one of the model's cache groups. One with a window
    # is an MTP head, whose model has that window too.
    needs_full = block_layout(head.checkpoint.config, 16, 2).groups.has_full
    has_full = block_layout(model.config, 16, 2).groups.has_full
    if model.config.is_traced or (needs_full and not has_full):
        raise ModelError(
            f"This prediction head needs a native family with a layer of full attention, which "
            f"{model.name} does not have."
        )
    weights = HeadWeights(head, shard)
    weights.parts()
    weights.build(_DryRun())  # type: ignore[abstract]
    return head
