import pytest
import torch

from warmfleet.core.errors import ModelError
from warmfleet.workers.gpu import driver


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(card="0x10de", driver_cuda=None, torch_cuda="13.0"):
        (tmp_path / "0000:01:00.0").mkdir()
        (tmp_path / "0000:01:00.0" / "vendor").write_text(f"{card}\n")
        (tmp_path / "0000:01:00.0" / "class").write_text("0x030200\n")
        monkeypatch.setattr(driver, "_PCI_DEVICES", tmp_path)
        monkeypatch.setattr(driver, "_driver_cuda_version", lambda: driver_cuda)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    return set_up


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({}, "NVIDIA GPU has no driver"),
        ({"driver_cuda": (13, 0), "torch_cuda": None}, "not a CUDA build"),
    ],
)
def test_a_gpu_that_cannot_be_reached_is_named_as_such(machine, caplog, facts, cause):
    machine(**facts)
    assert driver.count_gpus("cpu") == 0 and not caplog.text
    assert driver.count_gpus("auto") == 0 and cause in caplog.text
    with pytest.raises(ModelError, match=cause):
        driver.count_gpus("cuda")


def test_a_machine_with_no_nvidia_card_is_no_cause_for_a_warning(machine, caplog):
    machine(card="0x8086")
    assert driver.count_gpus() == 0 and not caplog.text
    with pytest.raises(ModelError, match="has no CUDA device"):
        driver.count_gpus("cuda")


def test_a_driver_older_than_torchs_cuda_is_refused_by_name(machine):
    machine(driver_cuda=(12, 8))
    with pytest.raises(
        ModelError, match=r"too old: it supports CUDA 12\.8.* \(driver 580 or later\)"
    ):
        driver.count_gpus()


def test_a_newer_driver_will_do(machine):
    machine(driver_cuda=(13, 0), torch_cuda="12.8")
    assert driver.count_gpus() == 2
