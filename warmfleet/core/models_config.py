"""Turns the option `models` into one fleet's options for each model."""

import hashlib
import re
from dataclasses import dataclass

from warmfleet.core.config_file import (
    MAX_MODELS,
    SettingError,
    option_name,
    parse_placed,
    with_lists,
)
from warmfleet.core.options import (
    ADAPTER_NAME_RULE,
    FleetOptions,
    NamedFleetOptions,
    PromptOptions,
    ServeOptions,
    is_adapter_name,
)

_MAX_FLEET_NAME_CHARS = 63
_DIGEST_CHARS = 8


class _EntryOptions(PromptOptions, FleetOptions):
    """Holds what one entry of `models` comes to, with the top level's defaults."""


# The options that each model has for itself. All models share the cluster and the gateway.
MODEL_OPTIONS = tuple(
    name for name in _EntryOptions.model_fields if name not in NamedFleetOptions.model_fields
)


@dataclass(frozen=True, slots=True)
class ModelOptions:
    """Holds what it takes to serve one model under the name `name`."""

    name: str
    fleet: FleetOptions
    prompts: PromptOptions


def models_of(options: ServeOptions) -> list[ModelOptions]:
    """Returns the models of `options.models` in their order, or raises a `SettingError`."""
    if not options.models:
        return []
    if len(options.models) > MAX_MODELS:
        raise SettingError(f"There may be at most {MAX_MODELS} models.", "models")
    if options.served_names:
        problem = "With models, served-model-name belongs under one of them."
        raise SettingError(problem, "served_model_name")
    if options.record_trace is not None:
        raise SettingError("A trace is of one fleet, so it cannot go with models.", "record_trace")
    models = [_model_of(options, name, entry) for name, entry in options.models.items()]
    taken: set[str] = set()
    for model in models:
        for name in model.prompts.served_names:
            if name in taken:
                raise SettingError(f"Two models have the name {name!r}.", "models", model.name)
            taken.add(name)
    return models


def _model_of(options: ServeOptions, name: str, entry: object) -> ModelOptions:
    def refusal(problem: str, *place: str) -> SettingError:
        return SettingError(f"Model {name[:200]!r}: {problem}", "models", name, *place)

    if not is_adapter_name(name):
        raise refusal(f"a name {ADAPTER_NAME_RULE}.")
    if not isinstance(entry, dict):
        raise refusal("it needs options, as in `model: FOLDER`.")
    own = with_lists({option_name(key): value for key, value in entry.items()}, _EntryOptions)
    for key in own:
        if key in ServeOptions.model_fields and key not in MODEL_OPTIONS:
            raise refusal(f"{key} is the same for all models, so set it at the top level.", key)
    if "model" not in own and "model" not in options.model_fields_set:
        raise refusal("it needs `model`: a name on the hub, or a folder.")

    defaults = {key: getattr(options, key) for key in MODEL_OPTIONS}
    cluster = {"name": _fleet_name(options.name, name), "ray_address": options.ray_address}
    try:
        merged = parse_placed(_EntryOptions, defaults | own | cluster)
    except SettingError as error:
        raise refusal(str(error), *error.place) from None
    names = list(dict.fromkeys([name, *merged.served_names]))
    # A gateway process has another working directory.
    template = merged.chat_template and merged.chat_template.absolute()
    merged = merged.model_copy(update={"served_model_name": names, "chat_template": template})
    prompts = PromptOptions.part_of(merged)
    return ModelOptions(name, FleetOptions.part_of(merged), prompts)


def _fleet_name(group: str, model: str) -> str:
    """Returns `GROUP.MODEL`, or a name like it that a fleet may have and no other model gets."""
    whole = f"{group}.{model}"
    plain = re.sub(r"[^\w.-]", "-", whole, flags=re.ASCII)
    if plain == whole and len(whole) <= _MAX_FLEET_NAME_CHARS:
        return whole
    digest = hashlib.sha256(whole.encode()).hexdigest()[:_DIGEST_CHARS]
    return f"{plain[: _MAX_FLEET_NAME_CHARS - _DIGEST_CHARS - 1]}-{digest}"
