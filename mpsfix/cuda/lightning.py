"""Lightning refuses its `cuda` accelerator on a Mac, and its `ddp` strategies on MPS."""

from __future__ import annotations

import weakref
from types import ModuleType

from mpsfix.cuda.base import CudaFix
from mpsfix.cuda.process_group import hook_would_not_run, too_many_processes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import patch

#: These values of `devices` mean one device. 0 is among them because `torch.cuda.device_count()` returns it.
_ONE_DEVICE = ("auto", "0", "1", "-1", "0,", "[0]", "(0,)")


class Lightning(CudaFix):
    def set_up(self) -> None:
        self._allowed: weakref.WeakSet[object] = weakref.WeakSet()

    @patch("lightning.pytorch.trainer.connectors.accelerator_connector")
    @patch("pytorch_lightning.trainer.connectors.accelerator_connector", optional=True)
    def patch_trainer(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "_AcceleratorConnector.__init__", self._connect)

    @patch("lightning.fabric.connector", optional=True)
    @patch("lightning_fabric.connector", optional=True)
    def patch_fabric(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "_Connector.__init__", self._connect)

    def _connect(self, call: Call) -> object:
        accelerator, strategy = call.get("accelerator", "auto"), call.get("strategy", "auto")
        names_cuda = accelerator == "cuda" or type(accelerator).__name__ == "CUDAAccelerator"
        is_ddp = (strategy if isinstance(strategy, str) else type(strategy).__name__).lower().startswith("ddp")
        try:
            return call.proceed()
        except Exception as error:
            is_refusal = (names_cuda and "CUDAAccelerator" in str(error)) or (is_ddp and "MPS" in str(error))
            if not (is_refusal and self.redirect_unless_probing(type(error))):
                raise
        devices, nodes = call.get("devices", "auto"), call.get("num_nodes", 1)
        if str(devices).strip() not in _ONE_DEVICE or nodes > 1:
            raise too_many_processes(f"devices={devices!r} and num_nodes={nodes}")
        if getattr(strategy, "_ddp_comm_hook", None):  # Lightning registers the hook only on CUDA.
            raise hook_would_not_run("`ddp_comm_hook`")
        self.announce(f"Lightning trains in this one process, on {self.target_name}.")
        call.set("accelerator", self.target)
        call.set("devices", 1)
        if any(start in str(getattr(strategy, "_start_method", strategy)) for start in ("fork", "spawn", "notebook")):
            call.set("strategy", "auto")  # A forked process cannot use Metal.
        elif is_ddp:
            self.patcher.wrap_once(type(call.instance), "_check_config_and_set_final_flags", self._check_as_for_the_cpu)
            self._allowed.add(call.instance)
        return call.proceed()

    def _check_as_for_the_cpu(self, call: Call) -> object:
        """Runs Lightning's check as if for the CPU, since nothing else in Lightning refuses ddp on MPS.

        The `distributed` fix makes the strategy itself work.
        """
        if call.instance not in self._allowed:
            return call.proceed()
        call.set("accelerator", "cpu")
        call.proceed()
        call.instance._accelerator_flag = self.target
        return None
