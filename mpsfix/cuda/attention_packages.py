"""xformers and flash-attn have only CUDA kernels, so code that asks for them gets torch's own attention."""

from __future__ import annotations

import builtins
from types import ModuleType

from mpsfix.cuda.base import CudaFix
from mpsfix.patching.call import Call
from mpsfix.patching.callers import Caller, direct_caller, is_import_guarded, is_probing_for
from mpsfix.patching.fix import AT_ONCE, NotNeeded, patch

_PACKAGES = ("flash_attn", "xformers")
_IMPORT_PARAMETERS = ("name", "globals", "locals", "fromlist", "level")


class DiffusersXformers(CudaFix):
    @patch("diffusers.models.modeling_utils")
    def patch_models(self, module: ModuleType) -> None:
        """Patches only the models, since a pipeline passes the request on to each of its models."""
        # From diffusers 0.44 the private method does the work, and the public one is deprecated.
        switches = ("_set_use_memory_efficient_attention_xformers", "set_use_memory_efficient_attention_xformers")
        if switch := next((name for name in switches if hasattr(module.ModelMixin, name)), None):
            self.patcher.wrap(module.ModelMixin, switch, self._switch)
        if hasattr(module.ModelMixin, "set_attention_backend"):
            self.patcher.wrap(module.ModelMixin, "set_attention_backend", self._choose_backend)

    def _switch(self, call: Call) -> object:
        if not call.get("valid") or is_probing_for(ModuleNotFoundError, self.settings, past_libraries=True):
            return call.proceed()
        self._announce_substitute()
        return None

    def _choose_backend(self, call: Call) -> object:
        needs_cuda = str(call.get("backend")).lower().lstrip("_").startswith(("xformers", "flash"))
        if not needs_cuda or is_probing_for(RuntimeError, self.settings, past_libraries=True):
            return call.proceed()
        self._announce_substitute()
        return None

    def _announce_substitute(self) -> None:
        self.announce(
            "xformers and flash-attn need CUDA, so diffusers uses torch's attention. The results are the same."
        )


class AttentionPackages(CudaFix):
    @patch(AT_ONCE)
    def patch_imports(self, _: ModuleType) -> None:
        """Wraps `__import__`.

        An import finder would put the substitutes in `sys.modules`, where libraries find them.
        """
        self.check_cuda_is_promised()
        self.patcher.wrap(
            builtins,
            "__import__",
            self._import,
            parameters=_IMPORT_PARAMETERS,
            only_if=_names_package,
            ask_device=False,
        )

    @patch("diffusers.utils.import_utils", optional=True)
    def patch_diffusers(self, module: ModuleType) -> None:
        """diffusers' training scripts call `is_xformers_available`, and raise if it is false."""
        self.check_cuda_is_promised()
        if not hasattr(module, "is_xformers_available"):
            raise NotNeeded("this diffusers does not use xformers")
        self.patcher.wrap(module, "is_xformers_available", lambda call: direct_caller().is_script or call.proceed())

    def _import(self, call: Call) -> object:
        name, names = call.get("name"), call.get("globals") or {}
        try:
            return call.proceed()
        except ModuleNotFoundError:
            importer = Caller(str(names.get("__name__")), str(names.get("__file__")), 0)
            if call.get("level") or not (names and importer.is_script) or is_import_guarded():
                raise
            from mpsfix.cuda.attention_functions import MODULES

            if name not in MODULES or not self.is_on():
                raise
        package = name.partition(".")[0]
        self.announce(
            f"{package} needs CUDA, so your own code gets its attention functions from torch. "
            "The results are the same, to rounding.",
            package,
        )
        return MODULES[name if call.get("fromlist") else package]


def _names_package(args: tuple[object, ...], _: object) -> bool:
    return bool(args) and isinstance(args[0], str) and args[0].partition(".")[0] in _PACKAGES
