"""Several LoRA adapters and none in one step, on each kind of runner, against PEFT."""

import copy

import numpy as np
import pytest
import torch
import transformers

from support.adapter_steps import ROOM, assert_like_peft, in_torch, load, on_cpu, on_two_ranks
from support.adapters import adapter_folder, write_adapter
from support.families import FAMILIES, SHAPE, family_folder, randomize, write_family
from support.formats import write_4bit
from support.sweeps import sweep
from support.torch_runners import ThreadRanks, fused_runner
from warmfleet.core.errors import ModelError
from warmfleet.models.matrix import Provenance
from warmfleet.workers.gpu import lora, probe_steps
from warmfleet.workers.gpu.compared_step import row_error
from warmfleet.workers.gpu.kernels import GpuKernels
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.runner.plan import NO_ADAPTER
from warmfleet.workers.torch.lora_slots import TorchAdapters


@pytest.mark.parametrize("start", [on_cpu, in_torch])
def test_adapters_of_different_ranks_scales_and_modules_share_a_step(start):
    base = family_folder("biases")
    patterned = write_adapter(
        base,
        1,
        r=3,
        target_modules=["q_proj", "v_proj", "up_proj", "down_proj"],
        rank_pattern={"v_proj": 20, r"^model\.layers\.1\.mlp\.up_proj": 6},
        alpha_pattern={"layers.0.self_attn.q_proj": 2},
    )
    stabilized = write_adapter(base, 2, use_rslora=True, layers_to_transform=[1])
    runner = start(base)
    runner.set_num_threads(3)
    assert_like_peft(runner, base, adapter_folder(base), patterned)
    assert_like_peft(runner, base, patterned, stabilized)  # Nothing stays of a slot's last one.


# Between them they fuse, split, repeat and rename projections in every way that a family does.
@sweep("name", ["phi3", "granite-shared", "gemma-4", "gemma-4-moe", "gpt-oss", "qwen3.5-moe"])
def test_a_family_matches_peft_alone_and_on_two_ranks(name):
    base = family_folder(name)
    for runner in (on_cpu(base), ThreadRanks(base, 2, adapters=ROOM)):
        assert_like_peft(runner, base, adapter_folder(base))


@pytest.mark.parametrize("name", ["awq", "gptq-act-order"])
def test_a_quantised_base_takes_adapters(tmp_path, name):
    folder, twin = write_4bit(tmp_path, "llama-3", name)
    for start in (on_cpu, in_torch):
        assert_like_peft(start(folder), twin, adapter_folder(twin))


def test_slots_are_narrow_in_a_16_bit_model():
    base = family_folder("llama-3")
    assert_like_peft(on_cpu(base, dtype="bfloat16"), base, adapter_folder(base), tolerance=0.15)


@pytest.mark.parametrize(("name", "impl"), [("qwen2", "auto"), ("phi3", "transformers")])
def test_rank_0_hands_its_adapters_to_the_other_ranks(name, impl):
    base = family_folder(name)
    with on_two_ranks(base, model_impl=impl) as leader:
        assert_like_peft(leader, base, adapter_folder(base), adapter_folder(base, 1))


def test_an_adapter_of_a_model_with_a_vision_tower_changes_its_text_model(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    parts = {"text_config": SHAPE | FAMILIES["gemma-3"][2], "vision_config": tower}
    config = transformers.AutoConfig.for_model("gemma3", **copy.deepcopy(parts))
    randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(
        tmp_path
    )
    base, names = str(tmp_path), ["q_proj", "down_proj"]
    adapter = write_adapter(base, auto="AutoModelForImageTextToText", target_modules=names)
    assert_like_peft(in_torch(base), base, adapter)


def test_an_adapter_that_does_not_fit_the_model_is_refused_by_name():
    runner = in_torch(family_folder("llama-3"))
    shape = r"another model: it gives model.layers.0.self_attn.k_proj the shape \[64, 64\].*32, 64"
    with pytest.raises(ModelError, match=shape):
        load(runner, 0, write_adapter(family_folder("llama-2"), target_modules=["k_proj"]))
    with pytest.raises(ModelError, match=r"changes model.layers.0.mlp.gate_up_proj, which is no"):
        load(runner, 0, write_adapter(family_folder("phi3"), target_modules=["gate_up_proj"]))


@pytest.mark.parametrize("name", ["llama-3", "qwen3.5-moe"])
def test_the_memory_that_is_planned_for_slots_is_about_what_they_take(name):
    model = in_torch(family_folder(name)).kernels.model
    taken = sum(site.downs.nbytes + site.ups.nbytes for site in model.adapters.sites)
    assert 0.8 < ROOM.num_bytes(model.config, 4) / taken < 1.2


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """The interpreter takes a second for each."""
    return write_family(tmp_path_factory.mktemp("one-layer"), "llama-3", num_hidden_layers=1)


@pytest.mark.slow
def test_one_graph_serves_every_mix_of_adapters(gpu, monkeypatch, one_layer):
    runner = fused_runner(gpu, one_layer, graphs=[30], adapters=ROOM, thin_products=False)
    monkeypatch.delattr(GpuKernels, "begin")  # so that no step can run without a graph
    wide = write_adapter(one_layer, 1, r=20, target_modules=["k_proj", "up_proj"])
    assert_like_peft(runner, one_layer, write_adapter(one_layer, size=0.2), wide)


def test_a_step_without_adapters_launches_what_it_does_with_lora_off(gpu, monkeypatch):
    launched = []
    monkeypatch.setattr(
        Launcher,
        "__call__",
        lambda _, function, grid, *values, **options: launched[-1].append(
            (function, grid, options)
        ),
    )
    for room in (None, ROOM):
        launched.append([])
        runner = fused_runner(gpu, family_folder("llama-3"), adapters=room)
        runner.launch(probe_steps.plan_of(runner.info, probe_steps.FEW_TOKENS))
    assert launched[0] and launched[0] == launched[1]


@sweep("depth", [24, 600])
def test_the_kernels_split_deep_inputs_and_match_plain_torch(gpu, torch_dtype, depth):
    slots = TorchAdapters(ROOM, gpu.where, torch_dtype)
    parts = [Provenance.of(str(n), (150, depth), range(n), range(depth)) for n in (140, 5)]
    site = slots.add(Provenance.join(parts))
    slots.make_up()
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.array([0] * 17 + [1] * 2 + [NO_ADAPTER] * 2, np.int32))
    x = torch.from_numpy(rng.normal(size=(24, depth))).to(gpu.where, torch_dtype)
    out = x.new_ones((24, 145))
    lora.adapt(Launcher(), *gpu.upload(lora.list_tiles(owners)), site, x, out)
    expected = torch.ones((24, 145), dtype=torch.float64, device=gpu.where)
    for row, slot in enumerate(owners.tolist()):
        for start, stop, module in site.runs if slot != NO_ADAPTER else ():
            low = site.downs[slot, module].double() @ x[row].double()
            expected[row, start:stop] += low @ site.ups[slot, :, start:stop].double()
    assert row_error(out, expected) < 4 * torch.finfo(torch_dtype).eps
