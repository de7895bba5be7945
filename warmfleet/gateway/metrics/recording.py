"""Records a gateway's requests as a trace for `warmfleet simulate`, under `--record-trace`."""

from pathlib import Path

from warmfleet.cache.reuse_hints import END_TURN, TOOL_USE, UNFINISHED
from warmfleet.frontend.observer import EndObserver, RequestRecord
from warmfleet.simulator.recorder import Recording, TraceWriter


class TraceRecorder(EndObserver):
    """Writes a line for each request that a worker began, unless it is to leave nothing."""

    def __init__(self, path: Path, block_size: int, recording: Recording | None = None) -> None:
        """Joins `recording`, or begins one. Raises `ConfigError` as `Recording.begin` does."""
        self._writer = TraceWriter(path, block_size, recording)
        self._began_s = self._writer.recording.began_s

    def on_finished(self, record: RequestRecord) -> None:
        """Writes the request's line."""
        if record.report is None or record.keeps_nothing:
            return
        # A request that bypassed the cache shares no block with any other.
        hashes = record.hashes[:0] if record.report.miss_bypassed else record.hash_with_answer()
        if record.has_called:
            ending = TOOL_USE
        elif record.has_stopped:
            ending = END_TURN
        else:
            ending = UNFINISHED
        arrived_s = max(record.arrived_s - self._began_s, 0.0)
        num_output_tokens = record.num_generated_tokens // record.num_choices
        self._writer.record(arrived_s, record.num_prompt_tokens, num_output_tokens, hashes, ending)

    def close(self) -> None:
        """Closes the trace's file."""
        self._writer.close()
