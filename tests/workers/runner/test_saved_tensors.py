"""Adapters that save whole tensors, beside others and the model itself, against PEFT."""

import functools
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import transformers

from support.adapter_steps import ROOM, assert_like_peft, in_torch, load, on_cpu, on_two_ranks
from support.adapters import adapter_folder, peft_logprobs, reload_with_peft, write_adapter
from support.families import SHAPE, VOCAB_SIZE, family_folder, randomize, write_family
from support.stepping import plan_of, tables_for
from support.sweeps import sweep
from support.torch_runners import ThreadRanks, fused_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.models.lora import read_adapter
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.runner.plan import ScoringPlan

TABLES = ["embed_tokens", "lm_head"]
NORMS = [
    *("norm", "input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"),
    *("pre_feedforward_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm"),
]
# The ways in which PEFT comes to save a table.
WAYS = {
    "head": {"modules_to_save": ["lm_head"]},
    "embedding": {"modules_to_save": ["embed_tokens"]},
    "both": {"modules_to_save": TABLES},
    "kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "save_embedding_layers": {"tables": True},
    "a copy beside saved layers": {"modules_to_save": ["lm_head"], "tables": True},
    "LoRA on both": {"target_modules": ["q_proj", *TABLES]},
    "tied LoRA": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "LoRA on a trained head": {"target_modules": ["lm_head"], "tables": True},
}


@functools.cache
def saving(base, *modules, seed=0):
    return write_adapter(base, seed, modules_to_save=list(modules))


@sweep("name", ["llama-3", "tied"])
def test_every_way_of_saving_a_table_gives_what_peft_reads_from_the_files(name):
    base = family_folder(name)
    folders = [reload_with_peft(base, write_adapter(base, **way)) for way in WAYS.values()]
    # Each takes a slot that another has had, and the last has saved nothing.
    others = [*folders[1:], adapter_folder(base)]
    for runner in (on_cpu(base), in_torch(base)):
        for first, second in zip(folders, others, strict=True):
            assert_like_peft(runner, base, first, second)


# Between them they have each kind of norm, and each way to scale a norm, an embedding or logits.
@sweep("name", ["qwen3", "granite-moe", "gemma-3", "gemma-4", "qwen3.5"])
def test_a_family_takes_saved_norms_and_tables_alone_and_on_two_ranks(name):
    base = family_folder(name)
    everything, some = saving(base, *TABLES, *NORMS), saving(base, "norm", "k_norm", seed=1)
    for runner in (on_cpu(base), ThreadRanks(base, 2, adapters=ROOM)):
        assert_like_peft(runner, base, everything, some)
        assert_like_peft(runner, base, some, adapter_folder(base))


def test_hidden_states_have_the_final_norm_of_their_own_adapter():
    base = family_folder("llama-3")
    adapter = read_adapter(saving(base, "norm"), ROOM.max_rank)
    runner = in_torch(base)
    runner.load_adapter(0, replace(adapter, modules={}))
    prompts = [[5, 6, 7]] * 2
    plan = plan_of(runner.info, prompts, [0, 0], tables_for(runner.info, prompts, 0))
    asks = {"adapters": np.array([-1, 0], np.int32), "hidden_rows": np.array([2, 5], np.int32)}
    plain, adapted = run_step(runner, replace(plan, **asks)).hidden_states
    own_norm = adapter.saved["model.norm.weight"].values.astype(np.float32)
    models_norm = runner.kernels.model.head.norm.numpy()
    assert not np.allclose(own_norm, models_norm, atol=0.01)
    np.testing.assert_allclose(adapted * models_norm, plain * own_norm, atol=1e-4)


@pytest.mark.parametrize("impl", ["auto", "transformers"])
def test_rank_0_hands_saved_tensors_to_the_other_ranks(impl):
    base = family_folder("qwen3")
    with on_two_ranks(base, model_impl=impl) as leader:
        assert_like_peft(leader, base, saving(base, *TABLES, *NORMS), saving(base, "lm_head"))


@pytest.mark.parametrize(
    ("kind", "modules"),
    [("gpt2", ["wte", "ln_1", "ln_f"]), ("phi", ["lm_head", "input_layernorm"])],
)
def test_a_model_that_transformers_runs_takes_other_names_and_biases(tmp_path, kind, modules):
    keys = SHAPE | {"num_key_value_heads": 4, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **keys)
    randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    base = str(tmp_path)
    assert_like_peft(on_cpu(base), base, saving(base, *modules), write_adapter(base, tables=True))


def test_saved_tensors_are_narrow_in_a_16_bit_model():
    base = family_folder("qwen3")
    runner = on_cpu(base, dtype="bfloat16")
    assert_like_peft(runner, base, saving(base, *TABLES, *NORMS), tolerance=0.2)


