"""Lets one `vllm serve` race at several sizes of cache. Only vLLM's Python imports this.

On a CPU, vLLM compiles the model at every start, which takes minutes. So it starts once with the
largest pool, and each reset of its cache takes some blocks out of use. Nothing else is changed.
"""

import os
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler


class ResizableScheduler(Scheduler):
    """Has as many blocks, after a reset, as the file that `RACE_NUM_BLOCKS_FILE` names says."""

    _withheld = ()

    def reset_prefix_cache(self, *arguments, **keywords):
        pool = self.kv_cache_manager.block_pool
        pool.free_blocks(self._withheld)
        self._withheld = ()
        if not super().reset_prefix_cache(*arguments, **keywords):
            return False
        num_blocks = int(Path(os.environ["RACE_NUM_BLOCKS_FILE"]).read_text())
        self._withheld = pool.get_new_blocks(pool.get_num_free_blocks() - num_blocks)
        assert pool.get_num_free_blocks() == num_blocks
        return True
