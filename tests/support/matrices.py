"""Random matrices in each form, whose products with values of about 1 are about 1."""

import numpy as np
from ml_dtypes import float8_e4m3fn, float8_e8m0fnu

from warmfleet.models.matrix import Matrix

FORMS = ("float", "fp8", "block-fp8", "int4", "act-order", "mxfp4", "nvfp4")


def random_matrix(form, outputs, inputs, seed=0, group=32):
    rng, size = np.random.default_rng(seed), inputs**-0.5
    groups = (outputs, -(-inputs // group))
    if form == "float":
        return Matrix(rng.normal(0, size, (outputs, inputs)).astype(np.float16))
    scales = rng.uniform(0.5, 1.5, groups).astype(np.float32) * size
    if form.endswith("fp8"):
        values = rng.normal(0, 64, (outputs, inputs)).astype(float8_e4m3fn)
        return (
            Matrix(values, scales[:, 0] / 64)
            if form == "fp8"
            else Matrix(values, scales / 64, group)
        )
    pairs = rng.integers(0, 256, (outputs, inputs // 2), np.uint8)
    if form == "mxfp4":
        return Matrix(pairs, (scales / 3).astype(float8_e8m0fnu), group)
    if form == "nvfp4":
        row_scales = rng.uniform(0.5, 1.5, outputs).astype(np.float32) * size / 100
        codes = rng.uniform(0, 60, groups).astype(float8_e4m3fn)
        codes[::5, 0] = 2**-8  # a subnormal one
        return Matrix(pairs, codes, group, row_scales=row_scales)
    matrix = Matrix(
        pairs, (scales / 6).astype(np.float16), group, rng.integers(0, 16, groups, np.uint8)
    )
    if form == "int4":
        return matrix
    return matrix.regrouped(np.arange(inputs), rng.permutation(inputs) // group)
