"""Each further rule of attention, on a CPU and on the fused kernels, against plain torch.

A Llama is given the rule. The families that have it hold plain torch to transformers.
"""

from dataclasses import replace

import numpy as np
import pytest

from support.families import write_family
from support.stepping import plan_of, random_prompts, small_options, tables_for
from support.sweeps import sweep
from support.torch_runners import fused_runner, plain_runner
from warmfleet.models.config import QueryTemperature, Rope
from warmfleet.models.families.llama import Llama
from warmfleet.workers.runner.base import run_step
from warmfleet.workers.start.build import build_runner

PROMPTS = random_prompts(30, 5)
IMAGES = [range(3, 9), range(20, 26)]  # in the first prompt
# The positions that the two prompts reach, step by step. No step ends inside an image.
STEPS = [(18, 4), (29, 5)]
RNG = np.random.default_rng(0)
SHAPES = {
    "chunked": {"window": 7, "is_chunked": True},
    "sees-ahead": {"sees_ahead": True},
    "window-sees-ahead": {"sees_ahead": True, "window": 4},
    "first-key": {"first_key": 1},
    "temperature": {"temperature": QueryTemperature(0.5, 4, offset=1), "rope": Rope(())},
    "m-rope": {"rope": Rope((1.0, 0.5, 0.3, 0.2, 0.1), axes=(0, 1, 2, 0, 2))},
}
SPECS = {"wide-norms": {"wide_norms": tuple(RNG.normal(1, 0.3, n).astype("f4") for n in (64, 32))}}
RULES = [*SHAPES, *SPECS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("llama"), "llama-3", num_hidden_layers=1)


def give_rule(monkeypatch, name):
    shape, spec = Llama.attention_shape, Llama.attention_spec
    changes = SHAPES.get(name, {}), SPECS.get(name, {})
    monkeypatch.setattr(Llama, "attention_shape", lambda *a: replace(shape(*a), **changes[0]))
    monkeypatch.setattr(Llama, "attention_spec", lambda *a: replace(spec(*a), **changes[1]))


def hidden_states(runner):
    """Every token's, from steps in which the first prompt has two images."""
    tables, found = tables_for(runner.info, PROMPTS, 0), []
    for starts, ends in zip([(0, 0), *STEPS], STEPS, strict=False):
        chunks = [prompt[:end] for prompt, end in zip(PROMPTS, ends, strict=True)]
        plan = plan_of(runner.info, chunks, starts, tables)
        positions, last_seen = plan.positions, plan.positions.copy()
        for image in IMAGES:
            last_seen[: plan.query_starts[1]][np.isin(range(starts[0], ends[0]), image)] = image[-1]
        plan = replace(
            plan,
            last_seen=last_seen,
            rotary_positions=np.stack([positions // 4, positions % 5, positions // 2]),
            hidden_rows=np.arange(len(positions), dtype=np.int32),
        )
        found.append(run_step(runner, plan).hidden_states)
    return np.concatenate(found)


@pytest.mark.parametrize("name", RULES)
def test_on_a_cpu(folder, monkeypatch, name):
    without = hidden_states(plain_runner(folder))
    give_rule(monkeypatch, name)
    expected = hidden_states(plain_runner(folder))
    assert np.abs(expected - without).max() > 0.1
    runner = build_runner(small_options(folder, device="cpu"))
    np.testing.assert_allclose(hidden_states(runner), expected, atol=1e-4)


@sweep(("name", "exact"), [(name, exact) for exact in (False, True) for name in RULES], quick=2)
def test_in_a_graph_on_a_gpu(gpu, folder, monkeypatch, name, exact):
    give_rule(monkeypatch, name)
    runner = fused_runner(gpu, folder, graphs=[24], exact=exact, thin_products=False)
    np.testing.assert_allclose(
        hidden_states(runner), hidden_states(plain_runner(folder)), atol=1e-4
    )
