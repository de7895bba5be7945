"""Puts an engine together, the same way in the caller's process and in a fleet's worker."""

from warmfleet.core.options import EngineOptions
from warmfleet.models import Checkpoint
from warmfleet.workers.engine.engine import Engine
from warmfleet.workers.engine.grammar import Grammars
from warmfleet.workers.kv.disk import Disk
from warmfleet.workers.kv.tiers import BlockStore
from warmfleet.workers.kv.transfers import BlockMover
from warmfleet.workers.runner.tower import Tower


def assemble_engine(
    store: BlockStore,
    mover: BlockMover,
    options: EngineOptions,
    checkpoint: Checkpoint | None,
    disk: Disk | None,
    tower: Tower | None = None,
) -> Engine:
    """Builds an engine around the store's runner. Without a checkpoint it refuses grammars."""
    runner = store.runner
    grammars = None
    if checkpoint is not None:
        grammars = Grammars(checkpoint.folder, runner.info.vocab_size, checkpoint.eos_token_ids)
    return Engine(
        runner, options, mover, store.num_host_blocks, grammars=grammars, disk=disk, tower=tower
    )
