"""Linear layers on a torch device, in 16 or 32 bits or in FP8."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmfleet.workers.models.matrix import Matrix

_FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0
_FP8_ALIGNMENT = 16
FP8_TOLERANCE = 0.06  # Activations keep 3 bits of mantissa, which alone costs about 0.03.


def to_tensor(matrix: Matrix, device: torch.device, dtype: torch.dtype) -> Tensor:
    values = matrix.values if matrix.scales is None else matrix.float32()
    tensor = torch.from_numpy(values)
    return (tensor.view(torch.bfloat16) if values.dtype == np.uint16 else tensor).to(device, dtype)


class Linear:
    """An FP8 matrix stays in 8 bits, and each token's activations are scaled to FP8 to meet it."""

    def __init__(self, weight: Tensor, scales: Tensor | None = None) -> None:
        self.weight = weight  # [outputs, inputs]
        self._scales = scales  # [1, outputs]

    @classmethod
    def load(cls, matrix: Matrix, device: torch.device, dtype: torch.dtype) -> "Linear":
        if matrix.scales is None or any(n % _FP8_ALIGNMENT for n in matrix.values.shape):
            return cls(to_tensor(matrix, device, dtype))
        weight = torch.from_numpy(matrix.values).to(device).view(_FP8)
        return cls(weight, torch.from_numpy(matrix.scales).to(device)[None])

    def __call__(self, x: Tensor) -> Tensor:
        if self._scales is None:
            return functional.linear(x, self.weight)
        scales = x.abs().amax(-1, keepdim=True).float().clamp_(min=1e-12) / _FP8_MAX
        narrow = (x / scales).clamp_(-_FP8_MAX, _FP8_MAX).to(_FP8)
        out = torch._scaled_mm(
            narrow, self.weight.T, scale_a=scales, scale_b=self._scales, out_dtype=torch.bfloat16
        )
        return out.to(x.dtype)


@torch.inference_mode()
def fp8_error(device: torch.device, dtype: torch.dtype) -> float:
    """The relative error of a product in FP8, against the same weights widened."""
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 120, (96, 256), np.uint8) | rng.choice(
        np.array([0, 128], np.uint8), (96, 256)
    )
    matrix = Matrix(bits, rng.uniform(1e-4, 1e-2, 96).astype(np.float32))
    x = torch.from_numpy(rng.normal(size=(5, 256)) * rng.uniform(0.1, 10, (5, 1))).to(device, dtype)
    expected = x.float() @ to_tensor(matrix, device, torch.float32).T
    error = Linear.load(matrix, device, dtype)(x) - expected
    return float((error.norm(dim=1) / expected.norm(dim=1)).max())
