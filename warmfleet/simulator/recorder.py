"""Writes live traffic as a trace that tells which prefixes are equal, and nothing of their text."""

import logging
import os
from pathlib import Path

import numpy as np
import orjson
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from warmfleet.cache.outlooks import UNFINISHED
from warmfleet.core.arrays import Hashes
from warmfleet.core.errors import ConfigError
from warmfleet.simulator.trace import FORMAT_VERSION, STOPS

logger = logging.getLogger(__name__)

_ID_BITS = 53  # what every JSON reader keeps exact


class TraceWriter:
    """Appends one line for each request, and keeps nothing in memory. For one thread.

    A block's id is its hash encrypted under a key that is never stored, so that nobody can hash a
    guessed prompt and look for it in the file.
    """

    def __init__(self, path: Path, block_size: int) -> None:
        """Raises `ConfigError` if `path` holds something already, or cannot be written."""
        self._path = path
        self._block_size = block_size
        # ECB maps equal hashes to equal ids, which is the one thing that a trace has to tell.
        self._cipher = Cipher(algorithms.AES(os.urandom(32)), modes.ECB()).encryptor()
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise ConfigError(f"Cannot write the trace {path}: {error.strerror}.") from None
        self._size = 0
        if os.fstat(self._file.fileno()).st_size:
            self._file.close()
            raise ConfigError(f"The trace {path} exists; move it away or name another file.")

    def record(
        self,
        arrival_s: float,
        num_prompt_tokens: int,
        num_output_tokens: int,
        hashes: Hashes,
        ending: int = UNFINISHED,
    ) -> None:
        """Notes a request that has ended. Never raises: a disk that fails ends the recording.

        `arrival_s` is on any clock that starts at 0 or later. `hashes` are those of the prompt's
        full blocks (none if the cache was bypassed), and may go on through the output, which lets
        a replay see the next turn of a chat reuse the answer.
        """
        if self._file.closed:
            return
        num_full = num_prompt_tokens // self._block_size
        ids = _as_ids(self._cipher.update(hashes.tobytes()))
        prompt_ids = ids[:num_full]
        num_unnamed = -(-num_prompt_tokens // self._block_size) - len(prompt_ids)
        line = {
            "timestamp": round(arrival_s * 1000, 3),
            "input_length": num_prompt_tokens,
            "output_length": num_output_tokens,
            "hash_ids": prompt_ids + _as_ids(os.urandom(16 * num_unnamed)),
            "output_hash_ids": ids[num_full:],
            "block_size": self._block_size,
            "version": FORMAT_VERSION,
        }
        if ending in STOPS:
            line["stop"] = STOPS[ending]
        self._append(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))

    def close(self) -> None:
        self._file.close()

    def _append(self, line: bytes) -> None:
        try:
            if self._file.write(line) != len(line):
                self._file.truncate(self._size)  # Half a line would make the file unreadable.
                raise OSError("there is no room for another line")
            self._size += len(line)
        except OSError as error:
            logger.error("Stopped recording the trace %s: %s", self._path, error)
            self.close()


def _as_ids(blocks: bytes) -> list[int]:
    ids: list[int] = (np.frombuffer(blocks, np.uint64)[::2] >> np.uint64(64 - _ID_BITS)).tolist()
    return ids
