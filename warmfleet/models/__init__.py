"""Finds a model on the hub or in a folder, and says what it computes, for any device.

- `source`, `checkpoint`, `hub`, `files`: where a model's files are.
- `registry`, `family`, `families/`, `traced`: from its config.json to a `ModelConfig`.
- `builder`: the operations that a family is written in. `layout`: its cache groups.
- `weights`, `quantized`, `matrix`, `tensors`, `shard`: its tensors, as one rank needs them.
- `identity`, `loading`: the digests that name it. `lora*`: adapters.

Only `traced` imports torch.
"""

from warmfleet.models.checkpoint import Checkpoint, fetch_weights
from warmfleet.models.config import ModelConfig
from warmfleet.models.identity import fingerprint
from warmfleet.models.source import checkpoint_of, open_checkpoint

__all__ = [
    "Checkpoint",
    "ModelConfig",
    "checkpoint_of",
    "fetch_weights",
    "fingerprint",
    "open_checkpoint",
]
