"""Makes Triton's interpreter stricter and quicker, and teaches it bfloat16.

Beside wrong values it then catches a kernel that leaves its arguments' memory.
"""

import numpy as np
import torch
import triton.language as tl
from ml_dtypes import bfloat16
from triton.runtime import Autotuner, interpreter

from warmfleet.workers.gpu import launch

_Builder = interpreter.InterpreterBuilder
_run = interpreter.InterpretedFunction.run
_patch_lang = interpreter._patch_lang
_patch_lang_tensor = interpreter._patch_lang_tensor
_numpy_dtype = interpreter._get_np_dtype


class StrictInterpreter:
    def __init__(self, monkeypatch):
        self._extents = np.zeros((0, 2), np.uint64)
        self._patched = {}
        monkeypatch.setattr(interpreter, "_patch_lang", self._patch_once)
        monkeypatch.setattr(interpreter, "_patch_lang_tensor", _with_scalar_indices)
        for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
            monkeypatch.setattr(_Builder, name, self._bounded(getattr(_Builder, name), mask_at))
        for name in ("gdc_wait", "gdc_launch_dependents"):  # Its launches are in turn anyway.
            monkeypatch.setattr(launch, name, lambda: None)
        # A library's kernels take their first setting, since there is nothing to time.
        monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1])
        monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
        _add_bfloat16(monkeypatch)

    def run(self, function, *args, **kwargs):
        self._patched = {}
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        # Parts of the pool's blocks, of rows and of heads have strides of their own.
        assert all(t.numel() and t[(0,) * (t.dim() - 1)].is_contiguous() for t in tensors)
        self._extents = np.array([_extent(each) for each in tensors], np.uint64)
        with np.errstate(all="ignore"):
            _run(function, *args, **kwargs)

    def _patch_once(self, function):
        """The interpreter would spend most of its time doing so again for each inner call."""
        if function.__module__ not in self._patched:
            self._patched[function.__module__] = _patch_lang(function)
        return self._patched[function.__module__]

    def _bounded(self, access, mask_at):
        def checked(builder, pointers, *args):
            is_used = np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)
            used = pointers.data[is_used]
            if used.size:
                is_inside = (self._extents[:, 0] <= used.min()) & (used.max() < self._extents[:, 1])
                assert is_inside.any(), "a kernel left its arguments' memory"
            return access(builder, pointers, *args)

        return checked


def tensor_range(*bounds):
    """`range`, for kernels that use a loop's index as the tensor that it is once compiled."""
    return (tl.full((), index, tl.int32) for index in range(*bounds))


def _extent(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _with_scalar_indices(tensor, scope):
    """Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 refuses."""
    _patch_lang_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _add_bfloat16(monkeypatch):
    """The interpreter keeps bfloat16 as integers, and multiplies those. ml_dtypes has the type."""

    def numpy_dtype(kind):
        is_bfloat16 = not isinstance(kind, tl.pointer_type) and kind.scalar == tl.bfloat16
        return np.dtype(bfloat16) if is_bfloat16 else _numpy_dtype(kind)

    def cast(builder, source, kind, *_):
        return interpreter.TensorHandle(source.data.astype(numpy_dtype(kind)), kind.scalar)

    def dot(builder, a, b, total, *_):
        """Adds 16 inputs at a time with one rounding, as matrix units do, whatever the tile."""
        lefts = a.data.astype(np.float64).reshape(len(a.data), -1, 16).transpose(1, 0, 2)
        rights = b.data.astype(np.float64).reshape(len(lefts), 16, -1)
        sums = total.data
        for product in lefts @ rights:
            sums = (sums + product).astype(np.float32)
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    def constant(builder, value):
        return interpreter.TensorHandle(np.array([value], bfloat16), tl.bfloat16)

    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    monkeypatch.setattr(_Builder, "cast_impl", cast)
    monkeypatch.setattr(_Builder, "create_dot", dot)
    monkeypatch.setattr(_Builder, "get_bf16", constant, raising=False)
