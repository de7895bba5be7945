"""torch's FP8 products, for a CPU, which has no kernel for most of them.

Each first gives its arguments to torch's own checks, on the meta device, and then widens them.
"""

import torch
from torch.nn import functional

_scaled_mm = functional.scaled_mm
_scaled_grouped_mm = torch._scaled_grouped_mm


def install(monkeypatch):
    monkeypatch.setattr(functional, "scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)


def scaled_mm(a, b, a_scales, a_recipe, b_scales, b_recipe):
    _scaled_mm(_meta(a), _meta(b), _meta(a_scales), a_recipe, _meta(b_scales), b_recipe)
    if a_recipe == functional.ScalingType.BlockWise1x128:
        assert len(a) % 4 == 0, "cuBLAS wants a multiple of 4 rows"
        a_scales = a_scales.repeat_interleave(128, 1)
        b_scales = b_scales.repeat_interleave(128, 1).T
    return ((a.float() * a_scales) @ (b.float() * b_scales)).bfloat16()


def scaled_grouped_mm(a, b, a_scales, b_scales, ends, *, out_dtype):
    _scaled_grouped_mm(*map(_meta, (a, b, a_scales, b_scales, ends)), out_dtype=out_dtype)
    wide_b = (b.mT.float() * b_scales[:, :, None]).mT
    return functional.grouped_mm(a.float() * a_scales[:, None], wide_b, offs=ends).to(out_dtype)


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
