"""Launches the kernels of Mamba-2, the short convolution and NVFP4, for the machine-code scan."""

import functools
from types import SimpleNamespace

import torch

from warmfleet.models.builder import Activation
from warmfleet.models.mixers.recurrent import NO_STEP_LIMIT, GroupNorm, Mamba2Shape, ShortConvShape
from warmfleet.workers.gpu import linear
from warmfleet.workers.gpu.launch import Launcher
from warmfleet.workers.gpu.mamba import Mamba2Kind, ShortConvKind
from warmfleet.workers.gpu.mixers import KindContext, KindStep
from warmfleet.workers.torch.mamba import Mamba2Layer, ShortConvLayer
from warmfleet.workers.torch.matrix import TorchMatrix
from warmfleet.workers.torch.ops import Projection

_empty = functools.partial(torch.empty, device="meta")
_VECTOR = _empty(128)


def _run(kind, layer, width, gpu, launch):
    layout = SimpleNamespace(groups=SimpleNamespace(tail_width=200))
    config = SimpleNamespace(recurrents={0: layer.shape})
    model = SimpleNamespace(config=config, layout=lambda block_size: layout)
    context = KindContext(model, gpu, 16, 9, 9, 9, launch.is_exact)
    state = SimpleNamespace(state_rows=_empty(9, 5, layer.shape.row_size))
    step = KindStep(launch, None, state, None)
    kind(context).run(step, layer, _empty(9, width, dtype=torch.bfloat16))


def mamba(shape, is_split, gpu, launch):
    norm = GroupNorm(1e-5, shape.inner_size // shape.num_groups, shape.num_groups, 0, is_split)
    layer = Mamba2Layer(0, shape, *[_VECTOR] * 5, NO_STEP_LIMIT, norm, _VECTOR, lambda part: part)
    _run(Mamba2Kind, layer, shape.inner_size + shape.num_channels + shape.num_heads, gpu, launch)


def short_conv(gpu, launch):
    """LFM2-1.2B's."""
    layer = ShortConvLayer(0, ShortConvShape(2048, 3), _VECTOR, _VECTOR)
    _run(ShortConvKind, layer, 3 * 2048, gpu, launch)


def nvfp4_experts(gpu, launch):
    """The inward product of Nemotron 3 Nano's, which has no gate."""
    weight = TorchMatrix(
        _empty(128, 1856, 2688 // 2, dtype=torch.uint8),
        _empty(128, 2688 // 16, 1856, dtype=torch.float8_e4m3fn),
        group=16,
        row_scales=_empty(128, 1856),
    )
    projection = Projection(weight, activation=Activation("relu2"))
    rows = linear.RowsByExpert(_empty(128, dtype=torch.int32), _empty(54, dtype=torch.int32))
    x = _empty(9, 2688, dtype=torch.bfloat16)
    for tile_rows in linear.TILE_ROWS:
        linear.ProductKernel(gpu)(launch, tile_rows, projection, x, experts=rows)


_NEMOTRON_3 = Mamba2Shape(64, 64, 8, 128, 4)
PARTS = {
    "mamba": functools.partial(mamba, _NEMOTRON_3, False),
    # One of two ranks of Granite 4 H Small, and Nemotron-H 56B with its larger state.
    "split-mamba": functools.partial(mamba, Mamba2Shape(64, 64, 1, 128, 4), True),
    "large-mamba": functools.partial(mamba, Mamba2Shape(256, 64, 8, 256, 4), False),
    "exact-mamba": lambda gpu, _: mamba(_NEMOTRON_3, False, gpu, Launcher(is_exact=True)),
    "short-conv": short_conv,
    "nvfp4-experts": nvfp4_experts,
}
