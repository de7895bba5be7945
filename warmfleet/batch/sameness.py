"""Stops a job before it writes an answer of other weights, or another adapter, than it began with.

Each check raises a `ConfigError`, which ends the job and leaves its output ready to be resumed.
"""

from warmfleet.core.errors import ConfigError, InvalidRequestError
from warmfleet.frontend.request import Request
from warmfleet.frontend.results import ModelInfo, RequestOutput


class SameAnswers:
    """Goes by what each answer says of itself.

    Asking the fleet now and then would miss an adapter that is replaced and then put back.
    """

    def __init__(self, first: ModelInfo) -> None:
        self._weights_version = first.weights_version
        self._adapter_digests = {each.name: each.digest for each in first.adapters}

    def check_answer(self, request: Request, result: RequestOutput) -> None:
        if _weights_of(result.weights_version) != _weights_of(self._weights_version):
            raise ConfigError(
                f"The fleet's weights changed from version {self._weights_version} to "
                f"{result.weights_version}, so the job stopped. Its output has only answers of "
                "the first; load those again to resume it, or start over with --overwrite."
            )
        answered_by = result.adapter_digest
        if answered_by and answered_by != self._adapter_digests.get(request.model):
            raise _adapter_changed(request.model, "replaced")

    def check_refusal(self, request: Request, error: InvalidRequestError) -> None:
        """Keeps a line whose adapter has gone from being written off as a bad line."""
        if error.field == "model" and request.model in self._adapter_digests:
            raise _adapter_changed(request.model, "unloaded")


def check_same_model(first: ModelInfo, now: ModelInfo) -> None:
    """Checks a fleet that has been away, and so may have been started anew."""
    if now.fingerprint != first.fingerprint:
        raise ConfigError("The fleet at --address came back with another model.")
    if now.settings_digest != first.settings_digest:
        raise ConfigError(
            "The fleet at --address came back with another chat template or generation config."
        )


def _weights_of(version: str) -> str:
    """Leaves out the count of updates: the same weights may have been loaded again."""
    return version.partition("-")[2]


def _adapter_changed(name: str, how: str) -> ConfigError:
    return ConfigError(
        f"The adapter {name!r} was {how}, so the job stopped. Its output has only answers of the "
        "adapter that it began with; load that again to resume it, or start over with --overwrite."
    )
