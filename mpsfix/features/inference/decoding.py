"""`generate` launches less, since each token's time on a Mac goes into launches and not into arithmetic."""

from __future__ import annotations

import contextlib
from types import ModuleType

from torch import Tensor, nn

from mpsfix.features.inference.lora import LoraLayers
from mpsfix.features.inference.norms import Norms
from mpsfix.features.lean.fix import Lean
from mpsfix.features.lean.forms import Norm
from mpsfix.features.rewrite import RewriteFix
from mpsfix.features.state import thread
from mpsfix.models import calls
from mpsfix.models.calls import ModelCall
from mpsfix.models.survey import Survey
from mpsfix.patching.fix import patch


class Decoding(RewriteFix):
    """`lean` replaces the `forward` of LoRA layers and norms, and during `generate` passes their calls on to this."""

    @patch("transformers.modeling_utils")
    def follow_generate(self, _: ModuleType) -> None:
        calls.GENERATE.listen(self, self._before_generate)

    def _before_generate(self, call: ModelCall) -> contextlib.AbstractContextManager[object]:
        # Such code may move each layer off the GPU after its call, and the prepared weights would stay there.
        if not Survey(call.model).runs_only_library_code:
            self.stand_aside("decoding is unchanged", "the model has a hook, or runs other code of your own")
            return contextlib.nullcontext()
        lean = self.peer(Lean)
        lean.attempt(lean.replace_norms_of, call.model)
        lora_layers, norms = LoraLayers(self, lean.lora_form, call.model), Norms(self)

        def decode(form: object, module: nn.Module, hidden: Tensor) -> Tensor | None:
            return norms.run(form, module, hidden) if type(form) is Norm else lora_layers.run(module, hidden)

        return thread.within(decode=decode)
