"""Decides how many KV blocks fit beside the weights."""

from dataclasses import dataclass

from warmfleet.core.errors import ModelError
from warmfleet.core.spec import FULL_ONLY, CacheGroups
from warmfleet.workers.runner.machine import HostMemory, host_memory

CPU_POOL_SHARE = 0.25  # of what is left for this rank: a CPU machine usually has other work too
MAX_CPU_POOL_TOKENS = 1 << 20
MIN_POOL_TOKENS = 512


def size_text(num_bytes: float) -> str:
    """Writes a number of bytes for people, in MiB or GiB."""
    if abs(num_bytes) < 1 << 30:
        return f"{num_bytes / (1 << 20):,.0f} MiB"
    return f"{num_bytes / (1 << 30):,.1f} GiB"


@dataclass(frozen=True, slots=True)
class MemoryNeeds:
    """What one rank takes from the memory that its pool lives in."""

    weight_bytes: int
    working_bytes: int
    host_cache_bytes: int
    block_bytes: int
    block_size: int
    max_model_len: int
    num_blocks: int | None  # as the user set it
    groups: CacheGroups = FULL_ONLY
    adapter_bytes: int = 0
    tower_bytes: int = 0  # of a vision tower

    @property
    def fixed_bytes(self) -> int:
        """All that the rank takes beside its pool."""
        of_model = self.weight_bytes + self.adapter_bytes + self.tower_bytes
        return of_model + self.working_bytes + self.host_cache_bytes

    @property
    def least_blocks(self) -> int:
        """The smallest pool that the rank will start with."""
        return self.num_blocks or self.blocks_for(min(self.max_model_len, MIN_POOL_TOKENS))

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + self.least_blocks * self.block_bytes

    def blocks_for(self, num_tokens: int) -> int:
        """Returns the size of a pool in which one sequence can reach `num_tokens`."""
        # The engine keeps one block for itself.
        return self.groups.blocks_to_run(num_tokens, self.block_size) + 1

    def spare_bytes(self, available: int, num_blocks: int) -> int:
        """Returns what is left of a rank's memory beside a pool of so many blocks."""
        return available - self.fixed_bytes - num_blocks * self.block_bytes

    def require(self, available: int, where: str, num_ranks: int = 1) -> None:
        """Raises `ModelError`, with a list of what takes the memory, unless the ranks fit.

        `where` is the part of the message that leads up to the `available` bytes.
        """
        if num_ranks * self.least_bytes <= available:
            return
        pool_name = "--num-blocks" if self.num_blocks else "the smallest pool"
        parts = {
            "weights": self.weight_bytes,
            "--max-loras of --max-lora-rank": self.adapter_bytes,
            "the vision tower (unless --limit-mm-per-prompt has no images)": self.tower_bytes,
            "working memory": self.working_bytes,
            "--host-cache-gb": self.host_cache_bytes,
            pool_name: self.least_blocks * self.block_bytes,
        }
        listed = ", ".join(f"{size_text(size)} for {name}" for name, size in parts.items() if size)
        who = "a worker needs" if num_ranks == 1 else f"each of {num_ranks} worker ranks needs"
        raise ModelError(
            f"Too little memory: {who} {size_text(self.least_bytes)} ({listed}), "
            f"but {where} {size_text(max(0, available))}."
        )


def cpu_blocks(needs: MemoryNeeds, memory: HostMemory, num_processes: int) -> int:
    """Sizes the pool of one of `num_processes` CPU ranks on a machine.

    It takes a modest share of the free memory, and more only if one whole context needs it.
    """
    # The others may or may not have loaded yet, so all of them are held against the total, and
    # only this one against what is available.
    needs.require(memory.available, "this machine has available only")
    needs.require(memory.total, "this machine has in all only", num_processes)
    if needs.num_blocks:
        return needs.num_blocks
    room = (memory.available // num_processes - needs.fixed_bytes) // needs.block_bytes
    modest = min(int(room * CPU_POOL_SHARE), MAX_CPU_POOL_TOKENS // needs.block_size)
    one_context = min(needs.blocks_for(needs.max_model_len), room * 3 // 4)
    return max(modest, one_context, needs.least_blocks)


def cpu_adapter_bytes(needs: MemoryNeeds, available: int, num_blocks: int) -> int:
    """Returns the memory that adapters' saved tensors may take in a CPU rank's LoRA slots.

    That is half of what is spare, since the same memory also holds the adapters as they were read.
    """
    return needs.spare_bytes(available, num_blocks) // 2


def gpu_blocks(needs: MemoryNeeds, budget: int) -> int:
    """Sizes a GPU's pool, which takes all that is left of the `budget` in bytes."""
    needs.require(budget, "--gpu-memory-utilization and other users of the GPU leave only")
    return needs.num_blocks or (budget - needs.fixed_bytes) // needs.block_bytes


def check_room_to_stage(num_bytes: int) -> None:
    """Raises `ModelError` unless host memory can hold new weights beside the served ones."""
    available = host_memory().available
    if num_bytes > available:
        raise ModelError(
            f"Too little memory: new weights take {size_text(num_bytes)} beside the served ones, "
            f"but a worker's machine has {size_text(available)} available."
        )
