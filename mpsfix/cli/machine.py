"""Facts about this machine and its Python, for `doctor` and `bench`.

Run as a program, this module tests the device. The test runs in a child process, since a broken MPS may crash it.
"""

from __future__ import annotations

import contextlib
import getpass
import importlib
import os
import platform
import re
import sys
from importlib import metadata
from typing import Any

import mpsfix
from mpsfix import settings
from mpsfix.cli import libraries
from mpsfix.cli.bench import trials
from mpsfix.device import budget, faults, mps, system
from mpsfix.fixes import FIX_NAMES

LIBRARIES = (*libraries.SUPPORTED, "wrapt")


def describe() -> dict[str, Any]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "mpsfix": mpsfix.__version__}
    for name in LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    macos = platform.mac_ver()[0]
    return {
        "chip": system.chip() or platform.machine(),
        "ram": system.ram_bytes(),
        "system": f"macOS {macos}" if macos else platform.system(),
        "rosetta": system.under_rosetta(),
        "versions": versions,
    }


def try_device(environment: dict[str, str], with_fixes: bool = False) -> dict[str, Any]:
    """Tests the device in a child process, and returns the keys `works`, `simulated`, `detail` and `budget`.

    `with_fixes` adds `self_checks`, `faults` and `fixes`. If the child fails after the test, its error is under
    `self_checks_error` or `import_error`.
    """
    found: dict[str, Any] = {}
    command = [sys.executable, "-m", __name__, *(["fixes"] if with_fixes else [])]
    failure = trials.run_child(command, environment, found.update)
    if failure and with_fixes and found.get("works") and "self_checks" not in found:
        found["self_checks_error"] = failure
    elif failure and "works" in found:
        found["import_error"] = failure
    return {"works": False, "simulated": False, "detail": failure, "budget": None, **found}


def anonymous(text: str) -> str:
    """Returns the text with home folders and the user's name replaced."""
    if len(home := os.path.expanduser("~")) > 1:
        text = re.sub(rf"{re.escape(home)}\b", "~", text)
    text = re.sub(r"/(Users|home)/[^/\s]+", "~", text)
    with contextlib.suppress(OSError, KeyError):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(getpass.getuser())}(?![A-Za-z0-9])", "<user>", text, flags=re.I)
    return text


def _try_here() -> bool:
    import torch

    if not mps.available():
        works, detail = False, mps.why_unavailable()
    else:
        try:
            works = (torch.ones(256, device="mps") * 2).sum().item() == 512
            detail = "works" if works else "a test sum came out wrong"
        except RuntimeError as error:
            works, detail = False, f"an allocation fails: {error}"
    trials.report(
        {"works": works, "simulated": mps.simulated(), "detail": detail, "budget": _budget() if works else None}
    )
    return works


def _budget() -> int:
    return budget.budget_bytes(settings.load(os.environ, {}, FIX_NAMES).memory_limit)


def _report_fixes() -> None:
    try:
        importlib.import_module("transformers.trainer")
    finally:
        trials.report({"fixes": {name: {"state": f.state, "reason": f.reason} for name, f in mpsfix.status().items()}})


if __name__ == "__main__":
    device_works = _try_here()
    if "fixes" in sys.argv:
        if device_works:
            trials.report({"faults": [fault.name for fault in faults.present()]})
            trials.report({"self_checks": importlib.import_module("mpsfix.features.self_checks").run_all()})
        _report_fixes()
