"""The device "cuda" means the Mac's GPU."""

from __future__ import annotations

import sys
from types import ModuleType

import torch

from mpsfix.cuda.base import CudaFix
from mpsfix.cuda.legacy_types import is_cuda_type
from mpsfix.device import cuda
from mpsfix.patching import tensor_functions
from mpsfix.patching.call import Call
from mpsfix.patching.callers import is_probing_for
from mpsfix.patching.fix import patch
from mpsfix.patching.tensor_functions import Operation, Substitute

# These operations take their device as the positional argument with this index.
_DEVICE_POSITIONS = {"Tensor.to": 1, "Generator": 0, "as_tensor": 2}


class CudaDevice(CudaFix):
    @patch("torch")
    def repair_refusals(self, _: ModuleType) -> None:
        tensor_functions.repair_refusals(self, self.concerns, self.substitute_for)

    def concerns(self, operation: Operation, error: Exception) -> bool:
        if _pins_memory(operation) or (operation.name == "Tensor.record_stream" and self.redirected):
            return True
        if operation.name == "Tensor.type" and any(map(is_cuda_type, (*operation.args, *operation.kwargs.values()))):
            return False  # The `legacy_types` fix repeats the call with torch's own type.
        # Older torch reads a bare device index as a CUDA GPU, and then names CUDA in its error. A forked worker keeps
        # its error, since it could not use CUDA either.
        return (
            self._moved(operation, "CUDA" in str(error)) is not None and not sys.modules["torch.mps"]._is_in_bad_fork()
        )

    def substitute_for(self, operation: Operation, error: Exception) -> Substitute | None:
        if operation.name == "Tensor.record_stream":  # MPS has one queue, so there is no stream to record.
            return lambda: None
        if not _pins_memory(operation):
            self.begin_redirecting()
            return self._before_operation(operation)
        self.announce(
            "pin_memory() gives ordinary memory, since pinning only speeds up copies to a CUDA GPU.", "pinning"
        )
        if operation.name == "Tensor.pin_memory":
            return lambda: operation.args[0].clone()  # On CUDA, pinning also returns a copy.
        return operation.with_keywords(pin_memory=False).run

    @patch("torch._prims.rng_prims", optional=True)
    def redirect_generators(self, _: ModuleType) -> None:
        from mpsfix.cuda import generator_class

        if generator_class.CAN_CHANGE_IN_PLACE:
            self.patcher.on_undo(generator_class.intercept_calls())

    @patch("torch._dynamo.eval_frame", optional=True)
    def hide_generators_from_the_compiler(self, module: ModuleType) -> None:
        from mpsfix.cuda import generator_class

        module.skip_code(generator_class.CALL_CODE)

    @patch("torch.serialization")
    def redirect_torch_load(self, module: ModuleType) -> None:
        self.patcher.wrap(
            module,
            "default_restore_location",
            lambda call: self._with_device(call, "location", RuntimeError),
            ask_device=False,
            as_proxy=True,
        )

    @patch("transformers.modeling_utils", optional=True)
    def redirect_loading(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "PreTrainedModel.from_pretrained", self._with_device_map)

    @patch("accelerate.big_modeling", optional=True)
    def redirect_dispatching(self, module: ModuleType) -> None:
        for function in ("dispatch_model", "load_checkpoint_and_dispatch"):
            self.patcher.wrap(module, function, self._with_device_map)

    @patch("transformers.pipelines.base", optional=True)
    def redirect_pipelines(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "Pipeline.__init__", lambda call: self._with_device(call, "device", AssertionError))

    def _with_device(self, call: Call, argument: str, refusal: type[Exception]) -> object:
        if cuda.is_device(call.get(argument)) and self.is_on() and not self._script_expects(refusal):
            self.begin_redirecting()
            call.set(argument, self.target)
        return call.proceed()

    def _with_device_map(self, call: Call) -> object:
        places, limits = call.get("device_map"), call.get("max_memory")
        named = places if isinstance(places, dict) else {"": places}
        if any(map(self._is_cuda, named.values())):
            if self._script_expects(AssertionError):
                return call.proceed()
            self.begin_redirecting()
            call.set(
                "device_map", {name: self.target if self._is_cuda(place) else place for name, place in named.items()}
            )
        if self.target == "mps" and isinstance(limits, dict) and any(map(self._is_cuda, limits)):
            self.begin_redirecting()
            call.set("max_memory", {"mps" if self._is_cuda(place) else place: size for place, size in limits.items()})
        return call.proceed()

    def _script_expects(self, refusal: type[Exception]) -> bool:
        return not self.redirected and is_probing_for(refusal, self.settings, past_libraries=True)

    def _is_cuda(self, place: object) -> bool:
        """Returns whether `place` means a CUDA GPU. Index 0 does not where torch itself reads it as the Mac's GPU."""
        if type(place) is int:
            return self.target == "cpu" or place > 0 or torch.device(place).type != "mps"
        return cuda.is_device(place)

    def begin_redirecting(self) -> None:
        if self.patcher.is_first_time("redirect"):
            from mpsfix.cuda import generator_class

            tensor_functions.redirect_operations(self, self._before_operation)
            # On older torch a subclass replaces `torch.Generator`. A program could notice that, so it is done only
            # after the program has asked for CUDA.
            if not generator_class.CAN_CHANGE_IN_PLACE:
                self.patcher.on_undo(generator_class.intercept_calls())
            # torch.compile traces with FunctionalTensor, whose own `cuda` method asks CUDA for the current device.
            if module := sys.modules.get("torch._subclasses.functional_tensor"):
                self.patcher.replace(module.FunctionalTensor, "cuda", torch.Tensor.cuda)
        if self.redirected:
            return
        self.announce(f'there is no CUDA here, so "cuda" means {self.target_name}.')
        for fix in self.peers:
            if isinstance(fix, CudaFix):
                fix.redirected = True
                if fix.is_on():
                    with fix.contained():
                        fix.on_redirect()

    def _before_operation(self, operation: Operation) -> Substitute | None:
        moved = self._moved(operation, True)
        return None if moved is None else moved.run

    def _moved(self, operation: Operation, index_is_cuda: bool) -> Operation | None:
        """Returns the same operation on `target`, or None if it names no CUDA GPU. A move becomes a blocking one."""
        name, args, kwargs = operation
        position = _DEVICE_POSITIONS.get(name, len(args))
        if name == "Tensor.cuda":
            layout = {key: value for key, value in kwargs.items() if key == "memory_format"}
            return operation._replace(name="Tensor.to", args=(args[0], self.target), kwargs=layout)
        if name == "Tensor.type" and (dtype := _dtype_of_cuda_type(args[1] if args[1:] else kwargs.get("dtype"))):
            return operation._replace(name="Tensor.to", args=(args[0], self.target, dtype), kwargs={})
        device = args[position] if position < len(args) else kwargs.get("device")
        if not (cuda.is_device(device) or (index_is_cuda and type(device) is int)):
            return None
        if position < len(args):
            args = (*args[:position], self.target, *args[position + 1 :])
        else:
            kwargs = kwargs | {"device": self.target}
        if name == "Tensor.to":  # `Module.to` passes `non_blocking` by position.
            args = (*args[:3], False, *args[4:]) if args[3:] else args
            kwargs = {key: value for key, value in kwargs.items() if key != "non_blocking"}
        return operation._replace(args=args, kwargs=kwargs)


def _pins_memory(operation: Operation) -> bool:
    return operation.name == "Tensor.pin_memory" or bool(operation.kwargs.get("pin_memory"))


def _dtype_of_cuda_type(tensor_type: object) -> object:
    """Returns the dtype of a type such as `torch.cuda.FloatTensor`, or of its name. Returns None for anything else."""
    if isinstance(tensor_type, str) and tensor_type.startswith("torch.cuda."):
        tensor_type = getattr(sys.modules["torch.cuda"], tensor_type.removeprefix("torch.cuda."), None)
    return getattr(tensor_type, "dtype", None) if getattr(tensor_type, "is_cuda", None) is True else None
