"""How the readers of a config.json refuse one of its keys."""

from collections.abc import Mapping
from typing import Any

Json = Mapping[str, Any]


class RefusedKeyError(Exception):
    """Refuses a key. Its text is a sentence with `{model}` where the model's name belongs."""

    def about(self, model: str) -> str:
        """Returns the sentence with the model's name in it."""
        return str(self).replace("{model}", model, 1)


def unsupported(key: str, value: object) -> RefusedKeyError:
    """Returns the error for a valid setting that warmfleet does not implement."""
    return RefusedKeyError(
        f"Model {{model}} sets {key} to {value!r}, which warmfleet does not implement."
    )


def invalid(what: str) -> RefusedKeyError:
    """Returns the error for a setting that is missing or makes no sense."""
    return RefusedKeyError(f"The config.json of {{model}} has no valid {what}.")
