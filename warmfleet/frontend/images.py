"""Turns a prompt's images into placeholder tokens, and into the spans that name them in its hashes.

The frontend never needs an image's pixels. It decodes a new file once, so that a damaged one is
refused here and reaches no worker, and keeps the picture's size. An image that comes again, as an
agent's screenshots do at every turn, then costs only its digest.

A size is kept under a digest of the whole prompt up to the image's end. So, as in the prefix cache,
a fast answer tells a stranger only that this prefix was sent before, and not who else has the file.
"""

import base64
import binascii
import logging
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np

from warmfleet.api.conversation import Media
from warmfleet.chat.tokenizer import Tokenizer
from warmfleet.core.arrays import Tokens
from warmfleet.core.errors import InvalidRequestError, past_context
from warmfleet.core.memo import Memo
from warmfleet.core.options import PromptOptions
from warmfleet.models import Checkpoint
from warmfleet.models.image_files import decode_image, file_of
from warmfleet.models.images import ImageLayout, ImageProcessor, read_image_processor
from warmfleet.wire.generation import ImageSpan

_SIZE = struct.Struct("<II")  # a picture's width and height
_PAST_ANY_VOCABULARY = 2**30
_URL_SAFE = str.maketrans("-_", "+/")

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LoadedImage:
    """Is an image whose file has been got and checked."""

    file: bytes
    digest: bytes  # of the model's settings for images, and of every byte of the file
    layout: ImageLayout


class ImageLoader:
    """Loads the images of one model's prompts, and places them. Threads may share it."""

    def __init__(
        self,
        processor: ImageProcessor,
        tokenizer: Tokenizer,
        options: PromptOptions,
        max_model_len: int,
    ) -> None:
        self.marker = tokenizer.piece(processor.marker_id)  # what stands for an image in a text
        self.token_ids = frozenset({processor.marker_id, processor.token_id})
        self._processor = processor
        self._tokenizer = tokenizer
        self._max_images = options.max_images
        self._hosts = frozenset(options.allowed_media_domains)
        self._max_model_len = max_model_len

    def load(
        self, field: str, text: str, images: Sequence[Media], memo: Memo
    ) -> tuple[LoadedImage, ...]:
        """Gets and checks the image of each marker in `text`. It may wait for the network."""
        if len(images) > self._max_images:
            problem = (
                f"a prompt may have at most {self._max_images} images (--limit-mm-per-prompt); "
                f"this one has {len(images)}."
            )
            raise InvalidRequestError(field, problem)
        remote = {str(image.source): image.field for image in images if is_remote(image.source)}
        fetched = {}
        if remote:
            from warmfleet.frontend.image_urls import fetch_files  # aiohttp is slow to import.

            fetched = fetch_files(remote, self._hosts)

        loaded = []
        num_tokens = 0
        prefix = sha256()
        for image, before in zip(images, text.split(self.marker), strict=False):
            file = _file_of(image, fetched)
            digest = self._digest_of(file)
            prefix.update(sha256(before.encode()).digest() + digest)
            layout = self._layout_of(image.field, file, prefix.digest(), memo)
            loaded.append(LoadedImage(file, digest, layout))
            # This spares a prompt that is far too long the decoding of its other images.
            num_tokens += layout.num_rows
            if num_tokens > self._max_model_len:
                limit = f"{self._max_model_len} tokens"
                raise past_context(field, limit, f"the images alone have {num_tokens} or more")
        return tuple(loaded)

    def _digest_of(self, file: bytes) -> bytes:
        hashed = sha256(self._processor.digest)
        hashed.update(file)
        return hashed.digest()

    def _layout_of(self, field: str, file: bytes, prefix: bytes, memo: Memo) -> ImageLayout:
        """Decodes a file for its size, unless its owner has sent this prefix before."""
        size = memo.get("image_sizes", prefix)
        if size is None:
            size = _SIZE.pack(*decode_image(field, file).size)
            memo.put("image_sizes", prefix, size)
        width, height = _SIZE.unpack(size)
        layout = self._processor.layout(width, height, self._tokenizer.piece)
        if layout.num_rows == 0:
            raise InvalidRequestError(field, f"an image of {width} by {height} is too thin.")
        return layout

    def expand(self, text: str, images: Sequence[LoadedImage]) -> str:
        """Writes each image's placeholders where `text` has its marker."""
        first, *rest = text.split(self.marker)
        expanded = (image.layout.text + after for image, after in zip(images, rest, strict=True))
        return "".join([first, *expanded])

    def spans(
        self, field: str, tokens: Tokens, images: Sequence[LoadedImage]
    ) -> tuple[ImageSpan, ...]:
        """Finds the images among the tokens of a text that `expand` has written."""
        positions = np.flatnonzero(tokens == self._processor.token_id)
        if len(positions) != sum(image.layout.num_rows for image in images):
            raise InvalidRequestError(field, "has placeholder tokens that belong to no image.")
        spans = []
        for image in images:
            own, positions = np.split(positions, [image.layout.num_rows])
            start = int(own[0])
            length = int(own[-1]) + 1 - start
            spans.append(ImageSpan(start, length, image.digest, image.layout.grid, image.file))
        return tuple(spans)


