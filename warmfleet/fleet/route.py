"""Follows one request across its attempts on different workers."""

import dataclasses
import operator
import secrets
from collections.abc import Callable

from warmfleet.wire.backend import Sink
from warmfleet.wire.delivery import Delivery
from warmfleet.wire.generation import (
    Choice,
    End,
    EndReason,
    ImageFile,
    Priority,
    RequestKey,
    Submission,
)
from warmfleet.wire.placement import (
    CacheHint,
    Member,
    PlaceRequest,
    PullSource,
    WorkerId,
)

# A request gets a strike each time it loses its worker, and a token clears them. With so many, it
# may be what kills the workers. Such suspects run one at a time, so that the culprit fails alone.
STRIKES_TO_SUSPECT = 2
MAX_STRIKES = 4
MAX_ATTEMPTS = 64

_PLACE_OF = {field.name: place for place, field in enumerate(dataclasses.fields(Submission))}
_values_of = operator.attrgetter(*_PLACE_OF)


class Route(Delivery):
    """Holds what a request's caller has been sent so far, from which any worker can go on."""

    def __init__(
        self, submission: Submission, sink: Sink, on_cancel: Callable[["Route", int | None], None]
    ) -> None:
        super().__init__(submission, sink, on_cancel)
        self.request_id = submission.request_id
        self.is_idle = submission.priority is Priority.IDLE  # It is tried once, and is no load.
        self.attempt = 0
        self.failed_on: WorkerId | None = None  # avoided, if there is another worker
        self.is_prefill_only = False  # Its present worker gives it one token.
        self.prefilled_on: Member | None = None  # set from that token until it is sent on
        self._submission = submission

    @property
    def is_suspect(self) -> bool:
        """Whether it has lost so many workers in a row that it may be the cause."""
        return self.strikes >= STRIKES_TO_SUSPECT

    def renew_key(self) -> None:
        """Takes a new key, so that a late message about an earlier attempt is ignored."""
        self.key = RequestKey(secrets.randbits(63))

    def note_loss(self) -> bool:
        """Counts a lost attempt, and says whether the request may be tried again."""
        self.strikes += 1
        self.attempt += 1
        return self.strikes < MAX_STRIKES and self.attempt < MAX_ATTEMPTS

    def is_final(self, end: End) -> bool:
        """Says whether a choice has really ended, and not only had its prefill worker's token."""
        if not self.is_prefill_only or end.reason is EndReason.STOP:
            return True
        return len(self.generated[end.choice]) >= self._submission.sampling.max_tokens

    def image_file(self, index: int) -> ImageFile:
        """Returns the file of one of its images, for its present worker."""
        return ImageFile(self.key, index, self._submission.images[index].file)

    def blind_hint(self, member: Member) -> CacheHint:
        """Returns all that is known about the cache without a controller: where it prefilled."""
        if self.prefilled_on is None or self.prefilled_on == member:
            return CacheHint()
        source = PullSource(self.prefilled_on.address, len(self._submission.hashes))
        return CacheHint(source=source)

    def question(self, excluded: tuple[WorkerId, ...]) -> PlaceRequest:
        """Returns what to ask the controller, for the part of the request that is left."""
        submission = self._submission
        num_generated = min(map(len, self.generated.values()))
        return PlaceRequest(
            key=self.key,
            hashes=submission.hashes,
            num_tokens=len(submission.prompt) + num_generated,
            max_tokens=submission.sampling.max_tokens - num_generated,
            num_choices=len(self.generated),
            excluded=excluded,
            adapter=submission.adapter,
            prefilled_on=self.prefilled_on.worker_id if self.prefilled_on else None,
            tenant=submission.owner.tenant,
            weight=submission.share.weight,
            is_batch=submission.priority is Priority.BATCH,
            is_idle=self.is_idle,
            keeps_nothing=submission.keeps_nothing,
        )

    def submission(self, hint: CacheHint) -> Submission:
        """Returns what to send a worker, which goes on from the tokens generated so far."""
        sampling = self._submission.sampling
        if self.started:  # The caller already has the prompt's scores.
            sampling = dataclasses.replace(sampling, prompt_logprobs=None)
        if self.is_prefill_only:
            one_more = max(map(len, self.generated.values())) + 1
            sampling = dataclasses.replace(sampling, max_tokens=min(one_more, sampling.max_tokens))
        first = self._submission
        choices = first.choices
        if self.started or len(self.generated) < len(choices):
            choices = tuple(Choice(i, tuple(tokens)) for i, tokens in self.generated.items())
        # This is `dataclasses.replace`, which takes twice as long on so many fields.
        fields = list(_values_of(first))
        fields[_PLACE_OF["key"]] = self.key
        fields[_PLACE_OF["sampling"]] = sampling
        fields[_PLACE_OF["choices"]] = choices
        fields[_PLACE_OF["attempt"]] = self.attempt
        fields[_PLACE_OF["hint"]] = hint
        return Submission(*fields)
