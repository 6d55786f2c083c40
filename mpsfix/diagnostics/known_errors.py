"""Adds advice to the errors that an upgrade or a setting fixes."""

from __future__ import annotations

import functools
import re
from types import ModuleType
from typing import Any, NamedTuple

from mpsfix import sizes
from mpsfix.device import mps
from mpsfix.models import error_notes, mlx_checkpoints
from mpsfix.patching import probes
from mpsfix.patching.call import Call
from mpsfix.patching.fix import Fix, patch


class KnownError(NamedTuple):
    #: An error matches if it contains any of these texts. "…" stands for any text.
    texts: tuple[str, ...]
    advice: str

    def matches(self, message: str) -> bool:
        patterns = (".*".join(map(re.escape, text.split("…"))) for text in self.texts)
        return any(re.search(pattern, message, re.DOTALL) for pattern in patterns)


_USE_THE_GPU = (
    '`device_map="auto"` counts only the memory that macOS reports as free, which leaves out much that it can '
    'reclaim. If the model fits the GPU, use `device_map="mps"`.'
)
KNOWN_ERRORS = (
    KnownError(
        ("Can't infer missing attention mask on",),
        "Pass `attention_mask` to `generate`, or upgrade transformers to 4.45 or later.",
    ),
    KnownError(
        ("packages that were not found in your environment: …flash_attn",),
        "flash_attn needs CUDA. Upgrade transformers to 4.51 or later, which ignores a model's optional flash_attn "
        "imports.",
    ),
    KnownError(
        ("device mps:0 is invalid",),
        'Upgrade safetensors to 0.8 or later, or name the device "mps", without an index.',
    ),
    KnownError(
        ("module 'torch.mps' has no attribute 'device'",),
        "Upgrade sentence-transformers to 5.6 or later, whose cached losses support MPS. Or use the plain loss, "
        "such as `MultipleNegativesRankingLoss`.",
    ),
    KnownError(
        (
            "You are trying to offload the whole model to the disk",
            "had weights offloaded to the disk",
            "device disk is invalid",
            "to dispatch this model according to this",
            "Some modules are dispatched on the CPU or the disk",
        ),
        _USE_THE_GPU,
    ),
    KnownError(
        ("No module named 'flash_attn", "No module named 'xformers"),
        "This package needs CUDA. With `MPSFIX_DEVICE=cuda`, mpsfix runs its attention functions on torch. Its "
        "other functions are not available.",
    ),
    KnownError(
        tuple(f"No module named '{name}'" for name in ("liger_kernel", "triton", "apex", "deepspeed", "pynvml")),
        "This package needs CUDA, and has no Mac version. Remove the import, and the option that needs it.",
    ),
    KnownError(
        (
            "No module named 'bitsandbytes'",
            "requires…bitsandbytes",
            "bitsandbytes optimizers",
            "tried to instantiate bnb",
        ),
        "Install bitsandbytes 0.50 or later, which runs on MPS. Or load the model in bfloat16 with no "
        '`quantization_config`, and use `optim="adamw_torch"`.',
    ),
    KnownError(
        ("GPU is required to…quantize", "GPU is required to run AWQ", "No GPU found. A GPU is needed"),
        "This quantization needs CUDA. Load the unquantized model in bfloat16.",
    ),
    KnownError(
        ("doesn't have NCCL built in",),
        "A Mac has one GPU, and no NCCL. Run one process, and do not skip mpsfix's `distributed` fix.",
    ),
    KnownError(
        (
            "Torch not compiled with CUDA enabled",
            "Tried to instantiate dummy base class",
            "type torch.cuda.…not available",
        ),
        'This CUDA feature has no MPS equivalent, or its fix is skipped. Use `device="mps"`, or put the line under '
        "`if torch.cuda.is_available():` and unset `MPSFIX_DEVICE=cuda`.",
    ),
    KnownError(
        ("Expected all tensors to be on the same device…mps", "Placeholder storage has not been allocated on MPS"),
        "Trainer moves its model to MPS, and the outputs stay there. Use `output.cpu()`, or `tensor.to(model.device)`. "
        "`MPSFIX_DEVICE=cpu` keeps everything on the CPU.",
    ),
)


class KnownErrors(Fix):
    @patch("torch")
    def explain_errors(self, _: ModuleType) -> None:
        error_notes.explain_errors(self, self.explain)

    @patch("transformers.modeling_utils")
    def watch_loading(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "PreTrainedModel.from_pretrained", self._from_pretrained)

    @patch("transformers.dynamic_module_utils", optional=True)
    def watch_remote_code(self, module: ModuleType) -> None:
        self.patcher.wrap(module, "check_imports", error_notes.with_notes)

    def explain(self, error: BaseException) -> str | None:
        message = str(error)
        return next((known.advice for known in KNOWN_ERRORS if known.matches(message)), None)

    def _from_pretrained(self, call: Call) -> object:
        automatic = isinstance(call.get("device_map"), str) and call.get("max_memory") is None
        model: Any = error_notes.with_notes(call, functools.partial(_explain_mlx_checkpoint, call))
        if automatic and "disk" in (getattr(model, "hf_device_map", None) or {}).values():
            size = sum(weight.numel() * weight.element_size() for weight in model.parameters())
            if size < mps.recommended_bytes():
                self.announce(
                    f"part of this model was offloaded to disk, although its {sizes.describe(size)} fit the GPU. "
                    f"{_USE_THE_GPU}"
                )
        return model


def _explain_mlx_checkpoint(call: Call, error: BaseException) -> str | None:
    if isinstance(error, TypeError):  # The call's arguments are wrong, whatever the checkpoint is.
        return None

    def is_from_mlx() -> bool:
        if hasattr(config := call.get("config"), "to_dict"):
            return mlx_checkpoints.is_quantized_by_mlx(vars(config))
        stored = call.instance.config_class.get_config_dict(call.argument_at(0), local_files_only=True)[0]
        return mlx_checkpoints.is_quantized_by_mlx(stored)

    return f"this is an MLX checkpoint. {mlx_checkpoints.ADVICE}" if probes.holds(is_from_mlx) else None
