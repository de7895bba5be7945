import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from support.adapters import edit_settings
from warmfleet.core.errors import AuthenticationError, InvalidRequestError, ModelError
from warmfleet.models.lora import pack_adapter, read_adapter, unpack_adapter
from warmfleet.models.source import allowed_source

MODULE = "model.layers.0.mlp.up_proj"
DOWN, UP = (f"base_model.model.{MODULE}.lora_{side}.weight" for side in "AB")


def write(folder, tensors=None, **settings):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    own = {DOWN: rng.random((4, 6), "f"), UP: rng.random((5, 4), "f")} | (tensors or {})
    save_file({k: v for k, v in own.items() if v is not None}, folder / "adapter_model.safetensors")
    keys = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_dora": False, "loftq_config": {}}
    (folder / "adapter_config.json").write_text(json.dumps(keys | settings))
    return str(folder)


def test_the_digest_covers_what_an_adapter_computes_and_nothing_else(tmp_path):
    def digest(*arguments, **settings):
        return read_adapter(write(tmp_path, *arguments, **settings), 4).digest

    assert digest() == digest(lora_dropout=0.1, base_model_name_or_path="x", rank_pattern=None)
    assert digest(use_rslora=True) == digest(alpha_pattern={"up_proj": 16})
    others = digest(), digest(lora_alpha=9), digest({UP: np.ones((5, 4), "f")})
    assert len(set(others)) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_are_read_as_an_editor_saves_them(tmp_path, encoding):
    expected, path = read_adapter(write(tmp_path), 4).digest, tmp_path / "adapter_config.json"
    path.write_text(f"\r\n{path.read_text()}\r\n\r\n", encoding)
    assert read_adapter(str(tmp_path), 4).digest == expected


def test_an_adapter_outlives_its_files_and_crosses_processes(tmp_path):
    up = np.arange(20).reshape(5, 4).astype(ml_dtypes.bfloat16)
    adapter = read_adapter(write(tmp_path / "a", {UP: up}), 4)
    (tmp_path / "a" / "adapter_model.safetensors").write_bytes(b"")
    copied = unpack_adapter(pack_adapter(adapter))
    assert (copied.digest, copied.modules[MODULE].scale) == (adapter.digest, 2)
    assert copied.modules[MODULE].up.dtype == up.dtype
    np.testing.assert_array_equal(copied.modules[MODULE].up, up)
    np.testing.assert_array_equal(copied.modules[MODULE].down, adapter.modules[MODULE].down)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, r"use_dora to True \(DoRA\)"),
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"bias": "all"}, "bias to 'all'"),
        ({"modules_to_save": "lm_head"}, "no valid modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights.*changed base"),
        ({"r": 0}, "no valid r "),
        ({"lora_alpha": float("nan")}, "no valid lora_alpha"),
        ({"lora_alpha": 1e300}, "not finite"),
        ({"rank_pattern": {"(": 4}}, "no valid rank_pattern"),
        ({"rank_pattern": {"up_proj": 2}}, rf"\[4, 6\] and \[5, 4\] for {MODULE}.*rank 2"),
    ],
)
def test_settings_that_cannot_be_served_are_refused_by_name(tmp_path, settings, cause):
    edit_settings(write(tmp_path), **settings)
    with pytest.raises(ModelError, match=cause):
        read_adapter(str(tmp_path), 4)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({UP: None}, f"lacks the tensor lora_B of {MODULE}"),
        ({UP: None, DOWN: None}, "changes nothing"),
        ({UP: np.ones((5, 4), "i")}, "is I32"),
        ({UP: np.ones(4, "f")}, "not a matrix"),
        ({UP: np.full((5, 4), np.inf, "f")}, f"values in {MODULE} that are not finite"),
        ({"model.embed_tokens.lora_embedding_A": np.ones(1, "f")}, "lora_embedding_A"),
        ({f"{MODULE}.lora_magnitude_vector": np.ones(5, "f")}, "lora_magnitude_vector"),
        ({"lm_head.weight": np.ones((5, 4), "b")}, "lm_head.weight of adapter .* is I8"),
        ({"model.norm.weight": np.full(4, np.nan, "f")}, "model.norm.weight that are not finite"),
    ],
)
def test_tensors_that_cannot_be_served_are_refused_by_name(tmp_path, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        read_adapter(write(tmp_path, tensors), 4)


def test_a_rank_past_the_limit_and_missing_files_are_refused(tmp_path):
    folder = write(tmp_path / "a")
    with pytest.raises(ModelError, match=r"rank 4 in .* --max-lora-rank is 3"):
        read_adapter(folder, 3)
    shutil.move(f"{folder}/adapter_model.safetensors", f"{folder}/adapter_model.bin")
    for source, cause in [
        (folder, "reads only safetensors"),
        (f"{folder}/adapter_model.bin", "is a file"),
        (tmp_path, "has no adapter_config.json"),
        (tmp_path / "b", "does not exist"),
    ]:
        with pytest.raises(ModelError, match=cause):
            read_adapter(str(source), 4)


def test_the_network_may_load_only_with_the_admin_key_from_the_hub_or_allowed_folders(
    tmp_path, monkeypatch
):
    def allowed(source, is_admin=True):
        return allowed_source("path", str(source), [tmp_path / "open"], is_admin=is_admin)

    (tmp_path / "open").mkdir()
    inside, outside = write(tmp_path / "open" / "a"), write(tmp_path / "opener")
    (tmp_path / "open" / "link").symlink_to(outside)
    monkeypatch.chdir(tmp_path)
    assert allowed("acme/tiny") == "acme/tiny"
    assert allowed(inside) == allowed("open/a") == inside
    with pytest.raises(AuthenticationError, match="--admin-key"):
        allowed(inside, is_admin=False)
    for source in (outside, "opener", f"{inside}/../../opener", "open/link", tmp_path / "none"):
        with pytest.raises(InvalidRequestError, match=r"^path: .*--allowed-model-dirs"):
            allowed(source)
    for source, cause in [("", "must be"), ("a\0", "must be"), ("open", "no safetensors")]:
        with pytest.raises(InvalidRequestError, match=cause):
            allowed(source)
