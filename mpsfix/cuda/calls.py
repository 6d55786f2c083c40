"""The everyday calls of `torch.cuda`, for memory, names, seeds and waiting."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from mpsfix.cuda.base import CudaFix
from mpsfix.cuda.virtual_gpu import VirtualGpu, VirtualGpuOnCpu, VirtualGpuOnMps
from mpsfix.patching.call import Call
from mpsfix.patching.callers import Caller, direct_caller, find_caller, is_probing_for
from mpsfix.patching.fix import patch
from mpsfix.repairs.unloading import Unloading

Answer = Callable[[VirtualGpu, Call], object]

# These calls perform an action, and libraries may make them as well as scripts.
_ACTIONS: dict[str, Answer] = {
    "init": lambda gpu, call: None,
    "set_device": lambda gpu, call: None,
    **dict.fromkeys(("nvtx.range_push", "nvtx.range_pop", "nvtx.mark"), lambda gpu, call: None),
    "ipc_collect": lambda gpu, call: None,
    "synchronize": lambda gpu, call: gpu.synchronize(),
    "empty_cache": lambda gpu, call: gpu.empty_cache(),
    "reset_peak_memory_stats": lambda gpu, call: gpu.reset_peaks(),
    "reset_max_memory_allocated": lambda gpu, call: gpu.reset_peaks(),
    "set_per_process_memory_fraction": lambda gpu, call: gpu.limit_memory(call.get("fraction")),
    "manual_seed": lambda gpu, call: gpu.seed(call.get("seed")),
    "manual_seed_all": lambda gpu, call: gpu.seed(call.get("seed")),
    **dict.fromkeys(("seed", "seed_all"), lambda gpu, call: gpu.seed_at_random()),
    "set_rng_state": lambda gpu, call: gpu.set_generator_state(call.get("new_state")),
    "set_rng_state_all": lambda gpu, call: gpu.set_generator_state(next(iter(call.get("new_states")), None)),
}
# Libraries get answers to these only in a redirected script. In any other they would conclude that CUDA exists.
_QUESTIONS: dict[str, Answer] = {
    "current_device": lambda gpu, call: 0,
    "get_device_name": lambda gpu, call: gpu.properties().name,
    "mem_get_info": lambda gpu, call: gpu.free_and_total(),
    "memory_summary": lambda gpu, call: gpu.summary(),
    "initial_seed": lambda gpu, call: gpu.initial_seed(),
    "get_rng_state": lambda gpu, call: gpu.generator_state(),
    "get_rng_state_all": lambda gpu, call: [gpu.generator_state()],
    "current_stream": lambda gpu, call: gpu.stream(),
    "default_stream": lambda gpu, call: gpu.stream(),
    "stream": lambda gpu, call: gpu.stream(),
    "Stream.__new__": lambda gpu, call: gpu.stream(),
    "Event.__new__": lambda gpu, call: gpu.event(),
}
# Stock torch answers these with 0.
_MEMORY_FIGURES: dict[str, Answer] = {
    "memory_allocated": lambda gpu, call: gpu.read_memory().allocated,
    "max_memory_allocated": lambda gpu, call: gpu.read_memory().peak_allocated,
    "memory_reserved": lambda gpu, call: gpu.read_memory().reserved,
    "max_memory_reserved": lambda gpu, call: gpu.read_memory().peak_reserved,
}
# Libraries never get these answers, since they would choose CUDA kernels or DataParallel from them.
_FOR_SCRIPTS_ONLY: dict[str, Answer] = {
    "device_count": lambda gpu, call: 1,
    "is_bf16_supported": lambda gpu, call: gpu.has_bfloat16(),
    "get_device_properties": lambda gpu, call: gpu.properties(),
    "get_device_capability": lambda gpu, call: (gpu.properties().major, gpu.properties().minor),
}
ANSWERS = _ACTIONS | _QUESTIONS | _MEMORY_FIGURES | _FOR_SCRIPTS_ONLY
# Without CUDA, stock torch ignores these calls. mpsfix keeps the last one, and applies it when the script is
# redirected.
_SETS_GENERATOR = ("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all")


class CudaCalls(CudaFix):
    def set_up(self) -> None:
        self._gpus = {"cpu": VirtualGpuOnCpu(), "mps": VirtualGpuOnMps()}
        self._has_answered = self._has_given_no_states = False
        self._early_generator_call: tuple[str, Call] | None = None

    @patch("torch")
    def answer_calls(self, _: ModuleType) -> None:
        module = sys.modules["torch.cuda"]
        for name in ANSWERS:
            answer = functools.partial(self._answer, name)
            if "." in name:
                self.patcher.wrap(module, name, answer, ask_device=False)
            else:
                self.patcher.wrap(module, name, answer, ask_device=False, as_proxy=True)
        self.patcher.wrap(module, "device.__init__", self._select_no_gpu, ask_device=False)

    def on_redirect(self) -> None:
        self.patcher.wrap(sys.modules["torch.random"], "fork_rng", self._fork_generators)
        if self._early_generator_call is not None:
            (name, call), gpu = self._early_generator_call, self._gpus[self.target]
            if name.startswith("manual_seed"):
                gpu.seed_unless_seeded_with(call.get("seed"))
            else:
                ANSWERS[name](gpu, call)

    def _fork_generators(self, call: Call) -> object:
        """Makes `fork_rng` restore the target's generator, since torch finds no CUDA GPU to restore."""
        devices = call.get("devices")
        is_for_cuda = call.get("device_type") in (None, "cuda") and (devices is None or list(devices))
        if not (is_for_cuda and call.get("enabled", True)):
            return call.proceed()
        call.set("devices", [])
        return _forked(self._gpus[self.target], functools.partial(call.function, *call.args, **call.kwargs))

    def _answer(self, name: str, call: Call) -> object:
        caller = direct_caller() if name in _FOR_SCRIPTS_ONLY else find_caller()
        if self.settings.device == "cuda" and caller.is_script and self._may_answer(name, caller):
            self.redirect()
        if name == "get_rng_state_all" and caller.is_script and not self.redirected:
            self._has_given_no_states = True
        # An empty list restores nothing on CUDA either. It is an error only if the script got the list from
        # `get_rng_state_all` before it was redirected.
        is_lost_state = self._has_given_no_states and self.redirected and caller.is_script
        if name == "set_rng_state_all" and call.get("new_states") == [] and not is_lost_state:
            return call.proceed()
        if name in _SETS_GENERATOR and not self.redirected:
            if caller.package != "torch":
                self._early_generator_call = name, call
            elif name == "manual_seed_all":
                # This call comes from `torch.manual_seed`, which seeds MPS too and so overrides any earlier call.
                self._early_generator_call = None
        if not self._may_answer(name, caller):
            return call.proceed()
        if name == "empty_cache" and not self.redirected:
            self.peer(Unloading).on_cuda_empty_cache()
        # Reading a memory figure starts Metal, so it is done only where mpsfix or accelerate has started Metal already.
        in_use = self._has_answered or "accelerate.state" in sys.modules
        if not (self.redirected or (name in _MEMORY_FIGURES and in_use and self.is_on())):
            try:
                return call.proceed()
            except Exception as error:
                if is_probing_for(type(error), self.settings) or not self.is_on():
                    raise
        self._has_answered = True
        # After a script reads the seed or state, its calls that set them must take effect too.
        if name in ("get_rng_state", "initial_seed"):
            self.redirect()
        if caller.is_script or not self.redirected:
            self.announce(f"torch.cuda's memory, seed and synchronize calls go to {self.target_name}.")
        if name == "set_per_process_memory_fraction" and self.settings.memory_limit:
            return None
        return ANSWERS[name](self._gpus[self.target], call)

    def _may_answer(self, name: str, caller: Caller) -> bool:
        if caller.package == "torch" or sys.modules["torch.mps"]._is_in_bad_fork():
            return False
        return caller.is_script or name in _ACTIONS or (self.redirected and name not in _FOR_SCRIPTS_ONLY)

    def _select_no_gpu(self, call: Call) -> None:
        if self._may_answer("device", find_caller()) and self.is_on():
            call.set("device", -1)
        call.proceed()


@contextlib.contextmanager
def _forked(gpu: VirtualGpu, fork_cpu: Callable[[], Any]) -> Iterator[None]:
    state = gpu.generator_state()
    try:
        with fork_cpu():
            yield
    finally:
        gpu.set_generator_state(state)
