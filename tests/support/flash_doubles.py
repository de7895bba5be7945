"""Strict stand-ins for flash-attn 2 and flash-attn-4 that run on CPU tensors.

Each binds its library's signature, enforces the checks in its source, and computes the result
plainly. The signature is parsed from the library where it is installed, or unpacked under
`.tools/flash-attn`; the ones noted here are compared with it, and serve where it is absent.
"""

import ast
import functools
import inspect
import sys
import types
from pathlib import Path

import torch

NOTED_PARAMETERS = {
    2: "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, "
    "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False, block_table=None",
    # Those that the double computes. The library has more, and they must be passed by name.
    4: "q, k, v, *, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, "
    "seqused_k=None, page_table=None, softmax_scale=None, causal=False",
}
_SOURCES = {2: "flash_attn/flash_attn_interface.py", 4: "flash_attn/cute/interface.py"}
_UNPACKED = Path(__file__).parents[2] / ".tools" / "flash-attn"


def _signature(arguments):
    def parameter(argument, default, kind):
        value = inspect.Parameter.empty if default is None else ast.literal_eval(default)
        return inspect.Parameter(argument.arg, kind, default=value)

    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    positional = zip(arguments.args, defaults, strict=True)
    named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return inspect.Signature(
        [parameter(*pair, inspect.Parameter.POSITIONAL_OR_KEYWORD) for pair in positional]
        + [parameter(*pair, inspect.Parameter.KEYWORD_ONLY) for pair in named]
    )


def noted_signature(version):
    return _signature(ast.parse(f"def f({NOTED_PARAMETERS[version]}): ...").body[0].args)


@functools.cache
def real_signature(version):
    """None where the library's source is not at hand."""
    for root in [_UNPACKED / str(version), *map(Path, sys.path)]:
        path = root / _SOURCES[version]
        if path.is_file() and (version == 2 or any(root.glob("flash_attn_4-*"))):
            for node in ast.parse(path.read_text()).body:
                if getattr(node, "name", None) == "flash_attn_varlen_func":
                    return _signature(node.args)
    return None


def _bind(version, computed, args, kwargs):
    bound = (real_signature(version) or noted_signature(version)).bind(*args, **kwargs)
    assert set(bound.arguments) <= {"q", "k", "v", "softmax_scale", "causal", *computed.split()}
    bound.apply_defaults()
    return types.SimpleNamespace(**bound.arguments)


def _attend(call, key_lens, table):
    q, k, v, starts = call.q, call.k, call.v, call.cu_seqlens_q
    assert q.dtype in (torch.float16, torch.bfloat16) and q.dtype == k.dtype == v.dtype
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == table.stride(-1) == 1
    assert q.ndim == 3 and k.ndim == 4 and k.shape == v.shape and q.shape[2] == k.shape[3] <= 256
    assert q.shape[1] % k.shape[2] == 0
    assert starts.dtype == table.dtype == key_lens.dtype == torch.int32
    assert starts.is_contiguous() and key_lens.is_contiguous()
    assert table.ndim == 2 and len(table) == len(key_lens) == len(starts) - 1 > 0
    assert starts[0] == 0 and starts[-1] == len(q)
    assert table.min() >= 0 and table.max() < len(k)
    assert type(call.max_seqlen_q) is int and starts.diff().max() <= call.max_seqlen_q
    assert type(call.max_seqlen_k) is int and key_lens.max() <= call.max_seqlen_k
    assert key_lens.min() > 0 and key_lens.max() <= table.shape[1] * k.shape[1]

    out = torch.empty_like(q)
    kv_head = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[2])
    for index, length in enumerate(key_lens.tolist()):
        rows, at = slice(*starts[index : index + 2].tolist()), torch.arange(length)
        slots = table[index, at // k.shape[1]], at % k.shape[1]
        keys, values = (pool[slots][:, kv_head].transpose(0, 1).float() for pool in (k, v))
        scores = q[rows].transpose(0, 1).float() @ keys.mT * call.softmax_scale
        if call.causal:
            last_seen = torch.arange(length - scores.shape[1], length)
            scores[:, at > last_seen[:, None]] = -torch.inf
        out[rows] = (scores.softmax(-1).to(q.dtype).float() @ values).transpose(0, 1)
    return out


def flash_attn_2(*args, **kwargs):
    computed = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k block_table"
    call = _bind(2, computed, args, kwargs)
    assert call.k.shape[1] % 256 == 0 and call.q.shape[2] % 8 == 0
    assert call.cu_seqlens_k.is_contiguous() and call.cu_seqlens_k[0] == 0
    return _attend(call, call.cu_seqlens_k.diff(), call.block_table)


def flash_attn_4(*args, **kwargs):
    computed = "cu_seqlens_q max_seqlen_q max_seqlen_k seqused_k page_table"
    call = _bind(4, computed, args, kwargs)
    assert call.q.shape[2] % 16 == 0  # for pages smaller than a tile
    return _attend(call, call.seqused_k, call.page_table), None


def install(monkeypatch, folder, version, function=None):
    """Makes `version` look installed. Returns the list of the keywords of each call to it."""
    name, module, double = {
        2: ("flash_attn", "flash_attn", flash_attn_2),
        4: ("flash_attn_4", "flash_attn.cute", flash_attn_4),
    }[version]
    record = folder / f"flash-{version}" / f"{name}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(record.parent)
    calls = []

    def varlen(*args, **kwargs):
        calls.append(kwargs)
        return (function or double)(*args, **kwargs)

    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(flash_attn_varlen_func=varlen))
    return calls
