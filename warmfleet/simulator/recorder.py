"""Writes live traffic as a trace that tells which prefixes are equal, and nothing of their text."""

import logging
import os
import time
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

import numpy as np
import orjson
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from warmfleet.cache.hashing import HASH_BYTES
from warmfleet.cache.reuse_hints import UNFINISHED
from warmfleet.core.arrays import Hashes
from warmfleet.core.errors import ConfigError
from warmfleet.simulator.trace import FORMAT_VERSION, STOPS

logger = logging.getLogger(__name__)

_ID_BITS = 53  # what every JSON reader keeps exact


@dataclass(frozen=True, slots=True)
class Recording:
    """Holds what the processes of one machine share, so that their lines make one trace."""

    key: bytes = field(repr=False)  # With one key, equal blocks get equal ids in every process.
    began_s: float  # on the machine's monotonic clock

    @staticmethod
    def begin(path: Path) -> "Recording":
        """Starts a recording with a new random key.

        Raises `ConfigError` if `path` holds something already, or cannot be written.
        """
        # Opening a named pipe and closing it again would end the program that reads it.
        if not os.path.exists(path) or path.is_file():
            with _open_to_append(path) as file:
                if os.fstat(file.fileno()).st_size:
                    problem = f"The trace {path} exists; move it away or name another file."
                    raise ConfigError(problem)
        return Recording(os.urandom(32), time.monotonic())


class TraceWriter:
    """Appends one line for each request, and keeps nothing in memory. It is not thread-safe.

    A block's id is its hash encrypted under a key that is never stored, so that nobody can hash a
    guessed prompt and look for it in the file. Each line is one write in append mode, so several
    processes can write to one file without a lock.
    """

    def __init__(self, path: Path, block_size: int, recording: Recording | None = None) -> None:
        """Joins `recording`, or begins one. Raises `ConfigError` as `Recording.begin` does."""
        self.recording = recording or Recording.begin(path)
        self._path = path
        self._block_size = block_size
        # ECB maps equal hashes to equal ids, which is the one thing that a trace has to tell.
        self._cipher = Cipher(algorithms.AES(self.recording.key), modes.ECB()).encryptor()
        self._file = _open_to_append(path)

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
        # A partial last block has no hash, nor has any block if the cache was bypassed. Each gets
        # a random id, which matches nothing.
        num_unnamed = -(-num_prompt_tokens // self._block_size) - len(prompt_ids)
        line = {
            "timestamp": round(arrival_s * 1000, 3),
            "input_length": num_prompt_tokens,
            "output_length": num_output_tokens,
            "hash_ids": prompt_ids + _as_ids(os.urandom(HASH_BYTES * num_unnamed)),
            "output_hash_ids": ids[num_full:],
            "block_size": self._block_size,
            "version": FORMAT_VERSION,
        }
        if ending in STOPS:
            line["stop"] = STOPS[ending]
        self._append(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))

    def close(self) -> None:
        """Ends the recording. Later requests are ignored."""
        self._file.close()

    def _append(self, line: bytes) -> None:
        """Writes a whole line, or else logs the failure and ends the recording."""
        try:
            num_written = self._file.write(line)
            if num_written != len(line):
                # Half a line would make the file unreadable. The lines before it stay.
                self._file.truncate(self._file.tell() - num_written)
                raise OSError("there is no room for another line")
        except OSError as error:
            logger.error("Stopped recording the trace %s: %s", self._path, error)
            self.close()


def _open_to_append(path: Path) -> FileIO:
    try:
        return path.open("ab", buffering=0)
    except OSError as error:
        raise ConfigError(f"Cannot write the trace {path}: {error.strerror}.") from None


def _as_ids(blocks: bytes) -> list[int]:
    """Returns an id for each 16 bytes: the top bits of their first word."""
    first_words = np.frombuffer(blocks, np.uint64)[::2]
    ids: list[int] = (first_words >> np.uint64(64 - _ID_BITS)).tolist()
    return ids
