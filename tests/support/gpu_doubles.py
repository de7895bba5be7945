"""A GPU made of CPU tensors: Triton's interpreter, and strict doubles for `torch.cuda`.

Beside wrong values it catches a read of memory that nothing wrote, a graph that needs the host,
and pinned memory that is used while its copy is queued.
"""

import contextlib
import inspect
import types

import numpy as np
import torch
import triton
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from triton.runtime import interpreter

from support import fp8_products
from support.interpreter import StrictInterpreter
from warmfleet.workers.gpu import checks, device
from warmfleet.workers.runner.startup import Deviation
from warmfleet.workers.start import build

GIB = 1 << 30
HAS_GPU = torch.cuda.is_available()
_SYNCHRONISING = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh")
_copy, _to = torch.Tensor.copy_, torch.Tensor.to


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the memory that they had, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.num_replays = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in _SYNCHRONISING, f"{name} needs the host, which a capture does not allow"
        result = function(*args, **kwargs or {})
        self.operations.append((function, (args, kwargs or {}), result))
        return result

    def replay(self):
        self.num_replays += 1
        fresh = {}
        for function, arguments, result in self.operations:
            args, kwargs = _pytree.tree_map_only(
                torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), arguments
            )
            outputs = _pytree.tree_leaves(function(*args, **kwargs))
            fresh.update(zip(map(id, _pytree.tree_leaves(result)), outputs, strict=True))

    def reset(self):
        self.operations = None


class _Stream:
    """Its copies from and to pinned memory end only when something waits for them."""

    def __init__(self):
        self.queued, self.num_ended = [], 0

    def copy(self, target, source, to_host):
        values = source.clone()
        if to_host:
            target.view(torch.uint8).fill_(0xFF)
            self.queued.append(lambda: _copy(target, values))
        else:
            _copy(target, source)
            self.queued.append(lambda: np.testing.assert_array_equal(source, values, "overwritten"))
        return target

    def synchronize(self, count=None):
        with torch.inference_mode():
            while self.queued and (count is None or self.num_ended < count):
                self.queued.pop(0)()
                self.num_ended += 1


