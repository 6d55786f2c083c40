"""For every batch, Trainer sets each module to training mode again, and counts the weights to log its flops.

A LoRA's model has thousands of modules, so these walks take up to a third of a batch's CPU time. A quicker walk shows
whether they would find anything new.
"""

from __future__ import annotations

import operator
import sys
import weakref
from itertools import repeat
from types import ModuleType

from torch import nn

from mpsfix.models import origin, trainer
from mpsfix.models.survey import all_modules
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch


class ModelWalks(Fix):
    def set_up(self) -> None:
        #: For each model, the number and the sizes of its weights when they were last counted, and that count.
        self._counts: weakref.WeakKeyDictionary[nn.Module, tuple[list[int], int]] = weakref.WeakKeyDictionary()

    @patch("transformers.modeling_utils")
    def patch_walks(self, module: ModuleType) -> None:
        self.use(trainer.ANNOUNCE_SETTINGS)
        self.patcher.wrap(module, "ModuleUtilsMixin.num_parameters", self._count)
        self.patcher.wrap(module, "PreTrainedModel.train", _set_mode)

    def _count(self, call: Call) -> object:
        """Trainer's question gets the last answer, unless a weight has come, gone, been tied or changed its size."""
        is_trainers = trainer.announced.settings is not None and call.named_arguments() == {"exclude_embeddings": True}
        if not is_trainers:
            return call.proceed()
        tables = [module._parameters for module in all_modules(call.instance)]
        weights = [weight for table in tables if table for weight in table.values() if weight is not None]
        sizes = [len(set(map(id, weights))), *(weight.numel() for weight in weights)]
        if (known := self._counts.get(call.instance)) is None or known[0] != sizes:
            known = self._counts[call.instance] = sizes, call.proceed()
        return known[1]


def _set_mode(call: Call) -> object:
    """A model that already trains is left as it is, unless `train` does more in it than set a flag."""
    model = call.instance
    if trainer.announced.settings is None or call.get("mode", True) is not True or getattr(model, "use_kernels", False):
        return call.proceed()
    states = list(map(vars, modules := all_modules(model)))
    if not all(map(dict.get, states, repeat("training"))) or any(map(operator.contains, states, repeat("train"))):
        return call.proceed()
    known = (nn.Module.train, sys.modules["transformers.modeling_utils"].PreTrainedModel.train)
    kinds: set[type[nn.Module]] = set(map(type, modules))
    if all(kind.train in known for kind in kinds) and all(map(origin.is_library_code, known)):
        return model
    return call.proceed()
