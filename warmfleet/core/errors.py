"""Defines the errors that the caller or the operator has to fix. Our own bugs are assertions.

Each message is one sentence that names the cause.
"""


class WarmfleetError(Exception):
    """Every error that warmfleet raises on purpose derives from this class."""


class ConfigError(WarmfleetError, ValueError):
    """An option, a config file or an input file is wrong."""


class ModelError(WarmfleetError):
    """The model cannot be found, read or run on this machine."""


class StartupError(WarmfleetError):
    """A fleet or a gateway could not start."""


class InvalidRequestError(WarmfleetError, ValueError):
    """A request is wrong and would fail again. The message starts with the field's name."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class TooLargeError(InvalidRequestError):
    """A request's body is larger than the limit."""


class UnknownModelError(InvalidRequestError):
    """The request names neither the model that is served nor an adapter."""


class NoRoomError(InvalidRequestError):
    """No further adapter can be loaded until one is unloaded."""


# Clients such as LiteLLM and LangChain know a prompt that is too long by these words.
PAST_CONTEXT = "This model's maximum context length is"


def past_context(field: str, limit: str, problem: str) -> InvalidRequestError:
    """Returns the error for a request that does not fit the model's context.

    `limit` includes its unit ("4096 tokens"), and `problem` follows "but" ("the prompt has 5000").
    """
    return InvalidRequestError(field, f"{PAST_CONTEXT} {limit}, but {problem}.")


class AuthenticationError(WarmfleetError):
    """A key is missing or wrong."""


class OverloadedError(WarmfleetError):
    """The queue is full. The same request may be sent again after `retry_after_s`."""

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class RateLimitedError(OverloadedError):
    """The tenant is past one of its rates."""


class UnavailableError(WarmfleetError):
    """Nothing can serve the request now: the fleet is unreachable, draining or has no worker."""


class DeadlineExceededError(WarmfleetError, TimeoutError):
    """The caller's deadline passed."""


class GenerationError(WarmfleetError):
    """A valid request failed while it ran."""


class RunnerBrokenError(Exception):
    """Says that no later step can succeed either, so the worker is at fault and no request."""
