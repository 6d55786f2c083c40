"""Check this machine, its libraries and its variables. Exits with 1 if it finds a problem."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mpsfix import settings, sizes
from mpsfix.cli import libraries, machine
from mpsfix.device import mps, system, watermarks
from mpsfix.device.faults import FAULTS
from mpsfix.errors import SettingError
from mpsfix.fixes import FIX_NAMES
from mpsfix.patching.status import ACTIVE, FAILED, SKIPPED, WAITING

_SHOWN_VARIABLES = ("MPSFIX", "PYTORCH_MPS_", mps.FALLBACK, "ACCELERATE_USE_CPU", "ACCELERATE_TORCH_DEVICE", "MTL_")
_PASSED = "passed"
_HARMFUL_WHEN_ON = {
    "ACCELERATE_USE_CPU": "keeps training on the CPU",
    "PYTORCH_MPS_FAST_MATH": "trades accuracy for speed",
    "MTL_DEBUG_LAYER": "slows every Metal call",
    "MTL_SHADER_VALIDATION": "slows every Metal call",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with the state of every fix")


def execute(options: argparse.Namespace) -> int:
    findings = examine()
    print(json.dumps(findings, indent=2) if options.json else as_text(findings))
    return int(bool(findings["problems"]))


def examine() -> dict[str, Any]:
    variables = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SHOWN_VARIABLES)}
    refusal = _refusal(variables)
    environment = {name: value for name, value in os.environ.items() if not (refusal and name.startswith("MPSFIX"))}
    device = machine.try_device(environment, with_fixes=True)
    fixes, import_error = device.pop("fixes", {}), device.pop("import_error", None)
    checks, checks_error = device.pop("self_checks", {}), device.pop("self_checks_error", None)
    unrepaired = _unrepaired_faults(device.pop("faults", []), fixes)
    findings = {**machine.describe(), "budget": device.pop("budget"), "mps": device, "startup": _starts_by_itself()}
    problems = [
        *_installation_problems(findings, import_error),
        *([refusal] if refusal else []),
        *_variable_problems(variables),
        *(
            f"The {name} fix does not work with these library versions: {fix['reason']}"
            for name, fix in fixes.items()
            if fix["state"] == FAILED
        ),
        *_self_check_problems(checks, checks_error),
    ]
    # Only the parts that are made anonymous below can contain a path.
    device["detail"] = machine.anonymous(str(device["detail"]))
    return {
        **findings,
        "variables": {name: machine.anonymous(value) for name, value in variables.items()},
        "fixes": {name: {**fix, "reason": machine.anonymous(fix["reason"])} for name, fix in fixes.items()},
        "self_checks": {
            rewrite: {dtype: machine.anonymous(fault or _PASSED) for dtype, fault in faults.items()}
            for rewrite, faults in checks.items()
        },
        "faults": unrepaired,
        "unsupported": list(libraries.remarks(findings["versions"])),
        "problems": [machine.anonymous(problem) for problem in problems],
    }


def _unrepaired_faults(names: Sequence[str], fixes: Mapping[str, Mapping[str, str]]) -> list[dict[str, str | None]]:
    """Lists the faults that no active fix repairs. Most programs never meet them, so they are not problems."""
    active = {name for name, fix in fixes.items() if fix["state"] == ACTIVE}
    return [
        {
            "name": fault.name,
            "effect": fault.effect,
            "ended_in": ".".join(map(str, fault.ended_in)) if fault.ended_in else None,
            "report": f"https://github.com/pytorch/pytorch/issues/{fault.report}",
        }
        for fault in FAULTS
        if fault.name in names and fault.fix not in active
    ]


def _faults_as_text(unrepaired: Sequence[Mapping[str, str | None]]) -> str:
    lines = [
        "Reported faults that this torch may have on this chip, and that mpsfix does not repair here.",
        "Each arises only in the case that it names, which few fine-tunes have:",
    ]
    for fault in unrepaired:
        end = f"torch {fault['ended_in']} fixes it" if fault["ended_in"] else "No release is known to fix it"
        lines.append(f"- {fault['effect']}. {end}. {fault['report']}")
    return "\n".join(lines)


def _refusal(variables: Mapping[str, str]) -> str | None:
    try:
        settings.load(variables, {}, FIX_NAMES)
        return "MPSFIX=0 turns mpsfix off. Unset it." if settings.switched_off(variables) else None
    except SettingError as error:
        return str(error)


def _starts_by_itself() -> bool:
    question = "import sys; sys.exit('mpsfix' not in sys.modules)"
    environment = {**os.environ, "MPSFIX": "1"}
    return subprocess.run([sys.executable, "-c", question], env=environment, capture_output=True).returncode == 0


def _installation_problems(findings: Mapping[str, Any], import_error: str | None) -> Iterator[str]:
    yield from libraries.problems(findings["versions"])
    if import_error and findings["versions"]["transformers"]:
        yield f"transformers' Trainer cannot be imported: {import_error}"
    if too_new := libraries.why_torch_is_too_new(findings["versions"]["torch"], system.macos_version()):
        yield too_new
    if findings["rosetta"]:
        yield "This Python is an Intel build running under Rosetta. Install an arm64 Python."
    if not findings["mps"]["works"] and findings["versions"]["torch"]:
        yield f"MPS cannot be used: {findings['mps']['detail']}."
    if not findings["startup"]:
        yield (
            "MPSFIX=1 has no effect, because Python does not run mpsfix_startup.pth. Reinstall mpsfix; on a Mac, "
            "first try `chflags -R nohidden` on the environment's folder. "
            "Unless mpsfix is an editable install, `import mpsfix` and `mpsfix run` still work."
        )


def _self_check_problems(checks: Mapping[str, Mapping[str, str | None]], error: str | None) -> Iterator[str]:
    report = "Please put this output in a bug report."
    if error:
        yield f"The self-checks ended early: {error}. {report}"
    for rewrite, faults in checks.items():
        if failed := [f"in {dtype}, {fault}" for dtype, fault in faults.items() if fault]:
            yield f"The self-check of {rewrite} fails, so mpsfix will not use it: {'; '.join(failed)}. {report}"


def _self_checks_as_text(checks: Mapping[str, Mapping[str, str]]) -> str:
    verdicts = [verdict for by_dtype in checks.values() for verdict in by_dtype.values()]
    return f"{verdicts.count(_PASSED)} of {len(verdicts)} pass" if verdicts else "not run"


def _variable_problems(variables: Mapping[str, str]) -> Iterator[str]:
    yield from settings.misspelt_variables(variables)
    for name, value in variables.items():
        said = f"{name}={value}"
        if name in _HARMFUL_WHEN_ON and value.strip().lower() not in ("", "0", "false", "no", "off"):
            yield f"{said} {_HARMFUL_WHEN_ON[name]}. Unset it unless you mean that."
        elif name == mps.FALLBACK and value.strip() != "1":
            yield f"{said} makes an operator that MPS lacks an error, or stops torch from loading. Use 1, or unset it."
        elif name in (mps.HIGH_WATERMARK, mps.LOW_WATERMARK) and not 0 < watermarks.parse_ratio(value) <= 2:
            yield (
                f"{said} is rejected by torch, or removes the memory limit so that the Mac swaps. Use a number above "
                "0 and up to 2, or unset it and use MPSFIX_MEMORY_LIMIT."
            )


def as_text(findings: Mapping[str, Any]) -> str:
    """Puts the machine and its problems first, and then the details for a bug report."""
    device, budget = findings["mps"], findings["budget"]
    this_machine = {
        "machine": f"{findings['chip']}, {sizes.describe(findings['ram'])} of RAM, {findings['system']}",
        "MPS": device["detail"] + (" (simulated device)" if device["simulated"] else ""),
        "memory budget": sizes.describe(budget) if budget else "none without MPS",
    }
    details = {
        **{name: version or "not installed" for name, version in findings["versions"].items()},
        "Rosetta": "yes" if findings["rosetta"] else "no",
        "self-checks": _self_checks_as_text(findings["self_checks"]),
        "MPSFIX=1": "works" if findings["startup"] else "does not work",
        **{name: repr(value) for name, value in findings["variables"].items()},
        **_fixes_by_state(findings["fixes"]),
    }
    width = max(map(len, this_machine | details))
    first, last = ("\n".join(f"{name:{width}}  {rows[name]}" for name in rows) for rows in (this_machine, details))
    problems = [textwrap.indent(problem, "- ") for problem in findings["problems"]]
    verdict = "\n".join(["Problems:", *problems]) if problems else "No problems found."
    unsupported = "".join(f"\n- {remark}" for remark in findings["unsupported"])
    remarks = [
        unsupported and f"Unsupported releases:{unsupported}",
        findings["faults"] and _faults_as_text(findings["faults"]),
    ]
    return "\n\n".join([first, verdict, *filter(None, remarks), last])


def _fixes_by_state(fixes: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Counts the fixes in each state, and names the skipped and failed ones. `--json` lists every fix."""
    states: dict[str, list[str]] = {}
    for name, fix in fixes.items():
        states.setdefault(fix["state"], []).append(name)
    counts = ", ".join(f"{len(names)} {state}" for state, names in states.items())
    counts = counts.replace(WAITING, f"{WAITING} for their library's import")
    named = {f"{state} fixes": ", ".join(states[state]) for state in (SKIPPED, FAILED) if state in states}
    return {"fixes": counts, **named} if fixes else {}
