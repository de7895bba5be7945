"""Starts `warmfleet serve` for a benchmark, the way the tests do."""

import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.checkpoints import write_tiny_llama
from support.grpc_gateway import start_grpc
from support.served import Served, eventually, warmfleet
from support.wired import submission_of, submit_to

__all__ = [
    "Served",
    "eventually",
    "random_tokens",
    "start_grpc",
    "submission_of",
    "submit_to",
    "warmfleet",
    "write_tiny_llama",
]


def random_tokens(count, seed):
    rng = random.Random(str(seed))
    return [rng.randrange(100, 30000) for _ in range(count)]
