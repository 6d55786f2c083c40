"""A Mac has one GPU and no NCCL. A group of one process has nothing to exchange, so it works without NCCL."""

from __future__ import annotations

import functools
import os
import sys
from types import ModuleType
from typing import Any

import torch

from mpsfix import tree
from mpsfix.cuda.base import CudaFix
from mpsfix.device import cuda, mps
from mpsfix.errors import DeviceError
from mpsfix.models.calls import is_on_mps
from mpsfix.patching import wrapped
from mpsfix.patching.call import Call
from mpsfix.patching.callers import is_probing_for
from mpsfix.patching.fix import patch

#: This gives the positions of each collective's output and input arguments, or None if it works in place.
_COLLECTIVES: dict[str, tuple[int, int] | None] = {
    **dict.fromkeys(("all_reduce", "all_reduce_coalesced", "broadcast", "reduce")),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_single", "scatter"), (0, 1)),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"), (0, 1)),
    **dict.fromkeys(("all_to_all", "all_to_all_single"), (0, 1)),
    "gather": (1, 0),
}
#: A DistributedDataParallel that only calls its module has this attribute. It names the device that inputs are moved
#: to, or is "" if they stay where they are.
_INPUT_DEVICE = "_inputs_go_to"


def too_many_processes(asked: str) -> DeviceError:
    return DeviceError(
        f"This program asks for {asked}, but a Mac has only one GPU. Run it as one process, as with `torchrun "
        "--nproc_per_node 1` or Lightning's `devices=1`."
    )


def hook_would_not_run(hook: str) -> DeviceError:
    return DeviceError(
        f"With one process on a Mac, DistributedDataParallel only calls its module, so {hook} would have no effect. "
        "Remove it. To change gradients, use `parameter.register_hook`, or do so before the optimizer's step."
    )


