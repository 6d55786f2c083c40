"""Finds the norms, MLPs and rotary functions of transformers that equal one of mpsfix's lean forms."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from mpsfix import tree
from mpsfix.features.decisions import Decisions
from mpsfix.features.lean import forms
from mpsfix.features.lean.forms import GatedMLP, Norm, Place, Rotary

_WIDTH, _TOKENS, _TOLERANCE = 32, 19, 1e-5


def families() -> list[str]:
    """The folders of transformers' models, of any kind."""
    return sorted({path.parent.name for path in files("*")})


def check(family: str) -> dict[str, frozenset[str]]:
    """Returns the name of the lean form for each place that has one, by the fingerprint of its code."""
    found = {}
    for path in files(family):
        try:
            home = importlib.import_module(f"transformers.models.{family}.{path.stem}")
        except Exception:  # The module needs a library that is not installed.
            continue
        for place, (name, form) in itertools.product(forms.places_in(home), forms.by_name().items()):
            if forms.may_have(place, form) and has_form(place, form):
                found[str(place.fingerprint())] = frozenset([name])
    return found


def has_form(place: Place, form: Norm | GatedMLP | Rotary) -> bool:
    """Whether the outputs equal stock's bit for bit in each mix of dtypes, and float32 gradients up to rounding."""
    verdicts = []
    for of_inputs, of_weights in itertools.product((torch.float32, torch.bfloat16), repeat=2):
        torch.manual_seed(0)
        for holder, inputs in _samples(place, form, of_inputs, of_weights):
            leaves = [tensor for tensor in inputs if tensor.requires_grad]
            leaves += holder.parameters() if form.is_method else []
            try:
                expected = _evidence(holder, inputs, leaves)
            except Exception:  # Stock cannot make this call.
                continue
            try:
                found = _evidence(form.compute, (holder, Decisions(), *inputs), leaves)
            except Exception:
                return False
            verdicts.append(_agree(expected, found, of_inputs == of_weights == torch.float32))
    return len(verdicts) > 1 and all(verdicts)


def files(family: str) -> list[Path]:
    paths = Path(transformers.__file__).parent.glob(f"models/{family}/modeling_*.py")
    return sorted(path for path in paths if not path.stem.startswith(("modeling_tf_", "modeling_flax_")))


def _samples(
    place: Place, form: Norm | GatedMLP | Rotary, of_inputs: torch.dtype, of_weights: torch.dtype
) -> Iterator[tuple[Any, tuple[Tensor, ...]]]:
    def random(*shape: int) -> Tensor:
        return (3 * torch.randn(shape)).to(of_inputs).requires_grad_()

    if isinstance(form, Rotary):
        # The queries have as many heads as tokens, so that code which broadcasts along the wrong axis still runs, and
        # disagrees.
        for width in (_WIDTH, _WIDTH // 2):
            angles = torch.randn(2, 2, _TOKENS, width, dtype=of_weights)
            yield place.function, (random(2, _TOKENS, _TOKENS, _WIDTH), random(2, 1, _TOKENS, _WIDTH), *angles)
        return
    # The form lists every attribute that `forward` reads, so the class's constructor is not needed.
    assert isinstance(place.holder, type)
    module: Any = object.__new__(place.holder)
    nn.Module.__init__(module)
    module.weight, module.eps, module.variance_epsilon = nn.Parameter(torch.randn(_WIDTH)), 0.3, 0.7
    module.act_fn, module.activation_fn = nn.SiLU(), nn.GELU()
    for name, widths in dict(gate_proj=(1, 2), up_proj=(1, 2), gate_up_proj=(1, 4), down_proj=(2, 1)).items():
        setattr(module, name, nn.Linear(_WIDTH * widths[0], _WIDTH * widths[1]))
    yield module.to(of_weights), (random(2, _TOKENS, _WIDTH),)


def _evidence(function: Callable[..., object], inputs: tuple[Any, ...], leaves: list[Tensor]) -> list[list[Tensor]]:
    outputs = tree.tensors(function(*inputs))
    generator = torch.Generator().manual_seed(0)
    total = torch.stack([(output * torch.randn(output.shape, generator=generator)).sum() for output in outputs]).sum()
    return [outputs, [one for one in torch.autograd.grad(total, leaves, allow_unused=True) if one is not None]]


def _agree(expected: list[list[Tensor]], found: list[list[Tensor]], with_gradients: bool) -> bool:
    if list(map(len, expected)) != list(map(len, found)):
        return False
    outputs, gradients = (list(zip(*pair, strict=True)) for pair in zip(expected, found, strict=True))
    return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in outputs) and all(
        not with_gradients or (a - b).norm() <= _TOLERANCE * a.norm() for a, b in gradients
    )
