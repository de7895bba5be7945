"""LoRA adapters that PEFT writes, and PEFT in float32 as the judge of their tokens."""

import atexit
import functools
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np

from support.reference import TIE

_SESSION = tempfile.TemporaryDirectory(prefix="adapters-")
atexit.register(_SESSION.cleanup)
_MODELS = {}


def _base(folder, auto="AutoModelForCausalLM"):
    import torch
    import transformers

    kind = getattr(transformers, auto)
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def write_adapter(
    base, seed=0, auto="AutoModelForCausalLM", size=0.1, num_tokens=None, tables=False, **settings
):
    """For every linear layer, unless `target_modules` says otherwise. Returns its folder.

    With `tables`, the model's own embedding and head are trained and saved too. With `num_tokens`,
    they are resized first.
    """
    import peft
    import torch

    model, generator = _base(base, auto), torch.Generator().manual_seed(seed)
    if num_tokens:
        model.resize_token_embeddings(num_tokens, mean_resizing=False)
    if tables:
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data += size * torch.randn(table.weight.shape, generator=generator)
    linear = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and name != "lm_head"
    ]
    settings = {"r": 8, "lora_alpha": 12, "target_modules": linear} | settings
    folder = tempfile.mkdtemp(dir=_SESSION.name)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(0, size, generator=generator)
            elif "modules_to_save" in name:
                parameter.data += 2 * size * torch.randn(parameter.shape, generator=generator)
        model.save_pretrained(folder, save_embedding_layers=tables or "auto")
    _MODELS[folder] = model
    return folder


@functools.cache
def adapter_folder(base, seed=0):
    """Written once for all tests, so none may change it."""
    return write_adapter(base, seed)


def edit_settings(folder, **keys):
    path = Path(folder) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def peft_logprobs(folder, token_ids):
    """[tokens, vocabulary], from the model that wrote the adapter."""
    import torch

    with torch.inference_mode():
        logits = _MODELS[folder](input_ids=torch.tensor([list(map(int, token_ids))])).logits[0]
        return logits.double().log_softmax(1).numpy()


def reload_with_peft(base, folder):
    """From now on the judge is PEFT's reading of the files, and not the model that wrote them."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        _MODELS[folder] = peft.PeftModel.from_pretrained(_base(base), folder).eval()
    return folder


def assert_greedy_with(folder, prompt, output):
    """Each token is PEFT's best after the tokens before it, or within TIE of it."""
    assert len(output) > 0
    logprobs = peft_logprobs(folder, [*prompt, *output[:-1]])[-len(output) :]
    np.testing.assert_allclose(logprobs[range(len(output)), output], logprobs.max(1), atol=TIE)
