"""Staged weights change nothing until they are swapped in, and then everything."""

import pytest

from support.engines import Driver, tokens
from support.families import trained, write_family
from support.stepping import assert_like_transformers, random_prompts, small_options
from support.torch_runners import plain_runner
from warmfleet.core.errors import ModelError
from warmfleet.models import open_checkpoint
from warmfleet.workers.start.build import build_runner

RUNNERS = {
    "cpu": lambda folder: build_runner(small_options(folder, device="cpu")),
    "torch": plain_runner,
    "transformers": lambda folder: build_runner(
        small_options(folder, device="cpu", model_impl="transformers")
    ),
}


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("cpu", "gemma-4"),
        ("cpu", "qwen3.5-moe"),
        ("torch", "gemma-4"),
        ("torch", "gpt-oss"),
        ("torch", "qwen3.5-moe"),
        ("transformers", "qwen3"),
    ],
)
def test_every_weight_is_replaced(kind, family, tmp_path):
    old = write_family(tmp_path / "old", family)
    new, runner, prompts = trained(old, tmp_path / "new"), RUNNERS[kind](old), random_prompts(9)
    impl = "transformers" if kind == "transformers" else "auto"
    swap = runner.stage_weights(open_checkpoint(new, impl=impl))
    assert_like_transformers(runner, old, prompts, num_tokens=2)
    swap()
    assert_like_transformers(runner, new, prompts, num_tokens=2)


def test_what_a_graph_has_built_in_cannot_change(tmp_path):
    old = write_family(tmp_path / "old", "gemma-4")
    with pytest.raises(ModelError, match="layer_scalar"):
        plain_runner(old).stage_weights(open_checkpoint(trained(old, tmp_path / "new", but=())))


@pytest.mark.parametrize("finishes_late", [False, True])
def test_an_engine_runs_no_request_on_other_weights_than_it_began_on(finishes_late):
    driver = Driver(finishes_late=finishes_late, host_blocks=8)
    running = driver.submit(tokens(40), 20)
    for _ in range(3):
        driver.step()
    driver.engine.expect_weights(1)
    late = driver.generate(tokens(40))
    assert "replaced" in running.failure.message and "replaced" in late.failure.message
    assert not driver.index and not late.tokens
