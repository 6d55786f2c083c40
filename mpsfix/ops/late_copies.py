"""Where stock saves a copy of a tensor for backward, a rewrite saves the tensor itself, and copies it only if needed.

torch notices any write to a saved tensor but one through `.data`. So the copy is made when the program takes `.data`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from mpsfix.backend import execution
from mpsfix.ops import data_aliases
from mpsfix.ops.replay import view_into
from mpsfix.ops.tape import copy_of_storage, layout_of

_weakly: Callable[[torch.UntypedStorage], StorageWeakRef] = StorageWeakRef


class _Storage:
    """The layers that read one storage share its copy."""

    def __init__(self, tensor: Tensor) -> None:
        # The reference keeps another storage from taking this one's address.
        self._reference = _weakly(tensor.untyped_storage())
        self.copy: Tensor | None = None


#: The storages that have no copy yet, by address.
_uncopied: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()


class LateCopy:
    """The values that a tensor has now."""

    def __init__(self, tensor: Tensor) -> None:
        address = execution.address_of(tensor)
        self._storage, self._layout = _uncopied.setdefault(address, _Storage(tensor)), layout_of(tensor)
        if address in data_aliases.exposed():
            before_unseen_write(tensor)

    def restore(self, saved: Tensor) -> Tensor:
        """Those values, at the place that the saved tensor has in the graph."""
        if self._storage.copy is None:
            return saved
        values = view_into(self._storage.copy, self._layout)
        return values + (saved - saved.detach()) if torch.is_grad_enabled() else values


def before_unseen_write(tensor: Tensor) -> None:
    if _uncopied and (storage := _uncopied.pop(execution.address_of(tensor), None)):
        with execution.without_modes(), torch.inference_mode(False):
            storage.copy = copy_of_storage(tensor.detach())
