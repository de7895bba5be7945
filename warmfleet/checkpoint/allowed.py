"""What a caller over the network may have a running fleet load: an adapter, or new weights."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from warmfleet.core.errors import AuthenticationError, InvalidRequestError

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_MAX_PATH_CHARS = 4096


def allowed_source(field: str, source: str, folders: Sequence[Path], *, is_admin: bool) -> str:
    """The name on the hub, or the real path, to load for the request's `field`.

    `is_admin` says that the caller showed the admin key, so it is false where there is none.
    `folders` are those of `--allowed-model-dirs`. Whatever is returned, only safetensors are read.
    """
    if not is_admin:
        raise AuthenticationError(
            "Loading into a running fleet over the network needs the key of --admin-key."
        )
    if not source or len(source) > _MAX_PATH_CHARS or not source.isprintable():
        raise InvalidRequestError(field, "must be a name on the hub, or the path of a folder.")
    # The readers take a name for a folder if there is one, so that is what counts here too.
    if _HUB_NAME.fullmatch(source) and not os.path.lexists(source):
        return source
    path = _real(source)
    if not any(path.is_relative_to(_real(folder)) for folder in folders):
        raise InvalidRequestError(
            field, "is neither a name on the hub nor inside a folder of --allowed-model-dirs."
        )
    if os.path.isdir(path) and not any(path.glob("*.safetensors")):
        raise InvalidRequestError(field, "has no safetensors file, and no other kind is read.")
    return str(path)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