def image_loader(
    checkpoint: Checkpoint, tokenizer: Tokenizer, options: PromptOptions, max_model_len: int
) -> ImageLoader | None:
    """Returns a model's loader, or None if the model is to read only text."""
    processor = read_image_processor(checkpoint) if options.max_images else None
    if processor is None:
        return None
    if not tokenizer.added_tokens.keys() >= {processor.marker_id, processor.token_id}:
        _log.warning("%s reads only text: its tokenizer lacks the image tokens.", checkpoint.name)
        return None
    return ImageLoader(processor, tokenizer, options, max_model_len)


def is_remote(source: object) -> bool:
    """Says whether an image's source is a URL that does not hold its file itself."""
    return isinstance(source, str) and source[:5].lower() != "data:"


def _file_of(image: Media, fetched: Mapping[str, bytes]) -> bytes:
    source = image.source
    if not isinstance(source, str):
        return file_of(image.field, source)
    return fetched[source] if is_remote(source) else _read_data_url(image.field, source)


def _read_data_url(field: str, url: str) -> bytes:
    """Returns the file in a `data:` URL. Its stated type is ignored, since it is often wrong."""
    head, _, data = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise InvalidRequestError(field, "a data URL must begin like data:image/png;base64,")
    try:
        try:
            return base64.b64decode(data, validate=True)
        except binascii.Error:
            # People also send it in lines, with no padding, or in the alphabet for URLs.
            return base64.b64decode(data.translate(_URL_SAFE) + "==")
    except ValueError:
        raise InvalidRequestError(field, "its data is not valid base64.") from None


def spans_from(start: int, spans: Sequence[ImageSpan]) -> tuple[ImageSpan, ...]:
    """Returns the spans of a prompt whose tokens before `start` are cut off."""
    if any(span.start < start < span.end for span in spans):
        raise InvalidRequestError("truncate_prompt_tokens", "would cut an image in two.")
    return tuple(replace(span, start=span.start - start) for span in spans if span.start >= start)


def with_images_told_apart(tokens: Tokens, spans: Sequence[ImageSpan]) -> Tokens:
    """Replaces each image's tokens with numbers that follow from its digest.

    All images of one size have the same placeholders. Whoever compares prompts by their tokens
    needs this to see that two of them differ.
    """
    told_apart = tokens.copy()
    for span in spans:
        numbers = np.random.default_rng(int.from_bytes(span.digest))
        told_apart[span.start : span.end] = numbers.integers(
            _PAST_ANY_VOCABULARY, 2**31, span.length
        )
    return told_apart
