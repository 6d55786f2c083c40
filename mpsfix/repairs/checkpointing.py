"""Makes gradient checkpointing on MPS recompute with the dropout masks of the forward pass."""

from __future__ import annotations

import contextlib
import sys
import threading
from types import ModuleType

from mpsfix.device import execution, mps
from mpsfix.log import add_note
from mpsfix.patching import checkpoint
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, NotNeeded, patch


class _CheckpointThread(threading.local):
    in_compiled_checkpoint = False
    #: This counts how often Python code has fetched the MPS generator, as it must to save, restore or seed it.
    generator_uses = 0


_thread = _CheckpointThread()


class Checkpointing(Fix):
    def check_needed(self) -> None:
        if mps.checkpoint_saves_generator():
            raise NotNeeded("this torch already saves the MPS random generator")

    @patch("torch.utils.checkpoint", diffs=("torch-checkpoint-generator",))
    def replay_the_generator(self, module: ModuleType) -> None:
        checkpoint.CHECKPOINT.listen(self, _with_generator_as_now)
        self.patcher.wrap(sys.modules["torch.mps"], "_get_default_mps_generator", _count_use, ask_device=False)

    @patch("torch._higher_order_ops.wrap", optional=True)
    def replay_in_compiled_code(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "TagActivationCheckpoint.__call__", _as_compiled_checkpoint)

    @patch("torch._prims.rng_prims", optional=True)
    def explain_the_compilers_refusal(self, module: ModuleType) -> None:
        self.patcher.wrap(type(module.run_and_save_rng_state), "__call__", _with_advice)


def _count_use(call: Call) -> object:
    _thread.generator_uses += 1
    return call.proceed()


def _with_generator_as_now(call: Call) -> checkpoint.ReplayContext:
    if not (call.get("preserve_rng_state", True) or _thread.in_compiled_checkpoint):
        return contextlib.nullcontext
    state, has_drawn = mps.generator_state(), True
    uses = _thread.generator_uses

    def compare_states() -> None:
        nonlocal has_drawn
        with execution.without_modes():
            # Code such as `fork_rng` draws, and then puts the state back.
            has_drawn = _thread.generator_uses > uses or not state.equal(mps.generator_state())

    # Setting the generator would disturb the draws of other threads, so a replay that needs none leaves it alone.
    checkpoint.after_first_pass(call, compare_states)
    return lambda: mps.generator_at(state) if has_drawn else contextlib.nullcontext()


def _as_compiled_checkpoint(call: Call) -> object:
    """Marks a compiled checkpoint, so that its generator is restored regardless of `preserve_rng_state`.

    torch.compile turns that option off and leaves the random state to its backend, but a simple backend ignores it.
    """
    earlier, _thread.in_compiled_checkpoint = _thread.in_compiled_checkpoint, True
    try:
        return call.proceed()
    finally:
        _thread.in_compiled_checkpoint = earlier


def _with_advice(call: Call) -> object:
    """Adds advice to the error of a compiler backend that can replay random operators only on other devices."""
    try:
        return call.proceed()
    except AssertionError as error:
        if "Backend not supported" in str(error):
            add_note(
                error,
                "this torch.compile backend cannot repeat a checkpoint's random numbers on MPS. Compile the layers "
                "inside the checkpoints instead of the whole model, or turn off dropout or gradient checkpointing.",
            )
        raise
