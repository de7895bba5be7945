"""The kernels of attention and of the gated delta rule, in chunks, against NumPy in one piece."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from support.attention import step_of
from warmfleet.models.builder import AttentionSpec, DeltaNetSpec
from warmfleet.models.config import AttentionShape, DeltaNetShape, Rope
from warmfleet.models.layout import KvPlace
from warmfleet.workers.cpu.attention import Attention
from warmfleet.workers.cpu.delta_net import DeltaStates
from warmfleet.workers.cpu.machine import activations
from warmfleet.workers.cpu.program import Threads
from warmfleet.workers.cpu.sizing import stored_head_size
from warmfleet.workers.runner.plan import StatePlan, WindowPlan

BLOCK, EPS, MAX_ROWS = 16, 1e-6, 800
# The lengths that three sequences reach, step by step.
STEPS = [(1, 100, 3), (2, 700, 40), (3, 701, 41), (150, 704, 42), (151, 705, 43)]
PLAIN = AttentionShape(4, 2, 24, Rope(tuple(0.5 ** np.arange(12))), scale=0.3)
RNG = np.random.default_rng(0)
SPECS = {
    "partial-rotary": AttentionSpec(0, replace(PLAIN, rope=Rope((1.0, 0.1, 0.01), factor=1.2))),
    "short-window": AttentionSpec(0, replace(PLAIN, window=5), sinks=RNG.normal(0, 2, 4)),
    "long-window": AttentionSpec(0, replace(PLAIN, window=600, num_kv_heads=1, soft_cap=2.0)),
    "chunked": AttentionSpec(0, replace(PLAIN, window=300, is_chunked=True)),
    "first-key": AttentionSpec(0, replace(PLAIN, first_key=1)),
    "sinks": AttentionSpec(0, replace(PLAIN, soft_cap=3.0), sinks=RNG.normal(4, 2, 4)),
    "norms-and-gate": AttentionSpec(
        0, PLAIN, tuple(RNG.normal(1, 0.3, (2, 24))), norms_values=True, is_gated=True
    ),
}


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def rms_norm(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + EPS)


def steps(tables):
    """Each step's plan, and which of all sequences' rows it takes."""
    starts = np.cumsum([0, *STEPS[-1]])
    for before, after in zip([(0, 0, 0), *STEPS], STEPS, strict=False):
        plan = step_of(BLOCK, np.subtract(after, before), after, tables)
        yield plan, plan.positions + np.repeat(starts[:-1], np.diff(plan.query_starts))


def by_sequence(function, *inputs):
    runs = (np.split(each.astype(float), np.cumsum(STEPS[-1])[:-1]) for each in inputs)
    return np.concatenate(list(map(function, *runs)))


def written_out_attention(spec, qkv, stored=lambda x: x):
    shape, count = spec.shape, len(qkv)
    heads = qkv.reshape(count, -1, shape.head_size)
    sizes = [shape.num_heads, shape.num_kv_heads, shape.num_kv_heads]
    q, k, v, gates = np.split(heads, np.cumsum(sizes), 1)
    if spec.head_norms:
        q, k = rms_norm(q) * spec.head_norms[0], rms_norm(k) * spec.head_norms[1]
    v = rms_norm(v) if spec.norms_values else v
    half, positions = len(shape.rope.frequencies), np.arange(count)
    angles = positions.astype("f4")[:, None, None] * np.array(shape.rope.frequencies, "f4")
    for x in (q, k):
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles.astype(float))
        x[..., : 2 * half] = np.concatenate([turned.real, turned.imag], 2) * shape.rope.factor
    k, v = (stored(x).repeat(shape.num_heads // shape.num_kv_heads, 1) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * shape.scale
    scores = shape.soft_cap * np.tanh(scores / shape.soft_cap) if shape.soft_cap else scores
    ages = positions[:, None] - positions
    is_seen = (ages >= 0) & (ages < (shape.window or count))
    if shape.is_chunked:
        is_seen &= positions[:, None] // shape.window == positions // shape.window
    is_seen &= (positions >= shape.first_key) | (ages == 0)
    weights = np.exp(scores) * is_seen
    sinks = 0 if spec.sinks is None else np.exp(spec.sinks)[:, None, None]
    out = (weights / (weights.sum(2, keepdims=True) + sinks)) @ v.transpose(1, 0, 2)
    return (out.transpose(1, 0, 2) * (sigmoid(gates) if spec.is_gated else 1)).reshape(count, -1)


def attend(spec, qkv, dtype=np.float32, num_threads=3):
    """Keys and values that have left a window are spoilt, as their block's next owner would."""
    shape, size = spec.shape, stored_head_size(spec.shape)
    tables = np.random.default_rng(0).permutation(3 * 45).astype(np.int32).reshape(3, 45)
    pool = np.zeros((tables.size, 64 + shape.num_kv_heads * 2 * BLOCK * size), dtype)
    heads = pool[:, 64:].reshape(len(pool), -1, BLOCK, size)
    threads, num_rows = Threads(num_threads), np.zeros(1, np.int64)
    attention = Attention(shape, EPS, pool, BLOCK, MAX_ROWS, threads, False)
    inputs, width = activations(MAX_ROWS, qkv.shape[1]), shape.num_heads * shape.head_size
    place = KvPlace(0 if shape.window else None, 64 * pool.itemsize)
    run = threads.program(attention.calls(spec, place, num_rows, inputs, False))
    found = np.zeros((len(qkv), width), np.float32)
    for plan, rows in steps(tables):
        if shape.window:
            firsts = (plan.positions[plan.query_starts[:-1]] + 1 - shape.window).clip(0)
            for table, first in zip(tables, firsts, strict=True):
                heads[table[np.arange(first) // BLOCK], :, np.arange(first) % BLOCK] = np.nan
            kept = [np.roll(t, -first) for t, first in zip(tables, firsts // BLOCK, strict=True)]
            windows = WindowPlan(firsts // BLOCK, np.array([kept]), plan.kv_slots[None])
            plan = replace(plan, windows=windows, block_tables=None, kv_slots=None)
        num_rows[0], inputs[: len(rows), : qkv.shape[1]] = len(rows), qkv[rows]
        attention.prepare(plan, plan.wanted_rows())
        run()
        found[rows] = attention.output[: len(rows), :width]
    assert not pool[:, :64].any()
    return found


def random_qkv(spec):
    shape = spec.shape
    num_heads = shape.num_heads * (1 + spec.is_gated) + 2 * shape.num_kv_heads
    size = (sum(STEPS[-1]), num_heads * shape.head_size)
    return np.random.default_rng(0).standard_normal(size, np.float32)


@pytest.mark.parametrize("num_threads", [1, 3])
@pytest.mark.parametrize("name", SPECS)
def test_attention_in_chunks_equals_attention_written_out(name, num_threads):
    spec, qkv = SPECS[name], random_qkv(SPECS[name])
    expected = by_sequence(lambda rows: written_out_attention(spec, rows), qkv)
    np.testing.assert_allclose(attend(spec, qkv, num_threads=num_threads), expected, atol=2e-5)


def test_an_fp8_pool_rounds_to_the_nearest_and_saturates():
    spec = AttentionSpec(0, replace(PLAIN, rope=Rope((0.0,) * 12)))
    qkv, codes = random_qkv(spec), np.arange(127, dtype=np.uint8).view(float8_e4m3fn).astype("f4")
    edges = np.concatenate([codes, (codes[1:] + codes[:-1]) / 2, [470, 1e9]])
    qkv[:, -48:] = np.random.default_rng(0).choice([*edges, *-edges], (len(qkv), 48))

    def stored(x):
        return x.clip(-448, 448).astype(float8_e4m3fn).astype(float)

    found = attend(spec, qkv, np.uint8)
    expected = by_sequence(lambda rows: written_out_attention(spec, rows, stored), qkv)
    np.testing.assert_allclose(found, expected, atol=2e-3)
    firsts = np.cumsum([0, *STEPS[-1][:-1]])  # which see one value each
    np.testing.assert_allclose(found[firsts], expected[firsts], rtol=1e-6)


def written_out_delta_rule(spec, qkvz, ba):
    shape, (count, heads) = spec.shape, (len(qkvz), spec.shape.num_value_heads)
    inputs = np.pad(qkvz[:, : shape.num_channels], ((shape.conv_size - 1, 0), (0, 0)))
    mixed = sum(spec.conv[:, j] * inputs[j : j + count] for j in range(shape.conv_size))
    keys = shape.num_key_heads * shape.key_size
    q, k, v = np.split(mixed * sigmoid(mixed), [keys, 2 * keys], 1)
    q, k = (
        x.reshape(count, -1, shape.key_size).repeat(heads // shape.num_key_heads, 1) for x in (q, k)
    )
    q, k = (x / np.sqrt((x**2).sum(2, keepdims=True) + 1e-6) for x in (q, k))
    v, z = (x.reshape(count, heads, -1) for x in (v, qkvz[:, shape.num_channels :]))
    fades = np.exp(-spec.decay * np.logaddexp(0, ba[:, heads:] + spec.decay_bias))
    state, out = np.zeros((heads, shape.key_size, shape.value_size)), np.zeros_like(v)
    for t in range(count):
        state *= fades[t, :, None, None]
        news = sigmoid(ba[t, :heads, None]) * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state += k[t, :, :, None] * news[:, None]
        out[t] = np.einsum("hk,hkv->hv", q[t], state) / shape.key_size**0.5
    return (rms_norm(out) * spec.norm * z * sigmoid(z)).reshape(count, -1)


@pytest.mark.parametrize(
    "shape", [DeltaNetShape(2, 4, 32, 64, 4), DeltaNetShape(3, 3, 5, 7, 3)], ids=["even", "odd"]
)
def test_the_delta_rule_in_chunks_equals_the_rule_written_out(shape):
    rng, heads, first_row, rows_per_block = np.random.default_rng(0), shape.num_value_heads, 2, 3
    width = heads * shape.value_size

    def normal(*size):
        return rng.standard_normal(size, np.float32)

    conv, decay = normal(shape.num_channels, shape.conv_size), np.exp(2 * normal(heads) - 2)
    spec = DeltaNetSpec(0, shape, conv, decay, normal(heads), normal(shape.value_size))
    qkvz, ba = normal(sum(STEPS[-1]), shape.num_channels + width), normal(sum(STEPS[-1]), 2 * heads)
    blocks_per_state = -(-(first_row + shape.num_state_rows) // rows_per_block)
    fresh = rng.permutation(9 * blocks_per_state).astype(np.int32).reshape(3, 3, -1)
    pool = np.full((fresh.size, rows_per_block * shape.row_size + 5), np.nan, np.float32)
    buffers = [activations(MAX_ROWS, size) for size in (qkvz.shape[1], 2 * heads, width)]
    net, found = DeltaStates(pool, rows_per_block, EPS), np.zeros((len(qkvz), width))
    run = Threads(3).program([net.call(spec, first_row, *buffers)])
    states = fresh[[0, 0, 1, 1, 2, 2]]  # Every other step leaves a snapshot behind.
    for number, (plan, rows) in enumerate(steps(np.zeros((3, 45), np.int32))):
        for buffer, values in zip(buffers, (qkvz, ba), strict=False):
            buffer[: len(rows), : values.shape[1]] = values[rows]
        sources, targets = states[number : number + 2]
        others = np.setdiff1d(fresh, targets)
        before = pool[others]
        net.prepare(replace(plan, states=StatePlan(sources, targets)), plan.wanted_rows())
        run()
        np.testing.assert_array_equal(pool[others], before)
        found[rows] = buffers[2][: len(rows), :width]
    assert np.isnan(pool[fresh[:, :, 0], : first_row * shape.row_size]).all()
    expected = by_sequence(lambda *rows: written_out_delta_rule(spec, *rows), qkvz, ba)
    np.testing.assert_allclose(found, expected, atol=3e-4)
