"""Say what fine-tuning a model would need, and what fits, before you download it."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import sys
import warnings
from typing import Any

from mpsfix import settings, sizes
from mpsfix.device import budget, mps, system
from mpsfix.errors import SettingError
from mpsfix.fixes import FIX_NAMES
from mpsfix.models import mlx_checkpoints

_METHODS = {"full": "full fine-tune", "full_8bit": "full, 8-bit state", "lora": "LoRA", "qlora": "QLoRA"}
_DTYPES = ("float32", "bfloat16", "float16")
_RANK = 16
_LIMIT = settings.variable("memory_limit")
_LARGEST_COUNT = 10**7
_LEAST_RAM, _MOST_RAM = sizes.GIB, 2**14 * sizes.GIB
_COLUMNS = ("Method", "Weights", "Gradients", "Optimizer", "Peak", "Minimum", "Without mpsfix", "Fits")
_LEGEND = """\
These are estimates for training with mpsfix and AdamW. They have not been checked on a Mac.
Optimizer: AdamW's state has the weights' dtype. An 8-bit one keeps the embeddings' state in float32.
Peak: the most memory that tensors will take.
Minimum: the peak with every layer recomputed, which mpsfix does if needed. This decides whether the run fits.
Without mpsfix: the same run's peak, with gradient checkpointing only for QLoRA. 8-bit optimizers need mpsfix."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a model or an adapter: its name on the Hugging Face Hub, or its folder"
    )
    parser.add_argument("--memory", metavar="SIZE", help="the RAM of another Mac, such as 16GB (default: this Mac)")
    parser.add_argument(
        "--batch", type=_count, default=1, metavar="N", help="sequences in a batch (default: %(default)s)"
    )
    parser.add_argument(
        "--length", type=_count, default=1024, metavar="N", help="tokens in a sequence (default: %(default)s)"
    )
    parser.add_argument("--rank", type=_count, metavar="N", help=f"the LoRA's rank (default: an adapter's, or {_RANK})")
    parser.add_argument("--dtype", type=_dtype_name, choices=_DTYPES, help="the weights' dtype (default: the config's)")
    parser.add_argument(
        "--attention", type=str.lower, choices=("sdpa", "eager"), help="attn_implementation (default: the model's)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def execute(options: argparse.Namespace) -> int:
    rows, length = options.batch, options.length
    ram = _ram(options.memory) if options.memory is not None else None
    if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
        raise SettingError(f"`mpsfix plan` needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import torch

    from mpsfix.cli.planning import configs
    from mpsfix.cli.planning.estimate import PlannedRun, estimate

    allowed, ceiling, whose = _budget(ram)
    name, rank, notes = options.model.strip(), options.rank, []
    config, adapter = configs.read_model_or_adapter(name)
    if adapter:
        notes.append(f"{name} is an adapter. These figures are for its base model, {adapter.base}.")
        name, rank = adapter.base, rank or adapter.rank
    if mlx_checkpoints.is_quantized_by_mlx(vars(config)):
        notes.append(f"{name} is an MLX checkpoint. {mlx_checkpoints.ADVICE} These figures are for that original.")
    elif getattr(config, "quantization_config", None):
        notes.append(f"{name} is stored quantized. These figures are for its unquantized original.")
    if not (dtype := options.dtype or configs.dtype_of(config)):
        dtype = "float32"
        notes.append(f"The config of {name} names no dtype, so float32 is assumed. --dtype bfloat16 changes that.")
    if isinstance(longest := getattr(config, "max_position_embeddings", None), int) and 0 < longest < length:
        notes.append(f"{name} was made for up to {longest:,} tokens, and may not run on {length:,}.")
    job = PlannedRun(rows * length, getattr(torch, dtype), rank or _RANK)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, layers = configs.measure(config, name, job, rows, options.attention)
    needs = {method: estimate(model, layers, job, method, ceiling) for method in _METHODS}
    findings = {
        "model": name,
        "parameters": model.parameters,
        "dtype": dtype,
        "batch": rows,
        "length": length,
        "rank": job.rank,
        "budget": allowed,
        "methods": {
            method: {**dataclasses.asdict(one), "fits": one.least <= allowed, "barely": ceiling < one.least <= allowed}
            for method, one in needs.items()
        },
    }
    for note in notes:
        print(f"mpsfix: {note}", file=sys.stderr)
    print(json.dumps(findings, indent=2) if options.json else _as_text(findings, whose))
    return 0


def _count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 < (count := int(text.replace(",", ""))) <= _LARGEST_COUNT:
            return count
    raise argparse.ArgumentTypeError(f"{text} is not accepted: use a whole number from 1 to {_LARGEST_COUNT:,}.")


def _dtype_name(text: str) -> str:
    name = text.strip().lower()
    return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name)


def _ram(text: str) -> int:
    size = sizes.parse(text, system.ram_bytes())
    if size is None or not _LEAST_RAM <= size <= _MOST_RAM:
        raise SettingError(f"--memory {text} is not accepted: use a Mac's RAM with its unit, such as 16GB.")
    return size


def _budget(ram: int | None) -> tuple[int, int, str]:
    """Returns the budget, the bytes of it that tensors may fill, and a label that says where it comes from."""
    if ram is None and (limit := settings.load(os.environ, {}, FIX_NAMES).memory_limit):
        return limit, budget.ceiling_of(limit, is_limit=True), _LIMIT
    if ram is None and mps.available():
        allowed, whose = budget.budget_bytes(None), "the simulated device" if mps.simulated() else "this Mac"
    else:
        ram = ram or system.ram_bytes()
        allowed, whose = budget.of_mac_with(ram), f"a Mac with {sizes.describe(ram)}"
    return allowed, budget.ceiling_of(allowed, is_limit=False), whose


def _as_text(findings: dict[str, Any], whose: str) -> str:
    table = [_COLUMNS] + [
        (
            _METHODS[method],
            *(sizes.describe(one[part]) for part in ("weights", "gradients", "optimizer_state", "peak", "least")),
            "cannot run" if one["without_mpsfix"] is None else sizes.describe(one["without_mpsfix"]),
            "barely" if one["barely"] else "yes" if one["fits"] else "no",
        )
        for method, one in findings["methods"].items()
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]
    heading = (
        "{model}: {parameters:,} parameters in {dtype}. Batches of {batch:,} x {length:,} tokens, "
        "LoRA of rank {rank} on every linear layer."
    ).format(**findings)
    parts = [heading, f"Memory budget: {sizes.describe(findings['budget'])} ({whose}).", "", *lines, "", _LEGEND]
    if any(one["barely"] for one in findings["methods"].values()):
        parts.append(_meaning_of_barely(findings["budget"], is_limit=whose == _LIMIT))
    return "\n".join(parts)


def _meaning_of_barely(allowed: int, is_limit: bool) -> str:
    if is_limit:
        return "Barely: the tensors fit, but with torch's cache the run may reach the limit, and stop with an error."
    setting = f"{_LIMIT}={allowed / sizes.GIB:.1f}GB"
    return f"Barely: the tensors fit, but with torch's cache the Mac may swap. Set {setting} to pack memory tightly."
