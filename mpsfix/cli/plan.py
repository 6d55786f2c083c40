"""Say what fine-tuning a model would need, and what fits, before you download it."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import sys
from typing import Any

from mpsfix import settings, sizes
from mpsfix.device import budget, mps, system
from mpsfix.errors import SettingError
from mpsfix.fixes import FIX_NAMES

_METHODS = {"full": "full fine-tune", "full_8bit": "full, 8-bit state", "lora": "LoRA", "qlora": "QLoRA"}
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_LARGEST_COUNT = 10**7
_LEAST_RAM, _MOST_RAM = sizes.GIB, 2**14 * sizes.GIB
_COLUMNS = ("Method", "Weights", "Gradients", "Optimizer", "Peak", "Minimum", "Fits")
_LEGEND = """\
These are estimates for training with mpsfix and AdamW. They have not been checked on a Mac.
Peak: the most memory that tensors will take.
Minimum: the peak with every layer recomputed, which mpsfix does if needed.
Barely: the tensors fit, but the Mac may swap. Setting MPSFIX_MEMORY_LIMIT to the budget packs memory more tightly."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder with a config.json")
    parser.add_argument("--memory", metavar="SIZE", help="the RAM of another Mac, such as 16GB (default: this Mac)")
    parser.add_argument(
        "--batch", type=_count, default=1, metavar="N", help="sequences in a batch (default: %(default)s)"
    )
    parser.add_argument(
        "--length", type=_count, default=1024, metavar="N", help="tokens in a sequence (default: %(default)s)"
    )
    parser.add_argument("--rank", type=_count, default=16, metavar="N", help="the LoRA's rank (default: %(default)s)")
    parser.add_argument("--dtype", type=str.lower, choices=_BYTES, help="the weights' dtype (default: the config's)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def execute(options: argparse.Namespace) -> int:
    rows, length, rank = options.batch, options.length, options.rank
    ram = _ram(options.memory) if options.memory is not None else None
    if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
        raise SettingError(f"`mpsfix plan` needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from mpsfix.cli.estimate import dimensions_of, dtype_of, read_config
    from mpsfix.features.fit.estimate import Job, estimate

    allowed, ceiling, whose = _budget(ram)
    config = read_config(name := options.model.strip())
    model, dtype = dimensions_of(config, name), options.dtype or dtype_of(config)
    job = Job(rows, length, _BYTES[dtype], rank)
    needs = {method: estimate(model, job, method, ceiling) for method in _METHODS}
    findings = {
        "model": name,
        "parameters": model.parameters,
        "dtype": dtype,
        "batch": rows,
        "length": length,
        "rank": rank,
        "budget": allowed,
        "methods": {
            method: {**dataclasses.asdict(one), "fits": one.least <= allowed, "barely": ceiling < one.least <= allowed}
            for method, one in needs.items()
        },
    }
    if getattr(config, "quantization_config", None):
        print(f"mpsfix: {name} is stored quantized. These figures are for its unquantized original.", file=sys.stderr)
    print(json.dumps(findings, indent=2) if options.json else _as_text(findings, whose))
    return 0


def _count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 < (count := int(text.replace(",", ""))) <= _LARGEST_COUNT:
            return count
    raise argparse.ArgumentTypeError(f"{text} is not accepted: use a whole number from 1 to {_LARGEST_COUNT:,}.")


def _ram(text: str) -> int:
    size = sizes.parse(text, system.ram_bytes())
    if size is None or not _LEAST_RAM <= size <= _MOST_RAM:
        raise SettingError(f"--memory {text} is not accepted: use a Mac's RAM with its unit, such as 16GB.")
    return size


def _budget(ram: int | None) -> tuple[int, int, str]:
    """Returns the budget, the bytes of it that tensors may fill, and a label that says where it comes from."""
    if ram is None and (limit := settings.load(os.environ, {}, FIX_NAMES).memory_limit):
        return limit, budget.ceiling_of(limit, is_limit=True), "MPSFIX_MEMORY_LIMIT"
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
    return "\n".join(
        [heading, f"Memory budget: {sizes.describe(findings['budget'])} ({whose}).", "", *lines, "", _LEGEND]
    )
