"""One request's progress across attempts: what it has been sent, and whether to try again."""

import dataclasses
import secrets
from collections.abc import Callable

from warmfleet.messages.backend import Sink
from warmfleet.messages.delivery import Delivery
from warmfleet.messages.generation import Choice, End, EndReason, RequestKey, Submission
from warmfleet.messages.placement import CacheHint, Member, PlaceRequest, PullSource, WorkerSlot

# A request that loses its worker this often with no token in between may be the cause. Such
# suspects run one at a time, so that the one at fault fails alone.
STRIKES_TO_SUSPECT = 2
MAX_STRIKES = 4
MAX_ATTEMPTS = 64


class Route(Delivery):
    def __init__(
        self, submission: Submission, sink: Sink, on_cancel: Callable[["Route", int | None], None]
    ) -> None:
        super().__init__(submission, sink, on_cancel)
        self.request_id = submission.request_id
        self.attempt = 0
        self.failed_on: WorkerSlot | None = None  # avoided, if there is another
        self.is_prefill_only = False  # Its present worker gives it one token.
        self.prefilled_on: Member | None = None  # from that token until it is sent on
        self._submission = submission

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= STRIKES_TO_SUSPECT

    def renew_key(self) -> None:
        """So that nothing said about an earlier try is taken for the next."""
        self.key = RequestKey(secrets.randbits(63))

    def note_loss(self) -> bool:
        """Returns whether the request may be tried again."""
        self.strikes += 1
        self.attempt += 1
        return self.strikes < MAX_STRIKES and self.attempt < MAX_ATTEMPTS

    def is_final(self, end: End) -> bool:
        if not self.is_prefill_only or end.reason is EndReason.STOP:
            return True
        return len(self.generated[end.choice]) >= self._submission.sampling.max_tokens

    def blind_hint(self, member: Member) -> CacheHint:
        """All that is known of the cache without a controller."""
        if self.prefilled_on is None or self.prefilled_on == member:
            return CacheHint()
        return CacheHint(source=PullSource(self.prefilled_on.address, len(self._submission.hashes)))

    def question(self, excluded: tuple[WorkerSlot, ...]) -> PlaceRequest:
        submission = self._submission
        done = min(map(len, self.generated.values()))
        bypasses = submission.sampling.prompt_logprobs is not None and not self.started
        return PlaceRequest(
            key=self.key,
            hashes=submission.hashes[:0] if bypasses else submission.hashes,
            num_tokens=len(submission.prompt) + done,
            max_tokens=submission.sampling.max_tokens - done,
            num_choices=len(self.generated),
            excluded=excluded,
            adapter=submission.adapter,
            prefilled_on=self.prefilled_on.slot if self.prefilled_on else None,
        )

    def submission(self, hint: CacheHint) -> Submission:
        sampling = self._submission.sampling
        if self.started:
            sampling = dataclasses.replace(sampling, prompt_logprobs=None)
        if self.is_prefill_only:
            one_more = max(map(len, self.generated.values())) + 1
            sampling = dataclasses.replace(sampling, max_tokens=min(one_more, sampling.max_tokens))
        return dataclasses.replace(
            self._submission,
            key=self.key,
            sampling=sampling,
            choices=tuple(Choice(i, tuple(tokens)) for i, tokens in self.generated.items()),
            attempt=self.attempt,
            hint=hint,
        )
