"""What a body is read into: the requests to run, and how their results go back."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from warmfleet.api.params import SamplingParams
from warmfleet.api.request import Request
from warmfleet.core.errors import InvalidRequestError
from warmfleet.dialects.json_body import Json, expect
from warmfleet.frontend.served_models import not_served

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"

MAX_NOTES = 64


@dataclass(slots=True)
class Call:
    """One body, once it is read. It has a request for each of the body's prompts."""

    id: str
    requests: list[Request] = field(default_factory=list)
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    return_token_ids: bool = False
    hides_reasoning: bool = False
    # The field that a request's value was read from, where the two names differ.
    body_names: dict[str, str] = field(default_factory=dict)
    custom_tools: Collection[str] = ()  # the names of the tools whose input is free text
    notes: list[str] = field(default_factory=list)

    @property
    def params(self) -> SamplingParams:
        """The sampling parameters, which all the requests share."""
        return self.requests[0].params

    @property
    def adapter(self) -> str:
        """The name of the LoRA adapter that answers, or an empty string for the model itself."""
        return self.requests[0].model

    def use_adapter(self, name: str) -> None:
        """Has a LoRA adapter answer every request."""
        self.requests = [replace(request, model=name) for request in self.requests]

    def add_notes(self, notes: Iterable[str]) -> None:
        """Adds the notes that are new. Past `MAX_NOTES`, the rest are dropped."""
        self.notes = list(dict.fromkeys([*self.notes, *notes]))[:MAX_NOTES]

    def notes_field(self) -> Json:
        """Returns the reply's `notes`, which it has only when there are any."""
        return {"notes": self.notes} if self.notes else {}

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        """Makes a refusal of a request's value name the field that the value was read from.

        Some values can be refused only by a model's frontend or by a worker. Those may be in
        another process and never see the body, so they say `stop` where it said `stop_sequences`.
        """
        try:
            yield
        except InvalidRequestError as error:
            body_name = self.body_names.get(error.field.partition(".")[0])
            if body_name is None:
                raise
            raise type(error)(body_name, error.problem) from None


def check_model(name: object, served: Collection[str]) -> None:
    """Refuses a body's `model` unless it is absent, is empty, or is one of the `served` names."""
    if name is None or name == "":
        return
    if expect("model", name, str) not in served:
        raise not_served(str(name), next(iter(served)))
