"""Finds the GPUs that this process can use, and says why a GPU that is there cannot be used."""

import ctypes
import logging
from pathlib import Path

from warmfleet.core.errors import ModelError

_log = logging.getLogger(__name__)

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA


def count_gpus(device: str = "auto") -> int:
    """How many GPUs a worker with this `--device` can use. Without a driver, torch is not imported.

    Raises `ModelError` for a driver that is too old, and for `cuda` where there is no GPU.
    """
    if device == "cpu":
        return 0
    count, obstacle = _probe()
    if not count and device == "cuda":
        raise ModelError(f"--device is cuda, but {obstacle or 'this machine has no CUDA device'}.")
    if obstacle:
        _log.warning("Running on the CPU, because %s.", obstacle)
    return count


def _probe() -> tuple[int, str | None]:
    driver_cuda = _driver_cuda_version()
    if driver_cuda is None:
        missing = (
            "this machine's NVIDIA GPU has no driver: libcuda.so.1 is not on the library path "
            "(in a container, ask the runtime for the GPU)"
        )
        return 0, missing if _has_nvidia_card() else None
    import torch

    if torch.version.cuda is None:
        return 0, f"torch {torch.__version__} is not a CUDA build"
    count = torch.cuda.device_count()  # It also counts GPUs whose driver is too old.
    needed = int(torch.version.cuda.partition(".")[0])
    if count and driver_cuda[0] < needed:
        wanted = _OLDEST_DRIVERS.get(needed)
        raise ModelError(
            f"The NVIDIA driver is too old: it supports CUDA {driver_cuda[0]}.{driver_cuda[1]}, "
            f"and torch {torch.__version__} needs CUDA {needed}"
            f"{f' (driver {wanted} or later)' if wanted else ''}; update the driver, install "
            f"torch's build for CUDA {driver_cuda[0]}, or use --device cpu."
        )
    return count, None


def _driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. None without a driver, or with only its stub."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )
