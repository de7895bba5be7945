"""A strict double of flash-linear-attention's `chunk_gated_delta_rule`, as of fla-core 0.6."""

import sys
import types

import torch


def delta_rule(q, k, v, *, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
    (batch, length, key_heads, key_size), (heads, value_size) = q.shape, v.shape[2:]
    assert q.dtype == k.dtype == v.dtype != torch.float32 and k.shape == q.shape
    assert v.shape[:3] == g.shape == beta.shape == (batch, length, heads)
    assert initial_state.shape == (batch, heads, key_size, value_size)
    assert initial_state.dtype == torch.float32 and output_final_state and use_qk_l2norm_in_kernel
    q, k = (
        (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(
            heads // key_heads, 2
        )
        for x in (q.float(), k.float())
    )
    state, out = initial_state, torch.empty_like(v)
    for t in range(length):
        state = state * g[:, t, :, None, None].exp()
        change = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * change[:, :, None]
        out[:, t] = torch.einsum("bhk,bhkv->bhv", q[:, t], state) * key_size**-0.5
    return out, state


def install(monkeypatch, folder):
    """Makes the library look installed. Returns a list that gains the length of each run."""
    (record := folder / "fla" / "fla_core-0.6.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: fla-core\nVersion: 0.6\n")
    monkeypatch.syspath_prepend(record.parent)
    lengths = []

    def rule(q, *args, **kwargs):
        lengths.append(q.shape[1])
        return delta_rule(q, *args, **kwargs)

    module = types.SimpleNamespace(chunk_gated_delta_rule=rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    return lengths
