"""Made-up tensors, and the comparison of a rewrite's results with torch's."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

#: These bound the relative error. Each is several times what rounding gives, and far under what a faulty kernel gives.
TOLERANCES = {torch.float32: 0.003, torch.float16: 0.01, torch.bfloat16: 0.05}

#: Such a function takes its inputs by name.
Function = Callable[..., Tensor]


class Disagreement(Exception):
    pass


class Postponed(Exception):
    """The check cannot run now, and neither can its rewrite."""


class Samples:
    """The inputs are made on the CPU, by a generator of their own."""

    def __init__(self, dtype: torch.dtype, with_gradients: bool) -> None:
        self.dtype, self.device = dtype, torch.device("mps", 0)
        self._with_gradients = with_gradients
        self._generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator)

    def compare(
        self,
        case: str,
        rewrite: Function,
        reference: Function,
        trained: Mapping[str, Tensor],
        fixed: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Compares the outputs, and the gradients of `trained`.

        The rewrite runs first, so that the reference can use its dropout mask.
        """
        inputs = {
            name: tensor.to(self.dtype) if tensor.is_floating_point() else tensor
            for name, tensor in {**trained, **(fixed or {})}.items()
        }
        ours = {name: tensor.to(self.device, copy=True) for name, tensor in inputs.items()}
        theirs = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
        for side in (ours, theirs):
            side.update({name: side[name].detach().requires_grad_(self._with_gradients) for name in trained})
        output, expected = rewrite(**ours), reference(**theirs)
        self.expect(f"the result of {case}", output, expected)
        if not (trained and self._with_gradients):
            return
        upstream = self.floats(*expected.shape).to(self.dtype)
        gradients = torch.autograd.grad(output, [ours[name] for name in trained], upstream.to(output))
        references = torch.autograd.grad(expected, [theirs[name] for name in trained], upstream.float())
        for name, gradient, expected in zip(trained, gradients, references, strict=True):
            self.expect(f"the gradient of `{name}` in {case}", gradient, expected)

    def expect(self, what: str, found: Tensor, expected: Tensor) -> None:
        error = float((found.detach().cpu().float() - expected.detach()).norm() / expected.detach().norm())
        if not error <= TOLERANCES[self.dtype]:  # Written this way, the test also catches NaN.
            raise Disagreement(f"{what} is off by {error:.1%}")


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, kept: Tensor | float = 1.0) -> Tensor:
    """A reference attention. torch's has other arguments in old releases, and gives NaN where a row sees no key."""
    scores: Tensor = query @ key.mT * query.shape[-1] ** -0.5
    if mask.dtype != torch.bool:
        return (scores + mask).softmax(-1) * kept @ value
    return scores.masked_fill(~mask, -1e9).softmax(-1) * mask * kept @ value
