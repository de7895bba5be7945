"""Computes the prompts that the supervisor wants pinned in a worker's cache."""

import asyncio
import secrets
from dataclasses import replace

from warmfleet.core.errors import UnavailableError
from warmfleet.wire.generation import RequestKey, Submission
from warmfleet.workers.engine.loop import EngineLoop
from warmfleet.workers.runner.base import RunnerInfo
from warmfleet.workers.scheduler.kept import TENANT_SHARE, TOTAL_SHARE
from warmfleet.workers.serving.streams import Stream, Streams

_MAX_ATTEMPTS = 4
_POLL_S = 1.0  # how soon a wait notices that its pin was dropped, or that the worker has stopped


class Pinner:
    """Submits each pin to the engine as a request of the worker's own, and awaits the verdict."""

    def __init__(
        self, engine: EngineLoop, streams: Streams, info: RunnerInfo, stopped: asyncio.Future[None]
    ) -> None:
        self._engine = engine
        self._streams = streams
        self._info = info
        self._stopped = stopped
        self._computing: dict[RequestKey, str] = {}  # the name of the pin that each request is for

    async def pin(self, submission: Submission) -> str | None:
        """Computes a prompt and keeps its blocks. Returns None, or else why they are not kept."""
        for _ in range(_MAX_ATTEMPTS):
            num_resets = self._engine.num_resets
            refusal = await self._try_to_pin(submission)
            # A reset discards the blocks that were computed so far, which is no lack of room.
            if refusal is None or self._engine.num_resets == num_resets:
                return refusal
        raise UnavailableError("The cache was reset each time that the prompt was computed.")

    async def keep_only(self, wanted: set[str]) -> set[str]:
        """Drops all other pins, also those that are being computed. Returns those that it holds."""
        unwanted = [key for key, name in self._computing.items() if name not in wanted]
        for key in unwanted:
            del self._computing[key]
            self._engine.cancel(key)
        return await asyncio.wrap_future(self._engine.call(lambda engine: engine.keep_pins(wanted)))

    async def _try_to_pin(self, submission: Submission) -> str | None:
        if self._is_too_long(submission):
            return self._describe_no_room(submission)
        submission = replace(submission, key=RequestKey(secrets.randbits(63)))
        assert submission.keep is not None
        stream = Stream()
        self._streams.add(submission, stream)
        self._computing[submission.key] = submission.keep.pin
        self._engine.submit(submission)
        try:
            return await self._await_verdict(submission, stream)
        finally:
            self._computing.pop(submission.key, None)
            for key in self._streams.close(stream):
                self._engine.cancel(key)

    async def _await_verdict(self, submission: Submission, stream: Stream) -> str | None:
        """Waits for the request to fail, or to start and say whether its prompt was kept."""
        while submission.key in self._computing and not self._stopped.done():
            for output in await stream.take(_POLL_S):
                if output.failures:
                    return output.failures[0].message
                if output.starts:
                    is_kept = output.starts[0].is_kept
                    return None if is_kept else self._describe_no_room(submission)
        raise UnavailableError("The worker has stopped, or the pin is no longer wanted.")

    def _is_too_long(self, submission: Submission) -> bool:
        """Tells whether its blocks of full attention alone are more than a tenant may pin."""
        if not self._info.spec.groups.has_full:
            return False
        return len(submission.hashes) > self._info.num_blocks * TENANT_SHARE

    def _describe_no_room(self, submission: Submission) -> str:
        num_blocks = self._info.num_blocks
        return (
            f"no worker has room to pin one of {len(submission.prompt)} tokens: of a pool's "
            f"{num_blocks} blocks, a tenant's pins may take {int(num_blocks * TENANT_SHARE)} and "
            f"all pins {int(num_blocks * TOTAL_SHARE)}."
        )
