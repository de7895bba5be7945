"""Names what shapes a model's answers beside all that its fingerprint covers."""

import hashlib
import json
from dataclasses import asdict

from warmfleet.checkpoint import Checkpoint
from warmfleet.core.options import PromptOptions
from warmfleet.frontend.prepare import Preparer


def settings_digest(preparer: Preparer, checkpoint: Checkpoint, options: PromptOptions) -> str:
    """Returns a digest of the chat template and the generation config that are in force.

    Batch jobs store it, so it must stay the same for the same settings in every release.
    """
    generation = checkpoint.generation_settings(
        options.generation_config, options.override_generation_config
    )
    settings = asdict(generation) | {
        "eos_token_ids": sorted(preparer.eos_token_ids),
        "chat_templates": preparer.template.sources,
        "chat_template_kwargs": options.default_chat_template_kwargs,
        "special_tokens": dict(preparer.template.special_tokens),
        # The fingerprint of a Llama-like model does not say which of its layers have a window.
        "windows": [each.window for each in checkpoint.config.attentions.values()],
    }
    # Leaving out what is not set lets a later release add a setting, and keep these digests.
    in_force = {name: value for name, value in settings.items() if value}
    return hashlib.sha256(json.dumps(in_force, sort_keys=True).encode()).hexdigest()[:32]
