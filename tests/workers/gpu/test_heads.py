"""Prediction heads on a torch device, whose steps overlap: in plain torch, and in our kernels."""

import functools

import pytest

from support.families import edit_tensors
from support.gpu_doubles import HAS_GPU, pass_start_checks, pretend_gpu
from support.heads import (
    Eagle,
    Mtp,
    StreamsMtp,
    assert_drafts_well,
    converse,
    drop_head,
    use_plain_torch,
    with_head,
)
from support.stepping import random_prompts
from warmfleet.models import open_checkpoint
from warmfleet.workers.gpu.proof import Proof

ON_GPU = {"device": "cuda", "max_model_len": 128}
HEADS = {
    "mtp": lambda folder: Mtp(folder, "qwen3.5", num_hidden_layers=2),
    "eagle": lambda folder: Eagle(folder, "llama-3", "original", num_hidden_layers=3),
    "latent": lambda folder: Mtp(folder, "deepseek-v3"),
    "sparse": lambda folder: Mtp(folder, "glm-5"),
    "nemotron": lambda folder: Mtp(folder, "nemotron-3"),
    "streams": StreamsMtp,
}


@pytest.fixture
def in_plain_torch(monkeypatch):
    use_plain_torch(monkeypatch)


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[] if kind == "latent" else pytest.mark.slow) for kind in HEADS],
)
@pytest.mark.usefixtures("in_plain_torch")
def test_a_head_in_plain_torch_guesses_as_its_paper_does(tmp_path, kind):
    head = HEADS[kind](tmp_path)
    driver = with_head(head, **ON_GPU)
    converse(driver, num_tokens=12)
    assert_drafts_well(driver)
    assert driver.worst_error(head, most=20) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "exact"),
    [("mtp", False), ("eagle", True), ("latent", False), ("sparse", False), ("streams", False)],
)
def test_a_head_in_our_kernels_guesses_as_its_paper_does(tmp_path, monkeypatch, kind, exact):
    head = HEADS[kind](tmp_path)
    if not HAS_GPU:  # The interpreter is too slow for the checks, which other tests run.
        cuda = pretend_gpu(monkeypatch)
        cuda.runs_kernels = False
        pass_start_checks(monkeypatch)
        monkeypatch.setattr(Proof, "find_inequality", lambda *_: None)
    driver = with_head(head, exact=exact, **ON_GPU)
    assert "Triton" in driver.runner.info.description
    if not HAS_GPU:
        cuda.runs_kernels = True
    for seed, prompt in enumerate(random_prompts(2, 9, shared=16)):
        driver.submit(prompt, 7, temperature=1.0, seed=seed)
    driver.run()
    assert driver.stats.accepted_tokens
    assert driver.worst_error(head) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "write", [functools.partial(Mtp, name="glm-4.5"), StreamsMtp], ids=["mtp", "streams"]
)
@pytest.mark.usefixtures("in_plain_torch")
def test_new_weights_bring_their_head_or_keep_the_old_one(tmp_path, device, write):
    old = write(tmp_path / "old")
    new = write(tmp_path / "new", seed=7)
    driver = with_head(old, **ON_GPU | {"device": device})
    driver.runner.stage_weights(open_checkpoint(new.folder))()
    converse(driver, num_tokens=8)
    assert driver.worst_error(new, most=8) < 1e-3 < driver.worst_error(old, most=8)

    edit_tensors(tmp_path / "new", drop_head)
    driver.runner.stage_weights(open_checkpoint(new.folder))()
    driver.generate([7, 8], 8)
    assert driver.worst_error(new) < 1e-3
