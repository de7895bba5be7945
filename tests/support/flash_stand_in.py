"""flash-attn's call, computed plainly on a CPU, so that our use of its results can be tested.

Arguments are bound to the real signature, where the library's source is in `.tools/flash-attn`.
`flash_compiling` gives them to flash-attn-4 itself.
"""

import ast
import functools
import sys
import types
from pathlib import Path

import torch

UNPACKED = Path(__file__).parents[2] / ".tools" / "flash-attn"
_SOURCES = {2: "flash_attn/flash_attn_interface.py", 4: "flash_attn/cute/interface.py"}


@functools.cache
def _real_parameters(version):
    path = UNPACKED / str(version) / _SOURCES[version]
    if not path.is_file():
        return None
    functions = {getattr(node, "name", None): node for node in ast.parse(path.read_text()).body}
    return {argument.arg for argument in functions["flash_attn_varlen_func"].args.args}


def attend(q, k, v, *, cu_seqlens_q, max_seqlen_q, max_seqlen_k, softmax_scale, causal, **paging):
    """Rows of no sequence are NaN, since the libraries leave them unwritten."""
    table = paging["page_table"] if "page_table" in paging else paging["block_table"]
    key_lens = paging["seqused_k"] if "seqused_k" in paging else paging["cu_seqlens_k"].diff()
    # As one operation, so that a recorded graph reads the lengths again at each replay.
    bounds = max_seqlen_q, max_seqlen_k
    return _attend(q, k, v, cu_seqlens_q, key_lens, table, *bounds, softmax_scale, causal)


@torch.library.custom_op("warmfleet_tests::varlen_attention", mutates_args=())
def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: torch.Tensor,
    key_lens: torch.Tensor,
    table: torch.Tensor,
    max_query_len: int,
    max_key_len: int,
    scale: float,
    is_causal: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    assert len(table) == len(key_lens) == len(starts) - 1 and starts[-1] <= len(q)
    assert 0 <= starts.diff().min() <= starts.diff().max() <= max_query_len
    assert key_lens.max() <= max_key_len
    out = torch.full_like(q, torch.nan)
    log_sums = torch.full((q.shape[1], len(q)), torch.nan)
    kv_head = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[2])
    for index in starts.diff().nonzero().flatten().tolist():
        length = int(key_lens[index])
        rows, at = slice(*starts[index : index + 2].tolist()), torch.arange(length)
        slots = table[index, at // k.shape[1]], at % k.shape[1]
        keys, values = (pool[slots][:, kv_head].transpose(0, 1).float() for pool in (k, v))
        scores = q[rows].transpose(0, 1).float() @ keys.mT * scale
        if is_causal:
            last_seen = torch.arange(length - scores.shape[1], length)
            scores[:, at > last_seen[:, None]] = -torch.inf
        out[rows] = (scores.softmax(-1) @ values).transpose(0, 1).to(q.dtype)
        log_sums[:, rows] = scores.logsumexp(-1)
    return out, log_sums


def install(monkeypatch, folder, version, function=attend):
    """Makes `version` look installed. Returns a list that gains an entry with each call."""
    name, module = (
        ("flash_attn", "flash_attn") if version == 2 else ("flash_attn_4", "flash_attn.cute")
    )
    record = folder / f"flash-{version}" / f"{name}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(record.parent)
    calls = []

    def varlen(*args, **kwargs):
        assert set(kwargs) <= (_real_parameters(version) or set(kwargs))
        calls.append(kwargs)
        return function(*args, **kwargs)

    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(flash_attn_varlen_func=varlen))
    return calls
