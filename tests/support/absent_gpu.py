"""A GPU that is not there, on which a worker really starts and launches.

Its memory is torch's meta device. Triton compiles each kernel for it, and its real launcher hands
every launch to a stub of the driver. Nothing is computed, so the start-up checks all pass. Use it
in a process of its own, where Triton is not interpreting.
"""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from warmfleet.core.jit import cache_root
from warmfleet.workers.gpu import checks, compared_step, device, probe_steps, proof
from warmfleet.workers.runner.startup import Deviation
from warmfleet.workers.start import build
from warmfleet.workers.torch import reference
from warmfleet.workers.torch.device import Device

SHARED_MEMORY_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
_STUB_SOURCE = Path(__file__).with_name("stub_driver.c")


class AbsentGpu(Device):
    """An H100's sizes, with the compute capability that `install` was given."""

    name = "Absent GPU"
    num_processors = 132
    capability = shared_memory_bytes = None

    def __init__(self, index=0):
        self.where = torch.device("meta")
        self._num_timed = 0

    def oldest_capability(self):
        return (8, 0)

    def download(self, tensor):
        """Gives numbers that any vocabulary has as tokens."""
        return torch.randint(300, 2000, tensor.shape, dtype=tensor.dtype).numpy()

    def memory(self):
        return 79 << 30, 79 << 30

    def peak_bytes(self, work):
        work()
        return 1 << 30

    def seconds(self, work):
        """Each way that start-up tries is faster, so that all of them are launched."""
        work()
        self._num_timed += 1
        return float(self._num_timed)

    def capture(self, works):
        for work in works:
            work()
        return [_Graph() for _ in works]


class _Graph:
    def replay(self):
        pass

    def reset(self):
        pass


class StubDriver:
    def __init__(self, library):
        self._library = library
        self.loaded = []  # each kernel, as Triton has compiled it

    @property
    def num_launches(self):
        return ctypes.c_long.in_dll(self._library, "stub_num_launches").value


def install(monkeypatch, capability=90):
    """Makes `build_runner` start on an absent GPU."""
    assert not triton.knobs.runtime.interpret
    stub = StubDriver(_load_stub(monkeypatch, capability))
    driver = nvidia.CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda index: 0
    driver.get_device_capability = lambda index: divmod(capability, 10)
    triton.runtime.driver.set_active(driver)
    load = triton.compiler.CompiledKernel._init_handles

    def load_and_note(kernel):
        if kernel.module is None:
            stub.loaded.append(kernel)
        load(kernel)

    monkeypatch.setattr(triton.compiler.CompiledKernel, "_init_handles", load_and_note)
    monkeypatch.setattr(AbsentGpu, "capability", divmod(capability, 10))
    monkeypatch.setattr(AbsentGpu, "shared_memory_bytes", SHARED_MEMORY_BYTES[capability])
    monkeypatch.setattr(device, "Gpu", AbsentGpu)
    monkeypatch.setattr(build, "count_gpus", lambda device: 1)

    # What needs values, which the meta device does not have.
    monkeypatch.setattr(checks, "worst", lambda comparisons: Deviation(0.0, 1.0))
    monkeypatch.setattr(checks, "fill", lambda state, plan: None)
    monkeypatch.setattr(proof, "first_false", lambda outcomes: None)
    monkeypatch.setattr(probe_steps, "fill", lambda state, plan: None)
    monkeypatch.setattr(compared_step, "_random", torch.empty_like)
    monkeypatch.setattr(reference.PlainKernels, "mix", lambda _, layer, x, *__: x.clone())
    monkeypatch.setattr(reference, "paged_attention", _unattended)
    return stub


def _load_stub(monkeypatch, capability):
    """Once it is loaded, its name resolves to it, also where a real driver is installed."""
    source = _STUB_SOURCE.read_bytes()
    folder = cache_root() / f"stub-driver-{hashlib.sha256(source).hexdigest()[:16]}"
    path = folder / "libcuda.so.1"
    if not path.exists():
        folder.mkdir(exist_ok=True)
        draft = folder / f"{os.getpid()}.so"
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
        subprocess.run(["cc", *flags, "-o", draft, _STUB_SOURCE], check=True)
        draft.rename(path)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    ctypes.c_int.in_dll(library, "stub_capability").value = capability
    ctypes.c_int.in_dll(library, "stub_shared_bytes").value = SHARED_MEMORY_BYTES[capability]
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(folder))
    return library


def _unattended(queries, keys, values, *_):
    return queries[..., : values.shape[-1]].clone()
