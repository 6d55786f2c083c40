"""Shows, on a real batch, whether padding one length changes anything that the model computes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mpsfix import tree
from mpsfix.shapes import cutting
from mpsfix.shapes.axes import Inputs
from mpsfix.shapes.rehearsal import rehearsal, small_buffers

Run = Callable[[Inputs], Any]
#: What a model raises at a batch that it cannot take.
MODEL_ERRORS = (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError)

_LARGEST_OUTPUT_SAMPLE = 2**20
_LARGEST_GRADIENT_SAMPLE = 2**12
_HALF_PRECISION = (torch.float16, torch.bfloat16)
# Relative errors that count as rounding: for outputs, and for the gradient of one weight.
_TOLERANCES = {"full": (2e-5, 2e-3), "half": (3e-2, 2e-1)}
# A weight whose true gradient is zero gets pure rounding noise, so each is allowed a share of the largest gradient.
_GRADIENT_FLOOR = 1e-3


@dataclass
class Evidence:
    """Samples, on the CPU, of what one pass computed."""

    sizes: cutting.Sizes = field(default_factory=dict)
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    statistics: dict[str, torch.Tensor] = field(default_factory=dict)
    precision: str = "full"


def observe(
    model: torch.nn.Module,
    run: Run,
    inputs: Inputs,
    cut: Callable[[Any], Any] = lambda output: output,
    scramble: cutting.Stretch | None = None,
) -> Evidence:
    """One pass. With `scramble`, the padded positions' embeddings are replaced by other numbers."""
    evidence = Evidence()

    def after_module(module: torch.nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, torch.Tensor):
            if output.dtype in _HALF_PRECISION:
                evidence.precision = "half"
            if scramble and isinstance(module, torch.nn.Embedding) and output.shape[-2:-1] == (scramble.padded,):
                is_padding = torch.arange(scramble.padded, device=output.device)[:, None] >= scramble.length
                return torch.where(is_padding, _irregular(output), output)
        return None

    def sample(path: tree.Path, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            evidence.outputs[cutting.describe(path)] = _sample(leaf, _LARGEST_OUTPUT_SAMPLE)
        return leaf

    fresh = tree.map_tensors(dict(inputs), lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad))
    with rehearsal(model), torch.nn.modules.module.register_module_forward_hook(after_module):
        output = cut(run(fresh))
        evidence.sizes = cutting.sizes_of(output)
        cutting.walk(output, sample)
        objective = None if scramble else _objective(output)
        del output
        if objective is not None and not _has_gradient_hooks(model):
            objective.backward()  # type: ignore[no-untyped-call]
            weights = ((name, weight.grad) for name, weight in model.named_parameters())
            evidence.gradients = {
                name: _sample(gradient.to_dense(), _LARGEST_GRADIENT_SAMPLE)
                for name, gradient in weights
                if gradient is not None
            }
        buffers = small_buffers(model).items()
        evidence.statistics = {name: _sample(buffer, buffer.numel()) for name, buffer in buffers if "running" in name}
    return evidence


def difference(plain: Evidence, padded: Evidence) -> str | None:
    """The first thing that padding changed by more than rounding does."""
    for_outputs, for_gradients = _TOLERANCES[plain.precision]
    largest_gradient = max((_size(gradient) for gradient in plain.gradients.values()), default=0.0)
    return (
        _first_change("{}", plain.outputs, padded.outputs, for_outputs)
        or _first_change("the statistics in {}", plain.statistics, padded.statistics, for_outputs)
        or _first_change(
            "the gradient of {}", plain.gradients, padded.gradients, for_gradients, largest_gradient * _GRADIENT_FLOOR
        )
    )


def leak(padded: Evidence, scrambled: Evidence) -> str | None:
    """Half precision can hide a small leak. Masked positions, though, have no effect at all on passes of one shape."""
    return _first_change("{}", padded.outputs, scrambled.outputs, 0.0)


def is_usable(plain: Evidence) -> bool:
    """A batch with no labels to learn from gives NaN, which proves nothing."""
    return not any(sample.isnan().any() for sample in (*plain.outputs.values(), *plain.gradients.values()))


def _first_change(
    what: str,
    before: Mapping[str, torch.Tensor],
    after: Mapping[str, torch.Tensor],
    tolerance: float,
    floor: float = 0.0,
) -> str | None:
    for name in {**before, **after}:
        if name not in before or name not in after or before[name].shape != after[name].shape:
            return what.format(name)
        old, new = before[name], after[name]
        ordinary = old.abs() < 1e30  # masks put infinities, and values near them, into some outputs
        error = _size(torch.where(old == new, 0, new - old))
        if not error <= tolerance * (_size(old[ordinary]) + floor):
            return what.format(name)
    return None


def _size(sample: torch.Tensor) -> float:
    return float(sample.square().mean().sqrt()) if sample.numel() else 0.0


def _sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    # An odd stride, so that it does not keep to the same few columns.
    stride = (tensor.numel() // max(1, most)) | 1
    return tensor.detach().flatten()[::stride].contiguous().cpu().to(torch.float64, copy=True)


def _irregular(like: torch.Tensor) -> torch.Tensor:
    """Fixed numbers along the last dimension, drawn from no generator."""
    return torch.arange(like.shape[-1], dtype=torch.float32, device=like.device).cos().to(like.dtype)


def _objective(output: Any) -> torch.Tensor | None:
    """The loss; where the caller computes its own, a stand-in that depends on every output."""
    differentiable = [tensor for tensor in tree.tensors(output) if tensor.requires_grad]
    if losses := [tensor for tensor in differentiable if tensor.ndim == 0]:
        return losses[0]
    terms = [(tensor.float() * _irregular(tensor).float()).tanh().sum() for tensor in differentiable]
    return sum(terms[1:], terms[0]) if terms else None


def _has_gradient_hooks(model: torch.nn.Module) -> bool:
    """They may step an optimizer or talk to other processes, which no rehearsal can take back."""
    hooked = (
        weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None) for weight in model.parameters()
    )
    return any(hooked) or (torch.distributed.is_available() and torch.distributed.is_initialized())
