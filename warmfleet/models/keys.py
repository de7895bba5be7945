"""How the readers of a config.json refuse one of its keys."""

from collections.abc import Mapping
from typing import Any

Json = Mapping[str, Any]


class RefusedKeyError(Exception):
    """Its text is a sentence with `{model}` where the model's name belongs."""

    def about(self, model: str) -> str:
        return str(self).replace("{model}", model, 1)


def unsupported(key: str, value: object) -> RefusedKeyError:
    return RefusedKeyError(
        f"Model {{model}} sets {key} to {value!r}, which warmfleet does not implement."
    )


def invalid(what: str) -> RefusedKeyError:
    return RefusedKeyError(f"The config.json of {{model}} has no valid {what}.")