class PretendCuda:
    def __init__(self, monkeypatch, capability, memory, peak):
        self.graphs = []
        self.runs_kernels = True
        self.is_faster = True  # whether each way that start-up times is
        self._streams, self._pinned = [_Stream()], {}
        self.registered, self.pin_error = {}, 0  # sizes by address; what pinning returns
        self._interpreter = StrictInterpreter(monkeypatch)
        fp8_products.install(monkeypatch)
        cuda = self

        class Event:
            def __init__(self, blocking):
                assert blocking

            def record(self):
                self.stream = cuda._streams[-1]
                self.count = self.stream.num_ended + len(self.stream.queued)

            def synchronize(self):
                self.stream.synchronize(self.count)

        class Gpu(device.Gpu):
            num_timed = 0

            def __init__(self, index):
                super().__init__(index)
                self.where = torch.device("cpu")

            def seconds(self, work):
                self.num_timed += 1
                return 2.0 - (self.num_timed % 2 == cuda.is_faster)

        self.properties = properties = types.SimpleNamespace(
            name="Pretend GPU",
            major=capability[0],
            minor=capability[1],
            multi_processor_count=4,
            shared_memory_per_block_optin=227 << 10,
        )
        for name, behaviour in {
            "get_device_properties": properties,
            "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"],
            "set_device": None,
            "cudart": types.SimpleNamespace(
                cudaHostRegister=self._register, cudaHostUnregister=self.registered.pop
            ),
            "device": contextlib.nullcontext(),
            "Stream": lambda index: _Stream(),
            "stream": self._using,
            "current_stream": lambda: self._streams[-1],
            "graph_pool_handle": (0, 1),
            "CUDAGraph": self._new_graph,
            "graph": lambda graph: graph,
            "empty_cache": None,
            "mem_get_info": memory,
            "reset_peak_memory_stats": None,
            "max_memory_reserved": GIB + peak,
            "memory_reserved": GIB,
        }.items():
            monkeypatch.setattr(torch.cuda, name, _double(getattr(torch.cuda, name), behaviour))
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(device.Device, "mark", lambda _: self._streams[-1].synchronize)
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *a, **k: self._copy(*a, **k))
        monkeypatch.setattr(torch.Tensor, "to", lambda *a, **k: self._to(*a, **k))
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: self._is_pinned(tensor))
        for kind in (device.Gpu, device.Device):
            monkeypatch.setattr(kind, "host_buffer", self._pin)
        monkeypatch.setattr(device, "Gpu", Gpu)
        monkeypatch.setattr(build, "count_gpus", lambda device: int(device != "cpu"))
        monkeypatch.setattr(
            interpreter.InterpretedFunction, "run", lambda *a, **k: self._launch(*a, **k)
        )
        for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty")):
            monkeypatch.setattr(owner, name, self._poisoning(getattr(owner, name)))

    def _new_graph(self):
        self.graphs.append(RecordedGraph())
        return self.graphs[-1]

    @contextlib.contextmanager
    def _using(self, stream):
        self._streams.append(stream)
        try:
            yield
        finally:
            self._streams.pop()

    def _pin(self, num_bytes):
        buffer = torch.empty(num_bytes, dtype=torch.uint8)
        self._pinned[buffer.data_ptr()] = buffer
        return buffer

    def _register(self, address, num_bytes, flags):
        if not self.pin_error:
            self.registered[address] = num_bytes
        return self.pin_error

    def _is_pinned(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return address in self._pinned or any(
            start <= address < start + size for start, size in self.registered.copy().items()
        )

    def _copy(self, target, source, non_blocking=False):
        if not (non_blocking and source.numel()):
            return _copy(target, source)
        assert self._is_pinned(target) != self._is_pinned(source), "it would block"
        return self._streams[-1].copy(target, source, self._is_pinned(target))

    def _to(self, tensor, *args, non_blocking=False, **kwargs):
        if non_blocking:
            return self._copy(torch.empty_like(tensor), tensor, True)
        return _to(tensor, *args, **kwargs)

    def _poisoning(self, allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point():
                return tensor.fill_(torch.nan)
            # No kernel will write it now, and torch may index with it.
            is_unwritten = not self.runs_kernels or _get_current_dispatch_mode()
            return tensor.zero_() if is_unwritten else tensor

        return poisoned

    def _launch(self, function, *args, **kwargs):
        if isinstance(graph := _get_current_dispatch_mode(), RecordedGraph):
            graph.operations.append((self._launch, ((function, *args), kwargs), None))
            return
        assert callable(kwargs["grid"]) or min(kwargs["grid"]) > 0
        if self.runs_kernels:
            with _disable_current_modes():
                self._interpreter.run(function, *args, **kwargs)


def _double(real, behaviour):
    signature = inspect.signature(real)

    def call(*args, **kwargs):
        signature.bind(*args, **kwargs)
        is_function = isinstance(behaviour, types.FunctionType | types.MethodType)
        return behaviour(*args) if is_function else behaviour

    # A library that is imported meanwhile may name a class in an annotation.
    return (
        type(real.__name__, (), {"__new__": lambda _, *a, **k: call(*a, **k)})
        if isinstance(real, type)
        else call
    )


def note_kernel_forms(monkeypatch):
    """Returns a set that gains an entry with each launch for which Triton would compile."""
    forms, kind = set(), triton.JITFunction if HAS_GPU else interpreter.InterpretedFunction
    run = kind.run

    def form_of(value, annotation):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        return type(value) if annotation is int or isinstance(value, float) else value

    def noting(function, *args, grid, **kwargs):
        annotations = function.fn.__annotations__.values()
        forms.add((function.fn.__name__, *map(form_of, args, annotations), *sorted(kwargs.items())))
        return run(function, *args, grid=grid, **kwargs)

    monkeypatch.setattr(kind, "run", noting)
    return forms


def pass_start_checks(monkeypatch):
    """Has a start's comparisons with plain torch pass without running."""
    for name in ("kernel_deviation", "sampler_deviation", "graph_deviation"):
        monkeypatch.setattr(checks, name, lambda *_: Deviation(0.0, 0.1))


def pretend_gpu(monkeypatch, capability=(9, 0), free=8 * GIB, total=8 * GIB, peak=GIB // 4):
    """Makes `build_runner` see one GPU."""
    return PretendCuda(monkeypatch, capability, (free, total), peak)
