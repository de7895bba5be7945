"""`--record-trace`: a gateway's requests as a trace for `warmfleet simulate`."""

from pathlib import Path

from warmfleet.cache.outlooks import END_TURN, TOOL_USE, UNFINISHED
from warmfleet.core.arrays import Hashes
from warmfleet.frontend.observer import Refusal, RequestRecord
from warmfleet.simulator.recorder import Recording, TraceWriter
from warmfleet.wire.generation import Start


class TraceRecorder:
    """An `Observer` that writes a line for each request that a worker began."""

    def __init__(self, path: Path, block_size: int, recording: Recording | None = None) -> None:
        """Joins `recording`, or begins one. Raises `ConfigError` as `Recording.begin` does."""
        self._writer = TraceWriter(path, block_size, recording)
        self._began_s = self._writer.recording.began_s

    def on_finished(self, record: RequestRecord) -> None:
        if record.report is None:
            return
        self._writer.record(
            max(record.arrived_s - self._began_s, 0.0),
            record.num_prompt_tokens,
            record.num_generated_tokens // record.num_choices,
            record.hashes[:0] if record.report.miss_bypassed else record.hash_with_answer(),
            TOOL_USE if record.has_called else END_TURN if record.has_stopped else UNFINISHED,
        )

    def close(self) -> None:
        self._writer.close()

    def on_refused(self, reason: Refusal) -> None:
        pass

    def on_started(self, start: Start, hashes: Hashes, num_prompt_tokens: int) -> None:
        pass

    def on_first_token(self, ttft_s: float) -> None:
        pass

    def on_token(self, gap_s: float | None) -> None:
        pass
