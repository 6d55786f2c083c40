"""bitsandbytes' optimizers on MPS: its own updates, in pieces, and its own format of state."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mpsfix.device import execution
from mpsfix.features.quantized.eight_bit_adam import BLOCK
from mpsfix.features.quantized.update_pieces import PIECE, update_in_pieces

_EIGHT_BIT_UPDATE = "optimizer_update_8bit_blockwise"
#: bitsandbytes' names for the state of torch's AdamW and RMSprop.
_STATE_NAMES = {"exp_avg": "state1", "exp_avg_sq": "state2", "square_avg": "state1"}


def is_usable() -> bool:
    """Whether it is installed, in a release whose 8-bit update is written in plain torch."""
    try:
        importlib.import_module("bitsandbytes.optim")
    except Exception:  # Without CUDA, old releases raise errors of many kinds.
        return False
    return has_eight_bit_kernel("CPU")


def has_eight_bit_kernel(device: str) -> bool:
    is_known = hasattr(torch.ops.bitsandbytes, _EIGHT_BIT_UPDATE)
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(f"bitsandbytes::{_EIGHT_BIT_UPDATE}", device)


def update_eight_bit_state(arguments: Mapping[str, Any]) -> None:
    """Runs bitsandbytes' CPU kernel on MPS. It calls only torch's operators and a quantizer, which both work there."""
    operator = getattr(torch.ops.bitsandbytes, _EIGHT_BIT_UPDATE).default

    def kernel(**given: Any) -> None:
        given = {"weight_decay": 0.0, "gnorm_scale": 1.0, "skip_zeros": False, **given}
        operator._op_dk(torch._C.DispatchKey.CPU, *(given[one.name] for one in operator._schema.arguments))

    with torch.no_grad():
        update_state(kernel, arguments)


def update_state(update: Callable[..., object], arguments: Mapping[str, Any]) -> None:
    """Runs one of bitsandbytes' two updates in pieces, since each makes several float32 copies of all its inputs."""
    sizes = {"p": 1, "state1": 1, "state2": 1, "absmax1": BLOCK, "absmax2": BLOCK}
    written = {name: (arguments[name], each) for name, each in sizes.items() if arguments.get(name) is not None}
    count, needs_norms = arguments["p"].numel(), arguments.get("max_unorm", 0) > 0
    with _compiling_if_possible():
        # A small weight is updated whole, since pieces would save no memory.
        if count <= 2 * PIECE or needs_norms or not all(tensor.is_contiguous() for tensor, _ in written.values()):
            update(**arguments)
            return
        # `.data` leaves the weight's version unchanged, as bitsandbytes' own kernels do.
        written["p"] = arguments["p"].data, 1
        update_in_pieces(functools.partial(update, **arguments), count, {"g": arguments["g"]}, written)


def _compiling_if_possible() -> contextlib.AbstractContextManager[None]:
    """Turns compiling off if it cannot work. bitsandbytes tries it at every call, and each failure takes seconds."""
    return contextlib.nullcontext() if can_compile() else execution.eager_in_this_thread()


@functools.cache
def can_compile() -> bool:
    try:
        torch.compile(lambda tensor: tensor + 1)(torch.zeros(2, device="mps"))
    except Exception:
        return False
    return True


def holds_torch_state(state_dict: Mapping[str, Any]) -> bool:
    return any(isinstance(state, dict) and state.keys() & _STATE_NAMES for state in state_dict["state"].values())


def holds_own_state(state_dict: Mapping[str, Any]) -> bool:
    states = (state for state in state_dict["state"].values() if isinstance(state, dict))
    return any(name == "state1" or str(name).startswith("__bnb") for state in states for name in state)


def from_torch_state(optimizer: Any, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the state of torch's AdamW or RMSprop to the format of `optimizer`."""
    optimizer.check_overrides()  # Trainer keeps the state of embeddings in 32 bits.
    states, groups = dict(state_dict["state"]), list(state_dict["param_groups"])
    # Groups that do not match are left for bitsandbytes to refuse.
    for group_index, (group, saved) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
        groups[group_index] = {name: saved.get(name, value) for name, value in ({**saved, **group}).items()}
        for index, key in enumerate(saved["params"][: len(group["params"])]):
            if key in states:
                states[key] = _converted(states[key], optimizer.get_config(group_index, index, group))
    return {**state_dict, "state": states, "param_groups": groups}


def _converted(state: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    functional = sys.modules["bitsandbytes.functional"]
    converted = {name: value for name, value in state.items() if name not in _STATE_NAMES} | {
        "step": int(state["step"])
    }
    for theirs in state.keys() & _STATE_NAMES:
        name, values = _STATE_NAMES[theirs], state[theirs].to("cpu", torch.float32).contiguous()
        if config["optim_bits"] == 8 and values.numel() >= config["min_8bit_size"]:
            code: Tensor = functional.create_dynamic_map(signed=name == "state1").cpu()
            values, scales = torch.ops.bitsandbytes.quantize_blockwise(values, code, BLOCK)
            converted |= {f"qmap{name[-1]}": code, f"absmax{name[-1]}": scales}
        converted[name] = values
    return converted
