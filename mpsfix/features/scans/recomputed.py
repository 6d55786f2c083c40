"""A scan that keeps only its inputs, and runs again in the backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mpsfix.device import execution
from mpsfix.features.scans.slicing import with_cheap_slices

Scan = Callable[..., Any]


def keeping_only_inputs(scan: Scan, arguments: Mapping[str, object]) -> Any:
    """`scan` draws no random numbers and changes none of its arguments. It returns a tensor, or a tuple of them."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    options = {name: value for name, value in arguments.items() if name not in tensors}
    return _Recomputed.apply(scan, options, tuple(tensors), *tensors.values())  # type: ignore[no-untyped-call]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scan: Scan, options: dict[str, object], names: tuple[str], *tensors: Tensor) -> Any:
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        context.call = scan, options, names, execution.autocast_dtype()
        results = scan(**options, **dict(zip(names, tensors, strict=True)))
        # The results are detached, since autograd would forbid in-place writes to a view.
        if isinstance(results, Tensor):
            return results.detach()
        return tuple(None if one is None else one.detach() for one in results)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        scan, options, names, dtype = context.call
        wanted, builds_graph = context.needs_input_grad[3:], torch.is_grad_enabled()
        autocast: contextlib.AbstractContextManager[object]
        autocast = torch.autocast("mps", dtype, cache_enabled=False) if dtype else torch._C._DisableAutocast()
        with torch.enable_grad(), autocast:
            # Without a second derivative the inputs are detached, so that autograd never walks the model's graph.
            inputs = [
                one.view_as(one) if builds_graph else one.detach().requires_grad_(needed)
                for one, needed in zip(context.saved_tensors, wanted, strict=True)
            ]
            results = with_cheap_slices(scan, **options, **dict(zip(names, inputs, strict=True)))
        pairs = zip([results] if isinstance(results, Tensor) else results, grads, strict=True)
        used = [(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
        if not used:
            return (None,) * (3 + len(inputs))
        chosen = [one for one, needed in zip(inputs, wanted, strict=True) if needed]
        outputs, upstream = zip(*used, strict=True)
        found = iter(torch.autograd.grad(outputs, chosen, upstream, create_graph=builds_graph, allow_unused=True))
        return None, None, None, *(next(found) if needed else None for needed in wanted)
