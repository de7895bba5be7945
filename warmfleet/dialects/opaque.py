"""Packs text into the fields that a client sends back unread: signatures and compaction items.

The text is encoded and not encrypted. It holds only what its caller sent or generated, and any
gateway of any fleet can read it with no shared secret. What comes back is checked like all input.
"""

import base64

_PREFIX = "warmfleet.1."  # The number is the format's version.


def pack_text(text: str) -> str:
    """Returns the opaque form of `text`."""
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_text(packed: object) -> str | None:
    """Returns the text that `pack_text` was given, or None if `packed` is not its work."""
    if not (isinstance(packed, str) and packed.startswith(_PREFIX)):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
