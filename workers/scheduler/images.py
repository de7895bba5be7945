"""Has images encoded when a running prompt needs them, and keeps the tower's outputs.

A submission names its images, but has no pixels. Once it is admitted, and all that the tiers have
of it is fetched, the images past its hit are *needed*. For each of those:

    ask the gateway for the file  ->  the tower encodes it, beside the steps  ->  it is ready

Meanwhile the prompt is computed up to that image, and others go on as usual. An output that is no
longer needed is kept while there is room. A hit ends at a block, and so mostly a few tokens before
an image does. So an output's last rows are kept longest: with them, another question about a cached
image needs no tower. A worker that has pulled the blocks asks the same peer for those rows, and
turns to the gateway only if that fails.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warmfleet.core.arrays import Floats
from warmfleet.core.errors import InvalidRequestError
from warmfleet.core.ownership import ForgetOrder
from warmfleet.wire.generation import (
    NO_IMAGE_ROWS,
    Failure,
    ImageFile,
    ImageName,
    ImageSpan,
    ImageWanted,
    Priority,
    RequestKey,
    Submission,
)
from warmfleet.workers.scheduler.admission import Admission
from warmfleet.workers.scheduler.batch_table import BatchTable
from warmfleet.workers.scheduler.image_rows import images_within
from warmfleet.workers.scheduler.ledger import Ledger
from warmfleet.workers.scheduler.requests import Limits, Sequence, State

FILE_PATIENCE_S = 60.0  # for a gateway to send a file
_MAX_UNDER_WAY = 4  # images that have been asked for, and are not yet encoded
_IMAGES_AHEAD = 2  # of one prompt, so that the tower works on the next while one is prefilled
_MAX_KEPT = 4096
_MAX_PULLED_SHARE = 1 / 8  # of the room for outputs, that one call to a peer may bring


class _ImageNeed(NamedTuple):
    """An image that a running sequence has yet to compute, from one of its placeholders on."""

    sequence: Sequence
    image: ImageSpan
    name: ImageName
    num_rows: int  # of the tower's output, counted from its end

    @property
    def submission(self) -> Submission:
        return self.sequence.request.submission


@dataclass(eq=False, slots=True)
class Encoding:
    """An image on its way to the tower, or through it."""

    name: ImageName
    wanted: ImageWanted  # whose file it is
    num_rows: int  # that the tower must give
    deadline_s: float  # for the file
    file: bytes = b""
    peer: str = ""  # the address of a worker that is being asked for the output's last rows
    num_peer_rows: int = 0
    is_wanted: bool = True  # The tower's thread reads this.


class ImagePlanner:
    """Decides which images the tower encodes, keeps their outputs, and says how far prompts can go.

    What is needed is worked out again for each step, from the running sequences. So a preemption, a
    cancellation or an undone step needs no bookkeeping here.
    """

    def __init__(
        self, limits: Limits, table: BatchTable, admission: Admission, ledger: Ledger
    ) -> None:
        assert limits.vision is not None
        self._vision = limits.vision
        self._limits = limits
        self._table = table
        self._admission = admission
        self._ledger = ledger
        # Each is [levels, rows, hidden]. The one that was needed longest ago comes first.
        self._outputs: OrderedDict[ImageName, Floats] = OrderedDict()
        self._num_rows = 0  # of the outputs
        self._to_drop: set[ImageName] = set()  # outputs that stay only while they are needed
        self._under_way: dict[ImageName, Encoding] = {}
        self._to_encode: list[Encoding] = []  # for the engine to take
        self._stalled: set[Sequence] = set()  # whose next token waits for the tower
        self.suspect: Sequence | None = None  # It has to run alone, so its images come first.
        self.num_encoded = 0

    @property
    def deadline_s(self) -> float:
        """When a file that was asked for will be overdue, or infinity."""
        waiting = (each.deadline_s for each in self._under_way.values() if not each.file)
        return min(waiting, default=math.inf)

    # Encoding

    def tend(self, now_s: float) -> None:
        """Asks for the images that are needed, and lets go of others."""
        if not (self._ledger.num_with_images or self._under_way or self._to_drop or self._stalled):
            return
        for encoding in list(self._under_way.values()):
            if not encoding.file and now_s >= encoding.deadline_s:
                problem = "The gateway did not send an image in time."
                self._ledger.fail(Failure(encoding.wanted.key, problem))
        self._wake_stalled()
        needs = self._list_needs()
        for name, encoding in list(self._under_way.items()):
            may_get_file = encoding.file or encoding.wanted.key in self._ledger.requests
            if name not in needs or not may_get_file:
                self._abandon(encoding)
        for name, need in needs.items():
            if self._is_ready(need):
                self._outputs.move_to_end(name)
            elif name not in self._under_way and need.sequence.state is State.RUNNING:
                self._ask_for(need, now_s)
        self._evict(needs)

    def add_file(self, answer: ImageFile) -> None:
        """Takes in a gateway's answer. One that is no longer awaited is ignored."""
        for encoding in self._under_way.values():
            is_awaited = not (encoding.file or encoding.peer)
            if is_awaited and encoding.wanted == ImageWanted(answer.key, answer.index):
                encoding.file = answer.file
                self._to_encode.append(encoding)

    def take_encodings(self) -> list[Encoding]:
        """Returns the images to give to the tower, or to ask their `peer` for."""
        encodings = self._to_encode
        self._to_encode = []
        return encodings

    def end_encoding(self, encoding: Encoding, outcome: Floats | BaseException) -> None:
        """Keeps the output of an image that is still wanted, or fails the requests that need it."""
        del self._under_way[encoding.name]
        if not isinstance(outcome, BaseException) and outcome.shape[1] != encoding.num_rows:
            outcome = InvalidRequestError(
                "image",
                f"has {encoding.num_rows} placeholder tokens, but the model's vision tower makes "
                f"{outcome.shape[1]} embeddings of it",
            )
        if isinstance(outcome, BaseException):
            for key in {need.submission.key for need in self._needs_for(encoding.name)}:
                self._ledger.fail(_failure_of(key, outcome))
            return
        self._keep(encoding.name, outcome)
        self.num_encoded += 1

    def end_pull(self, encoding: Encoding, values: Floats) -> None:
        """Keeps the rows that a peer has sent. If it has sent none, the image is encoded here."""
        encoding.peer = ""
        if values.size:
            del self._under_way[encoding.name]
            rows = values.reshape(self._vision.num_levels, encoding.num_peer_rows, -1)
            self._keep(encoding.name, rows)
        elif encoding.wanted.key in self._ledger.requests:
            self._send_to_tower(encoding)
        else:
            self._abandon(encoding)

    def last_rows(self, name: ImageName, num_rows: int) -> Floats:
        """Returns an output's last rows for a peer, or no values. Any thread may call it."""
        output = self._outputs.get(name)  # An output is replaced, and never written.
        if output is None or output.shape[1] < num_rows:
            return NO_IMAGE_ROWS
        return output[:, -num_rows:]

    def forget(self, order: ForgetOrder) -> int:
        """Drops the outputs of an order's owners, and stops their encodings. Returns the count."""
        for encoding in list(self._under_way.values()):
            if order.covers(encoding.name.owner):
                self._abandon(encoding)
        names = [name for name in self._outputs if order.covers(name.owner)]
        for name in names:
            self._drop(name)
        return len(names)

    # Steps

    def output_of(self, submission: Submission, image: ImageSpan) -> Floats:
        """Returns the output of an image that is ready. It may have only its last rows."""
        return self._outputs[self._name_of(submission, image)]

    def is_stalled(self, sequence: Sequence) -> bool:
        """Returns whether the next token of a running prompt waits for the tower."""
        return not self._count_computable(sequence, 1)

    def fit_chunk(self, sequence: Sequence, count: int, max_count: int) -> int:
        """Moves the end of a chunk of `count` tokens to where the images allow it.

        Tokens that attend to the rest of their image need it in their step. So such a chunk ends
        before the image, or grows to its end if that is within `max_count`, or else is empty. It
        may well begin within one: the blocks before it were computed with all of the same image.
        """
        count = self._count_computable(sequence, count)
        start: int = self._table.num_computed.item(sequence.row)
        images = images_within(sequence.request.submission, start, start + count)
        if not (images and count and self._vision.two_way_layers):
            return count
        max_count = min(max_count, self._count_window_room(sequence.row))
        end = start + min(count, max_count)
        cut = next((image for image in images if image.start < end < image.end), None)
        if cut is None:
            return end - start
        if cut.start > start:
            return cut.start - start
        return cut.end - start if cut.end - start <= max_count else 0

    def _count_window_room(self, row: int) -> int:
        """Returns for how many more tokens of a row its window has blocks, or will find some.

        It takes them for one step at a time, and would cut a chunk that found too few.
        """
        limits = self._limits
        table = self._table
        if not limits.groups.window:
            return limits.max_num_batched_tokens
        num_sealed = table.num_sealed.item(row)
        num_held = len(table.writable(row)) - len(table.full_attention_blocks(row)[num_sealed:])
        num_entries = (num_held + self._admission.num_available_blocks) // limits.groups.tail_width
        return int((num_sealed + num_entries) * limits.block_size - table.num_computed.item(row))

    def _count_computable(self, sequence: Sequence, count: int) -> int:
        """Returns how many of a sequence's next `count` tokens come before an unready image."""
        start = self._table.num_computed.item(sequence.row)
        for need in self._needs_of(sequence, start + count):
            if not self._is_ready(need):
                return max(0, need.image.start - start)
        return count

    def _needs_of(self, sequence: Sequence, end: int) -> Iterator[_ImageNeed]:
        """Yields the images of which a running sequence has placeholders left before `end`."""
        submission = sequence.request.submission
        start = self._table.num_computed.item(sequence.row)
        for image in images_within(submission, start, end):
            name = self._name_of(submission, image)
            yield _ImageNeed(sequence, image, name, self._count_rows(submission, image, start))

    def _name_of(self, submission: Submission, image: ImageSpan) -> ImageName:
        """Returns the name under which this request may find an image's output."""
        prefix = b""
        if not submission.is_private:
            block = image.start // self._limits.block_size
            block_hash = submission.hashes[block : block + 1].tobytes()
            # A last, partial block has no hash. The request's key then keeps the output to itself.
            prefix = block_hash or b"%d" % submission.key
        return ImageName(submission.owner, image.digest, prefix, submission.num_updates)

    def _count_rows(self, submission: Submission, image: ImageSpan, start: int = 0) -> int:
        """Counts an image's placeholders from the position `start` on."""
        tokens = submission.prompt[max(start, image.start) : image.end]
        return int(np.count_nonzero(tokens == self._vision.token_id))

    def _prefilling(self) -> list[Sequence]:
        """Returns the running sequences with images that do not decode yet, the oldest first."""
        rows = self._admission.running_rows()
        rows = rows[self._table.records["is_prefilling"][rows]]
        sequences = (self._admission.running[row] for row in rows.tolist())
        return [each for each in sequences if each.request.submission.images]

    def _all_needs(self) -> Iterator[_ImageNeed]:
        """Yields each sequence's next image, and then each one's image after that."""
        sequences = sorted(self._prefilling(), key=lambda each: each is not self.suspect)
        queues = [self._needs_of(each, len(each.tokens)) for each in sequences]
        for _ in range(_IMAGES_AHEAD):
            for queue in queues:
                if need := next(queue, None):
                    yield need

    def _needs_for(self, name: ImageName) -> list[_ImageNeed]:
        return [need for need in self._all_needs() if need.name == name]

    def _list_needs(self) -> dict[ImageName, _ImageNeed]:
        """Returns the most urgent needs, as far as their outputs fit in memory together."""
        needs: dict[ImageName, _ImageNeed] = {}
        room = self._limits.max_image_rows
        for need in self._all_needs():
            earlier = needs.get(need.name)
            if earlier is None:
                room -= need.image.length
                if room < 0 and needs:
                    break
            if earlier is None or need.num_rows > earlier.num_rows:
                needs[need.name] = need
        return needs

    def _is_ready(self, need: _ImageNeed) -> bool:
        output = self._outputs.get(need.name)
        return output is not None and output.shape[1] >= need.num_rows

    def _ask_for(self, need: _ImageNeed, now_s: float) -> None:
        """Begins to get an image's output, from a peer or else from the tower."""
        submission = need.submission
        if submission.priority is Priority.IDLE:  # The tower could not give way to a real request.
            problem = "is idle, and would have an image encoded"
            self._ledger.fail(Failure(submission.key, problem, invalid_field="priority"))
            return
        if len(self._under_way) == _MAX_UNDER_WAY:
            return
        image = need.image
        wanted = ImageWanted(submission.key, submission.images.index(image))
        num_rows = self._count_rows(submission, image)
        encoding = Encoding(need.name, wanted, num_rows, now_s + FILE_PATIENCE_S, image.file)
        self._under_way[need.name] = encoding
        source = need.sequence.request.hint.source
        is_hit_inside = need.num_rows < num_rows
        is_small = need.num_rows <= self._limits.max_image_rows * _MAX_PULLED_SHARE
        if source is not None and is_hit_inside and is_small:
            encoding.peer = source.address
            encoding.num_peer_rows = need.num_rows
            self._to_encode.append(encoding)
        else:
            self._send_to_tower(encoding)

    def _send_to_tower(self, encoding: Encoding) -> None:
        """Queues an image for the tower, or first asks the gateway for its file."""
        if encoding.file:  # It has not come over the wire: it is a pin, or from this process.
            self._to_encode.append(encoding)
        else:
            self._ledger.want_image(encoding.wanted)

    def _keep(self, name: ImageName, output: Floats) -> None:
        self._drop(name)  # Its last rows may still be there.
        self._outputs[name] = output
        self._num_rows += output.shape[1]
        if not any(need.sequence.request.leaves_blocks for need in self._needs_for(name)):
            self._to_drop.add(name)

    def _abandon(self, encoding: Encoding) -> None:
        encoding.is_wanted = False
        del self._under_way[encoding.name]

    def _evict(self, needs: dict[ImageName, _ImageNeed]) -> None:
        """Cuts spare outputs down to their last rows, and then drops them, until all fit."""
        for name in self._to_drop - needs.keys():
            self._drop(name)
        if self._fits():
            return
        spare = [name for name in self._outputs if name not in needs]
        for name in spare:
            output = self._outputs[name]
            if not self._fits() and output.shape[1] > self._limits.block_size:
                self._outputs[name] = output[:, -self._limits.block_size :].copy()
                self._num_rows += self._limits.block_size - output.shape[1]
        for name in spare:
            if not self._fits():
                self._drop(name)

    def _fits(self) -> bool:
        return self._num_rows <= self._limits.max_image_rows and len(self._outputs) <= _MAX_KEPT

    def _drop(self, name: ImageName) -> None:
        self._to_drop.discard(name)
        if name in self._outputs:
            self._num_rows -= self._outputs.pop(name).shape[1]

    def _wake_stalled(self) -> None:
        """Lets only one of the sequences go on that have waited at the same block.

        The others go back to the queue, where they get that one's blocks as hits.
        """
        stalled = set()
        next_blocks: set[bytes] = set()
        duplicates = []
        for sequence in self._prefilling():
            if self.is_stalled(sequence):
                stalled.add(sequence)
            elif sequence in self._stalled:
                block = self._table.num_sealed.item(sequence.row)
                next_block = self._limits.reusable(sequence)[block : block + 1].tobytes()
                if next_block in next_blocks and not self._table.is_held(sequence.row):
                    duplicates.append(sequence)
                elif next_block and self._table.will_register(sequence.row, block):
                    next_blocks.add(next_block)
        self._stalled = stalled
        for sequence in reversed(duplicates):
            self._admission.start_over(sequence)


def _failure_of(key: RequestKey, error: BaseException) -> Failure:
    if isinstance(error, InvalidRequestError):
        return Failure(key, error.problem, error.field)
    return Failure(key, f"An image could not be encoded: {type(error).__name__}: {error}")