class ProcessGroup(CudaFix):
    @patch("torch.distributed.distributed_c10d")
    def patch_groups(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "init_process_group", self._start_group, ask_device=False)
        if module.is_initialized():
            self._patch_collectives(module)

    def _patch_collectives(self, module: ModuleType) -> None:
        """A program that starts no process group gets none of these patches."""
        if not self.patcher.is_first_time("collectives"):
            return
        self.patcher.wrap(module, "new_group", self._start_group, ask_device=False)
        self.patcher.wrap(module, "barrier", self._barrier, ask_device=False)
        for name, places in _COLLECTIVES.items():
            if hasattr(module, name):
                self.patcher.wrap(module, name, functools.partial(self._exchange, places), ask_device=False)
        names = [name for name in (*_COLLECTIVES, "barrier", "new_group") if hasattr(module, name)]
        wrapped.rebind_renamed_aliases(getattr(module, name) for name in names)
        ddp = torch.nn.parallel.DistributedDataParallel
        self.patcher.wrap(ddp, "__init__", self._set_up_ddp, ask_device=False)
        self.patcher.wrap(ddp, "__setstate__", _restore_ddp, ask_device=False)
        for name in ("register_comm_hook", "_register_builtin_comm_hook", "_register_buffer_comm_hook"):
            if hasattr(ddp, name):
                self.patcher.wrap(ddp, name, _refuse_hook, ask_device=False)
        self.patcher.wrap(ddp, "join_hook", _refuse_join, ask_device=False)
        self.patcher.replace(ddp, "forward", _forward_of_ddp(ddp.forward))

    @patch("torch.distributed.run", diffs=("torch-standalone-address",), optional=True)
    def patch_torchrun(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "determine_local_world_size", _one_process_for_the_gpu)
        self.patcher.wrap(module, "config_from_args", _on_the_loopback_address)

    def _start_group(self, call: Call) -> object:
        self._patch_collectives(sys.modules["torch.distributed.distributed_c10d"])
        distributed = sys.modules["torch.distributed"]
        names_gpu = cuda.is_device(device := call.get("device_id")) or (self.redirected and mps.is_device(device))
        asks_for_cuda = names_gpu or "nccl" in str(call.get("backend")).lower()
        if not asks_for_cuda or not self.redirect_unless_probing(RuntimeError):
            return call.proceed()
        size = distributed.get_world_size() if distributed.is_initialized() else call.get("world_size", -1)
        if (size := int(size if size > 0 else os.environ.get("WORLD_SIZE", 1))) > 1:
            raise too_many_processes(f"{size} processes with NCCL")
        self.announce('there is no NCCL here, so the process group uses the backend "gloo".')
        call.set("backend", "gloo")
        for option in ("device_id", "pg_options"):
            if call.get(option) is not None:
                call.set(option, None)
        return call.proceed()

    def _barrier(self, call: Call) -> object:
        """Ignores a failed barrier in a group of one process.

        Some torch releases make the barrier's tensor on the accelerator, and some refuse `device_ids` for gloo.
        """
        try:
            return call.proceed()
        except RuntimeError:
            if not (_is_alone(call.get("group")) and self.is_on()):
                raise
        return _Finished([]) if call.get("async_op") else None

    def _exchange(self, places: tuple[int, int] | None, call: Call) -> object:
        named = call.named_arguments()
        tensors = tree.tensors(named)
        if not (any(tensor.is_mps for tensor in tensors) and _is_alone(call.get("group"))):
            return call.proceed()
        if not self.redirected and is_probing_for(NotImplementedError, self.settings, past_libraries=True):
            return call.proceed()
        outputs, inputs = (tree.tensors(call.argument_at(place)) for place in places) if places else (tensors, tensors)
        _check_is_a_copy(named, outputs, inputs)
        self.announce(
            "MPS has no collectives such as all_reduce. With one process they are plain copies, so mpsfix copies.",
            "collectives",
        )
        if places:
            for output, source in zip(outputs, inputs, strict=True):
                output.detach().copy_(source.detach().reshape(output.shape))
        return _Finished(outputs) if call.get("async_op") else None

    def _set_up_ddp(self, call: Call) -> object:
        module, names_gpu = call.get("module"), bool(call.get("device_ids"))
        weights = list(module.parameters()) if isinstance(module, torch.nn.Module) else []
        is_moved = any(weight.is_mps for weight in weights) or (names_gpu and self.redirected and self.target == "cpu")
        if not (is_moved and _is_alone(call.get("process_group")) and any(one.requires_grad for one in weights)):
            return call.proceed()
        if call.get("mixed_precision") is not None:
            raise hook_would_not_run("`mixed_precision`")
        self.announce("there is only one process, so DistributedDataParallel calls its module directly.", "ddp")
        # torch sets everything up for a tiny module on the CPU, so every method of the class still works.
        distributed, device = sys.modules["torch.distributed"], weights[0].device
        real = {"module": module, "device": device, "device_type": device.type}
        real |= {"device_ids": [0] if names_gpu else None, "output_device": 0 if names_gpu else None}
        real |= {"process_group": call.get("process_group") or distributed.group.WORLD}
        for name, value in {"module": _module_on_the_cpu(), "device_ids": None, "output_device": None}.items():
            call.set(name, value)
        # The program's own group may not support CPU tensors.
        call.set("process_group", distributed.new_group(backend="gloo"))
        call.proceed()
        for name, value in real.items():
            setattr(call.instance, name, value)
        setattr(call.instance, _INPUT_DEVICE, self.target if names_gpu else "")
        self._patch_batch_norm()
        return None

    def on_redirect(self) -> None:
        self._patch_batch_norm()
        self.patcher.wrap_once(torch.nn.DataParallel, "forward", _with_inputs_moved)

    def _patch_batch_norm(self) -> None:
        self.patcher.wrap_once(torch.nn.SyncBatchNorm, "forward", _without_syncing)


class _Finished:
    """Replaces the work handle that a collective returns under `async_op`. Its work is always complete."""

    def __init__(self, tensors: list[Any]) -> None:
        self._tensors = tensors

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    is_success = is_completed

    def result(self) -> list[Any]:
        return self._tensors

    def get_future(self) -> object:
        future: torch.futures.Future[list[Any]] = torch.futures.Future()
        future.set_result(self._tensors)
        return future


