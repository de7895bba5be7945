"""Which models pool, and what is refused from their files alone."""

import pytest

from support.pooling import write_json, write_modules
from warmfleet.core.errors import ConfigError, ModelError
from warmfleet.core.options import EngineOptions
from warmfleet.models import checkpoint_of, fetch_weights, fingerprint, open_checkpoint

SIZES = {
    "vocab_size": 100,
    "hidden_size": 40,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
BERT = SIZES | {"model_type": "bert"}
LLAMA = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def open_config(folder, config, **options):
    write_json(folder / "config.json", config)
    return checkpoint_of(EngineOptions(model=str(folder), **options))


def test_a_generator_pools_only_if_its_files_or_the_operator_say_so(tmp_path):
    assert open_config(tmp_path, LLAMA).pooling is None
    assert open_config(tmp_path, LLAMA, runner="pooling").pooling.modes == ("lasttoken",)
    assert open_config(tmp_path, LLAMA | {"architectures": ["LlamaModel"]}).pooling is not None
    write_modules(tmp_path, {"pooling_mode": "lasttoken"})
    assert open_config(tmp_path, LLAMA).pooling is not None
    assert open_config(tmp_path, LLAMA, runner="generate").pooling is None


def test_the_length_is_the_least_that_any_file_gives(tmp_path):
    roberta = BERT | {"model_type": "xlm-roberta", "max_position_embeddings": 514}
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": int(1e30)})
    assert open_config(tmp_path, roberta).config.max_positions == 512
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 128})
    assert open_config(tmp_path, roberta).config.max_positions == 128


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (BERT, {"runner": "generate"}, "no head to write text"),
        (BERT, {"tensor_parallel_size": 2}, "cannot be split"),
        (BERT, {"enable_lora": True}, "enable_lora"),
        (BERT, {"speculative_config": {"method": "mtp"}}, "generates nothing"),
        (BERT | {"position_embedding_type": "rotary"}, {}, "position_embedding_type to 'rotary'"),
        (BERT | {"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        (BERT | {"architectures": ["BertForSequenceClassification"]}, {}, "labels to 2"),
        (BERT | {"model_type": "mpnet"}, {"runner": "pooling"}, "mpnet.*cannot embed or score"),
        (LLAMA | {"is_causal": False}, {"runner": "pooling"}, "both ways|is_causal"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(tmp_path, config, options, cause):
    with pytest.raises((ConfigError, ModelError), match=cause):
        open_config(tmp_path, config, **options)


def test_a_default_for_drafting_by_lookup_does_not_keep_a_model_from_pooling(tmp_path):
    assert open_config(tmp_path, BERT, speculative_config={"method": "suffix"}).pooling


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode to 'median'"),
        ("2_Dense/config.json", {"out_features": 4, "use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"out_features": 4, "activation_function": "own.Tanh"}, "own.Tanh"),
        ("modules.json", [{"type": "own.Transformer", "path": ""}], "own.Transformer"),
        ("modules.json", [{"type": "sentence_transformers.Pooling", "path": "../x"}], "folder"),
        ("modules.json", {"a": 1}, "cannot be read"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
    ],
)
def test_a_module_that_cannot_be_followed_is_refused(tmp_path, file, content, cause):
    write_modules(tmp_path, {}, dense=[(40, 4, "Tanh")])
    write_json(tmp_path / file, content)
    with pytest.raises(ModelError, match=cause):
        open_config(tmp_path, BERT)


def test_a_decoder_pools_only_its_last_token(tmp_path):
    write_modules(tmp_path, {"pooling_mode_mean_tokens": True})
    with pytest.raises(ModelError, match="more than its last token"):
        open_config(tmp_path, LLAMA)


def test_the_fingerprint_covers_the_modules(tmp_path):
    write_json(tmp_path / "config.json", BERT)
    fingerprints = set()
    for mode in ("cls", "mean"):
        write_modules(tmp_path, {"pooling_mode": mode}, dense=[(40, 4, "Tanh")])
        (tmp_path / "model.safetensors").write_bytes(
            (tmp_path / "2_Dense/model.safetensors").read_bytes()
        )
        checkpoint = open_checkpoint(str(tmp_path))
        assert "2_Dense/linear.weight" in fetch_weights(checkpoint)
        fingerprints.add(fingerprint(checkpoint))
    assert len(fingerprints) == 2
