"""Frozen weights that stay in 16 bits, in a model whose other weights PEFT has cast to float32.

Under autocast a product would round them to 16 bits anyway, so the results are the same. For a call without autocast
they are cast to float32. A module that is copied, or whose weights may change, gets float32 permanently.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mpsfix.device import execution
from mpsfix.models import memory_needs


class FrozenWeights:
    """The 16-bit frozen weights of one model. Only the hooks on its modules keep this object alive."""

    def __init__(self, names: dict[nn.Module, list[str]], on_widening: Callable[[int, str], None]) -> None:
        """`names` are those of each module's weights."""
        self._names = weakref.WeakKeyDictionary(names)
        self._on_widening = on_widening
        self._narrow = next(iter(self._weights())).dtype
        self._dtype = self._narrow
        self._hooks: weakref.WeakKeyDictionary[nn.Module, list[RemovableHandle]] = weakref.WeakKeyDictionary()
        for module in names:
            self._hooks[module] = [module.register_forward_pre_hook(self._before_call, prepend=True)]
            on_loading = module._register_load_state_dict_pre_hook(self._before_loading, True)  # type: ignore[no-untyped-call]
            self._hooks[module].append(on_loading)
            if isinstance(module, nn.Embedding):
                self._hooks[module].append(module.register_forward_hook(self._widen_output, prepend=True))

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._names)

    def bytes_saved(self) -> int:
        return memory_needs.size_of(weight for weight in self._weights() if weight.dtype == self._narrow)

    def holds(self, weight: object) -> bool:
        return any(weight is own for own in self._weights())

    def release(self, modules: list[nn.Module], why: str | None) -> None:
        """Makes these modules as stock has them, and also those that share their weights.

        If `why` is None, their weights are not cast to float32, since the program has chosen their dtype itself.
        """
        shared = set(map(id, self._weights([module for module in modules if module in self._names])))
        leaving = [
            one for one in self.modules if one in modules or not shared.isdisjoint(map(id, self._weights([one])))
        ]
        if why and (size := self._convert(leaving, self._narrow, torch.float32)):
            self._on_widening(size, why)
        for module in leaving:
            del self._names[module]
            for hook in self._hooks.pop(module):
                hook.remove()

    def _weights(self, modules: list[nn.Module] | None = None) -> list[nn.Parameter]:
        """Returns the modules' weights, and lists a tied weight only once."""
        found = (
            one._parameters.get(name)
            for one in (self.modules if modules is None else modules)
            for name in self._names[one]
        )
        return list({id(weight): weight for weight in found if weight is not None}.values())

    def _before_call(self, module: nn.Module, inputs: tuple[object, ...]) -> None:
        if execution.is_compiling() or module not in self._names:
            return
        # The program may use a head's weight without calling the head, so the embedding's call checks that too.
        for one in self.modules if isinstance(module, nn.Embedding) else [module]:
            if one in self._names and any(weight.requires_grad for weight in self._weights([one])):
                self.release([one], "your code trains it")
        if module not in self._names:
            return
        weights = self._weights([module])
        if not weights or any(weight.dtype != self._dtype for weight in weights):
            self.release([module], None)
        elif inputs and getattr(inputs[0], "dtype", None) == self._dtype == self._narrow:
            return  # The program has cast the input to the weight's dtype.
        elif execution.autocast_dtype() and all(weight.is_mps for weight in weights):
            if module.training and self._dtype != self._narrow:  # Training goes on after some inference.
                self._convert(self.modules, torch.float32, self._narrow)
                self._dtype = self._narrow
        elif module.training and torch.is_grad_enabled():
            self.release(self.modules, "the model trains without bf16=True or fp16=True")
        elif self._dtype == self._narrow:
            self._on_widening(self._convert(self.modules, self._narrow, torch.float32), "it runs without autocast")
            self._dtype = torch.float32

    def _before_loading(self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object) -> None:
        given = (state.get(prefix + name) for name in self._names.get(module, ()))
        if any(isinstance(weight, Tensor) and weight.dtype != self._narrow for weight in given):
            self.release([module], "wider values are loaded into it")

    def _widen_output(self, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output.float()

    def _convert(self, modules: list[nn.Module], old: torch.dtype, new: torch.dtype) -> int:
        """Returns the bytes that the weights had before."""
        weights = [weight for weight in self._weights(modules) if weight.dtype == old and not weight.is_meta]
        size = memory_needs.size_of(weights)
        with execution.without_modes(), torch.inference_mode(False), torch.no_grad():
            for weight in weights:
                if weight.requires_grad or weight._use_count() == 1:  # type: ignore[attr-defined]
                    weight.data = weight.to(new)
                else:  # A graph has saved this very tensor, and its backward pass needs the old dtype.
                    self._put_in_place_of(weight, nn.Parameter(weight.to(new), weight.requires_grad))
        return size

    def _put_in_place_of(self, old: nn.Parameter, new: nn.Parameter) -> None:
        for module, names in self._names.items():
            module._parameters.update({name: new for name in names if module._parameters.get(name) is old})