def _is_alone(group: object) -> bool:
    distributed = sys.modules["torch.distributed"]
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size(group) == 1)


def _check_is_a_copy(arguments: dict[str, Any], outputs: list[Any], inputs: list[Any]) -> None:
    """Raises for a collective that is not a plain copy, because NCCL would scale its values or refuse it."""
    if "op" in arguments and arguments["op"] == sys.modules["torch.distributed"].ReduceOp.PREMUL_SUM:
        raise DeviceError("ReduceOp.PREMUL_SUM needs NCCL. Multiply the tensor yourself, and use ReduceOp.SUM.")
    if any(arguments.get(name) for name in ("src", "dst", "group_src", "group_dst")):
        raise DeviceError("This group has one process, so a collective's source or destination must be rank 0.")
    if [(one.dtype, one.numel()) for one in outputs] != [(one.dtype, one.numel()) for one in inputs]:
        raise DeviceError("In a group of one process, a collective's output must have its input's dtype and size.")


def _refuse_hook(call: Call) -> object:
    if not hasattr(call.instance, _INPUT_DEVICE):
        return call.proceed()
    default_hooks = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
    # With one process this hook changes nothing.
    if default_hooks and call.get("hook") is default_hooks.allreduce_hook:
        return None
    raise hook_would_not_run("a communication hook")


def _refuse_join(call: Call) -> object:
    if hasattr(call.instance, _INPUT_DEVICE):
        raise DeviceError("DistributedDataParallel's `join` waits for other processes, and a Mac runs one. Remove it.")
    return call.proceed()


def _module_on_the_cpu() -> object:
    """Makes a module with one parameter. It draws no random numbers, so the program's own draws stay the same."""
    return torch.nn.ParameterList([torch.zeros(1, device="cpu", dtype=torch.float32)])


def _forward_of_ddp(original: Any) -> Any:
    """Returns a replacement for `forward`. With `Patcher.wrap`, torch.compile would trace the original instead."""

    @functools.wraps(original)
    def forward(self: Any, *inputs: object, **kwargs: object) -> object:
        if (device := getattr(self, _INPUT_DEVICE, None)) is None:
            return original(self, *inputs, **kwargs)
        if device:
            inputs, kwargs = tree.map_tensors((inputs, kwargs), lambda tensor: tensor.to(device))
        return self.module(*inputs, **kwargs)

    return forward


def _restore_ddp(call: Call) -> object:
    """Restores a copied or unpickled DistributedDataParallel with a CPU module, and then puts the real one back."""
    if _INPUT_DEVICE not in (state := call.get("state")):
        return call.proceed()
    modules = state["_modules"]
    call.set("state", {**state, "_modules": type(modules)({**modules, "module": _module_on_the_cpu()})})
    call.proceed()
    call.instance.module = modules["module"]
    return None


def _without_syncing(call: Call) -> object:
    """Runs a plain batch norm, since SyncBatchNorm refuses MPS before it checks whether there is only one process."""
    if not (call.instance.training and _is_alone(call.instance.process_group)):
        return call.proceed()
    return sys.modules["torch.nn.modules.batchnorm"]._BatchNorm.forward(call.instance, call.get("input"))


def _with_inputs_moved(call: Call) -> object:
    """Moves the inputs to the model's device, as DataParallel does on one CUDA GPU."""
    if is_on_mps(call.instance) and not call.instance.device_ids:
        call.args, call.kwargs = tree.map_tensors((call.args, call.kwargs), lambda tensor: tensor.to("mps"))
    return call.proceed()


def _one_process_for_the_gpu(call: Call) -> object:
    return 1 if call.get("nproc_per_node") == "gpu" else call.proceed()


def _on_the_loopback_address(call: Call) -> object:
    """torchrun would take the Mac's own name for its address, and many Macs cannot resolve that."""
    options = call.get("args")
    if options.rdzv_endpoint.startswith("localhost:") and options.nnodes in ("1", "1:1") and not options.local_addr:
        options.local_addr = "127.0.0.1"
    return call.proceed()
