"""What the CPU that numba compiles for can do, and the shapes that follow from it."""

from numba.core import codegen, config

_FLAGS = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(flag[1:] for flag in _FLAGS.split(",") if flag.startswith("+"))

IS_X86 = "sse2" in FEATURES
HAS_BFLOAT16_DOT = "avx512bf16" in FEATURES
HAS_AMX = HAS_BFLOAT16_DOT and "amx-bf16" in FEATURES
HAS_FLOAT16 = "f16c" in FEATURES or "neon" in FEATURES

# Floats in a vector. On Arm one such vector is two of the 32 registers, which makes it AVX2's twin.
LANES = 16 if "avx512f" in FEATURES else 8
# A matrix product keeps TILE_ROWS x PANEL sums in registers, and takes DEPTH_STEP terms a turn.
PANEL = 2 * LANES
TILE_ROWS = 8 if LANES == 16 else 6
DEPTH_STEP = 4


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
