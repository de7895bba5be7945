"""Names the types of the NumPy arrays that cross module boundaries. All are C-contiguous."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Bools: TypeAlias = NDArray[np.bool_]
Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int32]
Longs: TypeAlias = NDArray[np.int64]
Words: TypeAlias = NDArray[np.uint64]

Tokens: TypeAlias = NDArray[np.int32]  # [tokens]: ids in the vocabulary
BlockIds: TypeAlias = NDArray[np.int32]  # [blocks]: indices into a pool
Hashes: TypeAlias = NDArray[np.uint64]  # [blocks, 2]: 128 bits for each block
