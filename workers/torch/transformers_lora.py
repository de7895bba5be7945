"""Applies adapters' saved tensors to a model that runs through transformers' modules.

For the length of a step, each replaced module gets a hook. The hook runs a copy of the module that
has the adapter's parameters, and takes that adapter's tokens from its output.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from warmfleet.models.lora_norms import NormOrigin
from warmfleet.models.lora_replacements import Replaceable, TablePlace
from warmfleet.models.tensors import text_model_name
from warmfleet.models.traced import decoder_of
from warmfleet.workers.torch.lora_replacements import TorchReplacement
from warmfleet.workers.torch.lora_slots import TorchAdapters
from warmfleet.workers.torch.lora_step import ReplacingStep
from warmfleet.workers.torch.ops import StepOps

_Hook = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], Any]


class ModuleReplacer:
    """Serves the replacements of one model. Without `adapters` it does nothing."""

    def __init__(self, model: Any, adapters: TorchAdapters | None) -> None:
        self._model = model
        self._adapters = adapters
        self._embedding = model.get_input_embeddings()
        self._head = model.get_output_embeddings()
        self._token_axes: dict[nn.Module, int] = {}
        self._origins: dict[nn.Module, dict[str, NormOrigin]] = {}  # by the parameter's name

    @contextlib.contextmanager
    def learning(self, num_tokens: int) -> Iterator[None]:
        """Watches the model run on so many tokens, and offers adapters what it can replace.

        Models differ in which axis of a norm's output has the tokens. A module is offered only if
        exactly one axis has their number, each time that it runs.
        """
        if self._adapters is None:
            yield
            return
        seen: dict[nn.Module, set[tuple[int, ...]]] = {}

        def note(module: nn.Module, _given: Any, _keywords: Any, out: Any) -> None:
            sizes = out.shape[:-1] if isinstance(out, Tensor) else ()
            axes = tuple(axis for axis, size in enumerate(sizes) if size == num_tokens)
            seen.setdefault(module, set()).add(axes)

        inside = decoder_of(self._model).modules()
        norms = [module for module in inside if type(module).__name__.endswith("Norm")]
        with _hooked([(module, note) for module in (self._embedding, *norms)]):
            yield
        for module, (axes, *other_axes) in seen.items():
            if len(axes) == 1 and not other_axes:
                self._token_axes[module] = axes[0]
        if self._embedding in self._token_axes:
            self._offer(self._adapters)

    def in_layers(self, ops: StepOps) -> contextlib.AbstractContextManager[None]:
        """Gives each of the step's tokens its adapter's embedding and norms, during the block."""
        hooks = []
        groups = ops.groups if isinstance(ops, ReplacingStep) else ()
        for replacement, rows in groups:
            for module, axis in self._token_axes.items():
                parameters = self._parameters(module, replacement.layer_norms)
                if module is self._embedding and replacement.embedding is not None:
                    parameters["weight"] = replacement.embedding
                if parameters:
                    own = _copy_with(module, parameters)
                    hooks.append((module, functools.partial(_replace_rows, own, axis, rows)))
        return _hooked(hooks)

    def in_head(
        self, replacement: TorchReplacement | None
    ) -> contextlib.AbstractContextManager[None]:
        """Gives all rows this adapter's head, during the block."""
        if replacement is None:
            return contextlib.nullcontext()
        parameters = self._parameters(self._head, replacement.head_norms)
        if replacement.head is not None:
            parameters["weight"] = replacement.head
        own = _copy_with(self._head, parameters)

        def run_own(_module: nn.Module, given: Any, keywords: Any, _out: Any) -> Any:
            return own.forward(*given, **keywords)

        return _hooked([(self._head, run_own)])

    def _offer(self, adapters: TorchAdapters) -> None:
        """Tells `adapters` which tables and norms of the model they may replace."""
        names = {module: text_model_name(name) for name, module in self._model.named_modules()}
        embedding = self._embedding.weight
        head = self._head.weight
        if embedding.shape != head.shape:
            return
        tables = Replaceable(
            embedding=TablePlace(names[self._embedding] or "", tuple(embedding.shape)),
            head=TablePlace(names[self._head] or "", tuple(head.shape)),
            are_tied=embedding is head,
            row_bytes=embedding[0].nbytes,
            num_rows_on_rank=len(embedding),  # Every rank has these tables whole.
        )
        adapters.replacements.offer_tables(tables, range(len(embedding)))
        # A head's bias is served like a norm's weight.
        for module in (*self._token_axes, self._head):
            for own_name, parameter in module.named_parameters(recurse=False):
                if parameter.ndim == 1:
                    origin = NormOrigin(f"{names[module]}.{own_name}", tuple(parameter.shape))
                    self._origins.setdefault(module, {})[own_name] = origin
                    adapters.replacements.offer_norm(origin, parameter.dtype, module is self._head)

    def _parameters(
        self, module: nn.Module, norms: Mapping[NormOrigin, Tensor]
    ) -> dict[str, Tensor]:
        """Returns those of an adapter's `norms` that belong to `module`, by their name in it."""
        origins = self._origins.get(module, {})
        return {name: norms[origin] for name, origin in origins.items() if origin in norms}


def _copy_with(module: nn.Module, parameters: Mapping[str, Tensor]) -> nn.Module:
    """Returns a module with these parameters, which shares all its other tensors.

    Swapping them in the module itself would show them to a weight update on another thread.
    """
    shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    own = copy.deepcopy(module, shared)
    for name, tensor in parameters.items():
        setattr(own, name, nn.Parameter(tensor, requires_grad=False))
    return own


def _replace_rows(
    own: nn.Module, axis: int, rows: Tensor, _module: Any, given: Any, keywords: Any, out: Tensor
) -> Tensor:
    """Is the hook that takes `rows` of a module's output from the adapter's `own` copy."""
    replaced = own.forward(*given, **keywords).index_select(axis, rows)
    return out.index_copy(axis, rows, replaced)


@contextlib.contextmanager
def _hooked(hooks: Sequence[tuple[nn.Module, _Hook]]) -> Iterator[None]:
    """Gives each module its forward hook, during the block."""
    with contextlib.ExitStack() as stack:
        for module, hook in hooks:
            stack.callback(module.register_forward_hook(hook, with_kwargs=True).remove)
        yield
