"""The `forward` of a backbone. Heads, PEFT, TRL and sentence-transformers all go through one."""

from __future__ import annotations

import weakref
from collections.abc import Container
from typing import TYPE_CHECKING

from mpsfix.hooks.model_call import ModelCall, ModelCallFix, is_on_mps
from mpsfix.patching.call import Call
from mpsfix.settings import Settings

if TYPE_CHECKING:
    from torch import nn


class BackboneCallFix(ModelCallFix):
    """A backbone's class is patched when a model that holds one is first called."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._backbones: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._classes: set[type] = set()

    def backbone_names(self) -> Container[str]:
        """The classes that are taken for a backbone, whatever they hold."""
        raise NotImplementedError

    def wants_backbone(self, backbone: nn.Module) -> bool:
        raise NotImplementedError

    def on_backbone_call(self, call: Call) -> object:
        raise NotImplementedError

    def on_model_call(self, call: ModelCall) -> object:
        if call.model not in self._models:
            self._patch_backbones(call.model)
        return call.proceed()

    def _patch_backbones(self, model: nn.Module) -> None:
        from mpsfix.models.backbone import find_backbones

        if not self._models:
            for known in (self._models, self._backbones, self._classes):
                self.patcher.on_undo(known.clear)
        self._models.add(model)
        for backbone in filter(self.wants_backbone, find_backbones(model, self.backbone_names())):
            self._backbones.add(backbone)
            if type(backbone) not in self._classes:
                self._classes.add(type(backbone))
                self.patcher.wrap(type(backbone), "forward", self._forward)

    def _forward(self, call: Call) -> object:
        is_wanted = call.instance in self._backbones and is_on_mps(call.instance)
        return self.on_backbone_call(call) if is_wanted else call.proceed()
