import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.loading import reading_update

NORM = "model.norm.weight"


@pytest.fixture
def new(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "new"))


def read(served, new, during=lambda: None):
    with reading_update(open_checkpoint(served), open_checkpoint(str(new))):
        during()
        return True


def edit_json(path, change):
    change(value := json.loads(path.read_text()))
    path.write_text(json.dumps(value))


def test_what_a_trainer_saves_is_taken(tiny_model, new):
    saved = {"torch_dtype": "bfloat16", "use_cache": False, "transformers_version": "9"}
    edit_json(new / "config.json", lambda config: config.update(saved))
    edit_json(new / "tokenizer.json", lambda tokenizer: None)
    assert read(tiny_model, new)
    for path in new.glob("tokenizer*"):
        path.unlink()
    assert read(tiny_model, new)


@pytest.mark.parametrize("key", ["rope_theta", "num_hidden_layers", "vocab_size"])
def test_another_config_is_refused_by_its_key(tiny_model, new, key):
    edit_json(new / "config.json", lambda config: config.update({key: 2 * config[key]}))
    with pytest.raises(ModelError, match=f"differs in {key}"):
        read(tiny_model, new)


def test_another_vocabulary_is_refused(tiny_model, new):
    def trade(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    edit_json(new / "tokenizer.json", trade)
    with pytest.raises(ModelError, match="another vocabulary"):
        read(tiny_model, new)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_weights_that_have_diverged_are_refused(tiny_model, new, dtype):
    def with_last(value):
        save_file({NORM: np.array([1, value], dtype)}, new / "model.safetensors")
        return new

    assert read(tiny_model, with_last(-ml_dtypes.finfo(dtype).max))
    for value in (np.nan, -np.inf):
        with pytest.raises(ModelError, match=f"{NORM} .* not finite"):
            read(tiny_model, with_last(value))


def test_files_that_change_meanwhile_are_refused(tiny_model, new):
    path = new / "model.safetensors"
    with pytest.raises(ModelError, match="changed while"):
        read(tiny_model, new, lambda: save_file(load_file(path), path))
    with pytest.raises(ModelError, match="is gone"):
        read(tiny_model, new, path.unlink)
