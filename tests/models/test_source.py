import json
import shutil
import subprocess
import sys

import pytest

from support.families import edit_config, edit_tensors, write_family
from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.core.options import EngineOptions
from warmfleet.models import checkpoint_of, fetch_weights, fingerprint, open_checkpoint


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("llama"), "llama-3")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def fingerprint_of(folder):
    return fingerprint(open_checkpoint(str(folder)))


def test_opening_and_fingerprinting_import_neither_torch_nor_transformers(original):
    code = (
        "import sys; from warmfleet.models import *; fingerprint(open_checkpoint(sys.argv[1]));"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, original], check=True)


def test_stop_tokens_and_defaults_come_from_both_configs(folder):
    edit_config(folder, eos_token_id=7)
    suggested = {"eos_token_id": [9, 7, 10**6], "temperature": 0.6, "top_k": None, "other": 1}
    (folder / "generation_config.json").write_text(json.dumps(suggested))
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.eos_token_ids == (9, 7)
    assert checkpoint.generation_settings().defaults == {"temperature": 0.6}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_reads_the_same(folder, original, encoding):
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert fingerprint_of(folder) == fingerprint_of(original)


@pytest.mark.parametrize(
    ("name", "damage", "sentence"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-9], "config.json of .* cannot be read"),
        ("config.json", lambda data: b"[]", "not a JSON object"),
        ("model.safetensors", None, "lacks its weight file model.safetensors"),
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is damaged"),
        ("model.safetensors", lambda data: b"", "model.safetensors is damaged"),
        ("model.safetensors", lambda data: b"version 1\noid sha256:0\n", "Git LFS pointer"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, damage, sentence):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ModelError, match=sentence):
        fetch_weights(open_checkpoint(str(folder)))


def test_an_index_may_name_only_files_in_the_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {"lm_head.weight": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match="must name files in the model's folder"):
        fetch_weights(open_checkpoint(str(folder)))


def test_a_fingerprint_ignores_how_tensors_are_split_over_files(original, tmp_path):
    assert fingerprint_of(write_family(tmp_path, "llama-3", "80KB")) == fingerprint_of(original)


def test_a_fingerprint_follows_weights_config_and_tokenizer(folder):
    seen = [fingerprint_of(folder)]
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][100, 5].add_(1))
    seen.append(fingerprint_of(folder))
    edit_config(folder, rope_theta=1234.0)
    seen.append(fingerprint_of(folder))
    (folder / "tokenizer.json").write_text("{}")
    assert len({*seen, fingerprint_of(folder)}) == 4


def test_a_fingerprint_follows_each_key_that_a_family_reads_and_no_other(folder):
    edits = [
        {"hidden_act": "gelu"},
        {"mlp_bias": True},
        {"partial_rotary_factor": 0.5},
        {"model_type": "granite", "architectures": None},
        {"logits_scaling": 2},
        {"model_type": "gemma3_text", "mlp_bias": False},
        {"sliding_window": 100},
        {"rope_local_base_freq": 100},
        {"quantization_config": {"quant_method": "fp8"}},
    ]
    seen = {fingerprint_of(folder)}
    for keys in edits:
        edit_config(folder, **keys)
        seen.add(fingerprint_of(folder))
    edit_config(folder, transformers_version="9", query_pre_attn_scalar=256)
    assert len({*seen, fingerprint_of(folder)}) == len(edits) + 1


def compressed(kind, bits):
    weights = {"type": kind, "num_bits": bits, "strategy": "channel"}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("stored", "names"),
    [
        (None, []),
        ({"quant_method": "awq"}, ["awq", "awq_marlin", "AWQ"]),
        ({"quant_method": "gptq"}, ["gptq", "gptq_marlin"]),
        ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, ["gptq"]),
        ({"quant_method": "mxfp4"}, ["mxfp4"]),
        ({"quant_method": "fp8"}, ["fp8"]),
        (compressed("float", 8), ["compressed-tensors", "fp8"]),
        (compressed("int", 4), ["compressed-tensors"]),
    ],
)
def test_the_option_quantization_may_only_name_what_the_checkpoint_has(folder, stored, names):
    def open_as(name):
        return checkpoint_of(EngineOptions(model=str(folder), quantization=name))

    edit_config(folder, quantization_config=stored)
    for name in (*names, "None"):
        assert open_as(name).config.quantization == open_as(None).config.quantization
    for name in {"awq", "gptq", "mxfp4", "fp8", "bitsandbytes"} - set(names):
        with pytest.raises(ConfigError, match=f"quantization is '{name}', but .* is "):
            open_as(name)
