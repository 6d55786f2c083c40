"""Where stock saves a copy of a tensor for backward, a rewrite saves the tensor itself, and copies it only if needed.

torch notices any write to a saved tensor but one through `.data`. So the copy is made when the program takes `.data`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from mpsfix.device import execution
from mpsfix.features import data_aliases
from mpsfix.features.fit.replay import view_into
from mpsfix.features.fit.tape import layout_of

_weakly: Callable[[torch.UntypedStorage], StorageWeakRef] = StorageWeakRef
#: These are the late copies that have not been made yet, by the address of their tensor's storage.
_uncopied: weakref.WeakValueDictionary[int, weakref.WeakSet[LateCopy]] = weakref.WeakValueDictionary()


class LateCopy:
    """Preserves the values that a tensor has now, and copies them only if they may change."""

    def __init__(self, tensor: Tensor) -> None:
        self.layout = layout_of(tensor)
        self.values: Tensor | None = None
        # The reference keeps another storage from taking this one's address.
        self._storage = _weakly(tensor.untyped_storage())
        self._of_same_storage = _uncopied.setdefault(self._storage.cdata, weakref.WeakSet())
        self._of_same_storage.add(self)
        if self._storage.cdata in data_aliases.exposed():
            before_unseen_write(tensor)

    def restore(self, saved: Tensor) -> Tensor:
        """Returns the preserved values, attached to the graph where the saved tensor is."""
        if self.values is None:
            return saved
        return self.values + (saved - saved.detach()) if torch.is_grad_enabled() else self.values


def before_unseen_write(tensor: Tensor) -> None:
    """Makes the pending copies of this storage. Layers that read the same tensor share one copy."""
    copies: dict[object, Tensor] = {}
    for late in list(_uncopied.pop(execution.address_of(tensor), ())) if _uncopied else ():
        if late.layout not in copies:
            with execution.without_modes(), torch.inference_mode(False):
                copies[late.layout] = view_into(tensor.detach(), late.layout).clone()
        late.values = copies[late.layout]
