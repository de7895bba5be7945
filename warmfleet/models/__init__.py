"""Finds a model on the hub or in a folder and reads its description, without torch."""

from warmfleet.models.config import ModelConfig
from warmfleet.models.identity import fingerprint
from warmfleet.models.source import Checkpoint, checkpoint_of, fetch_weights, open_checkpoint

__all__ = [
    "Checkpoint",
    "ModelConfig",
    "checkpoint_of",
    "fetch_weights",
    "fingerprint",
    "open_checkpoint",
]
