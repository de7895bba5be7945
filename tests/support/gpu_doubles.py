"""A GPU made of CPU tensors: `torch.cuda` replaced by doubles that keep its real signatures."""

import contextlib
import inspect
from unittest import mock

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)

from warmfleet.workers.runner import build, device

GIB = 1 << 30
_SYNCHRONISING = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "lift_fresh")


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the memory that they had, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.num_replays = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in _SYNCHRONISING, f"{name} needs the host, which a capture does not allow"
        return self.record(function, args, kwargs or {})

    def record(self, function, args, kwargs):
        result = function(*args, **kwargs)
        self.operations.append((function, (args, kwargs), result))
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


def kernel(function, *args, **kwargs):
    """Calls a library's kernel, which a capture records as one operation."""
    graph = _get_current_dispatch_mode()
    if not isinstance(graph, RecordedGraph):
        return function(*args, **kwargs)
    with _disable_current_modes():
        return graph.record(function, args, kwargs)


class _PretendGpu(device.Gpu):
    def __init__(self, index):
        super().__init__(index)
        self.where = torch.device("cpu")

    host_buffer = device.Device.host_buffer


def pretend_gpu(monkeypatch, capability=(9, 0), free=8 * GIB, total=8 * GIB, peak=GIB // 4):
    """Makes `build_runner` see one GPU. Returns the list that captured graphs are added to."""
    graphs = []

    def new_graph():
        graphs.append(RecordedGraph())
        return graphs[-1]

    def double(name, behaviour):
        real = inspect.signature(getattr(torch.cuda, name))

        def call(*args, **kwargs):
            real.bind(*args, **kwargs)
            return behaviour(*args) if callable(behaviour) else behaviour

        monkeypatch.setattr(torch.cuda, name, call)

    stream = mock.NonCallableMock(spec=["synchronize"])
    for name, behaviour in {
        "get_device_name": "Pretend GPU",
        "get_device_capability": capability,
        "set_device": None,
        "device": contextlib.nullcontext(),
        "Stream": stream,
        "stream": contextlib.nullcontext(),
        "current_stream": stream,
        "graph_pool_handle": (0, 1),
        "CUDAGraph": new_graph,
        "graph": lambda graph: graph,
        "empty_cache": None,
        "mem_get_info": (free, total),
        "reset_peak_memory_stats": None,
        "max_memory_reserved": GIB + peak,
        "memory_reserved": GIB,
    }.items():
        double(name, behaviour)
    monkeypatch.setattr(device, "Gpu", _PretendGpu)
    monkeypatch.setattr(build, "count_gpus", lambda device: int(device != "cpu"))
    return graphs