@pytest.mark.parametrize("start", [on_cpu, in_torch])
def test_a_head_that_was_cut_to_its_tokenizer_gives_the_missing_tokens_no_chance(start):
    base, num_tokens, prompt = family_folder("tied"), 100, np.arange(3, 8, dtype=np.int32)
    folder, runner = write_adapter(base, num_tokens=num_tokens), start(base)
    load(runner, 1, folder)
    rows, targets = np.array([3, 4], np.int32), np.array([num_tokens - 1, num_tokens], np.int32)
    plan = plan_of(runner.info, [prompt], [0], tables_for(runner.info, [prompt], 0))
    plan = replace(plan, adapters=np.ones(1, np.int32), scoring=ScoringPlan(rows, targets, 1))
    last, missing = run_step(runner, plan).scores.chosen
    assert last == pytest.approx(peft_logprobs(folder, prompt)[3, -1], abs=1e-3)
    assert -np.inf < missing < -10_000


def test_what_an_adapter_has_not_saved_follows_a_weight_update(tmp_path):
    old, new = family_folder("qwen3"), write_family(tmp_path, "qwen3")
    model = transformers.AutoModelForCausalLM.from_pretrained(new)
    for parameter in model.parameters():
        parameter.data *= 1.25
    model.save_pretrained(new)
    first, second = saving(new, "lm_head", "q_norm"), saving(new, "norm", "embed_tokens")
    for runner in (on_cpu(old), in_torch(old)):
        load(runner, 2, first)
        load(runner, 0, second)
        runner.stage_weights(open_checkpoint(new))()
        runner.load_adapter = lambda slot, adapter: None  # The slots stay as they were filled.
        assert_like_peft(runner, new, first, second)


@pytest.mark.slow
def test_the_gpu_keeps_its_graph_for_a_saved_head_and_leaves_it_for_the_rest(
    gpu, monkeypatch, tmp_path
):
    base = write_family(tmp_path, "qwen3", num_hidden_layers=1)
    runner = fused_runner(gpu, base, graphs=[30], adapters=ROOM, thin_products=False)
    assert_like_peft(runner, base, saving(base, *TABLES, *NORMS), saving(base, "lm_head", "norm"))
    monkeypatch.delattr(GpuKernels, "begin")  # so that no step can run without a graph
    assert_like_peft(runner, base, saving(base, "lm_head", "norm"))


@pytest.mark.parametrize(
    ("name", "way", "num_tables"),
    [("tied", "save_embedding_layers", 1), ("tied", "both", 2), ("llama-3", "head", 1)],
)
def test_a_slot_takes_the_memory_that_was_counted_and_gives_it_back(name, way, num_tables):
    base = family_folder(name)
    folder, runner = write_adapter(base, **WAYS[way]), in_torch(base)
    load(runner, 0, folder)
    slots = runner.kernels.model.adapters.replacements
    ((held, _),) = slots.head_groups(np.zeros(1, np.int32), runner.kernels.device)
    tables = {each for each in (held.embedding, held.head) if each is not None}
    counted = runner.info.adapters.saved_bytes(read_adapter(folder, 8))
    assert counted == sum(each.nbytes for each in tables) == num_tables * VOCAB_SIZE * 64 * 4
    load(runner, 0, adapter_folder(base))
    assert slots.is_empty


def test_the_cpu_frees_a_head_that_has_run_when_its_slot_is_taken():
    base = family_folder("llama-3")
    runner = on_cpu(base)
    assert_like_peft(runner, base, saving(base, "lm_head"))
    panels = weakref.ref(runner._adapters.replacements.heads[2].matrix.panels)
    load(runner, 2, adapter_folder(base))
    gc.collect()
    assert panels() is None


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("llama-3", {"num_tokens": VOCAB_SIZE + 2}, "adds tokens.* 261 rows.*vocab_size is 259"),
        ("llama-3", {"modules_to_save": ["o_proj"]}, r"whole tensor .*self_attn.o_proj.weight"),
        ("gemma-4", {"modules_to_save": ["embed_tokens_per_layer"]}, "embed_tokens_per_layer"),
        ("gemma-4", {"modules_to_save": ["per_layer_projection_norm"]}, "projection_norm.weight"),
    ],
)
def test_what_cannot_be_replaced_is_refused_by_name(name, settings, cause):
    base = family_folder(name)
    folder = write_adapter(base, target_modules=["q_proj"], **settings)
    for runner in (on_cpu(base), in_torch(base)):
        with pytest.raises(ModelError, match=cause):
            load(runner, 0, folder)


def test_tensors_of_another_shape_and_a_lora_without_its_table_are_refused():
    base = family_folder("llama-3")
    room = in_torch(base).info.adapters
    whole = read_adapter(saving(base, "lm_head", "norm"), 8)
    for name, saved in whole.saved.items():
        narrow = {name: saved._replace(values=saved.values[..., :32])}
        with pytest.raises(ModelError, match=f"another model.*{name.removesuffix('.weight')}"):
            room.check(replace(whole, saved=narrow))
    low_rank = read_adapter(write_adapter(base, target_modules=["lm_head"]), 8)
    with pytest.raises(ModelError, match=r"LoRA on lm_head.*save_embedding_layers=True"):
        room.check(replace(low_rank, saved={}))
