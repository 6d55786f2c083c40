import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch

from mpsfix.cli import libraries
from mpsfix.device.faults import FAULTS
from mpsfix.features import self_checks
from mpsfix.fixes import FIX_NAMES
from support import ON_A_MAC, command


def test_a_healthy_machine_needs_nothing():
    findings = json.loads(command("doctor", "--json").stdout)
    assert findings["problems"] == []
    assert {fault["name"] for fault in findings["faults"]} <= {fault.name for fault in FAULTS if not fault.fix}
    assert (findings["mps"]["works"], findings["mps"]["simulated"], findings["startup"]) == (True, not ON_A_MAC, True)
    assert findings["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert findings["budget"] == int(0.9 * torch.mps.recommended_max_memory())
    assert list(findings["fixes"]) == list(FIX_NAMES)
    assert findings["fixes"]["governor"]["state"] == "active"
    assert list(findings["self_checks"]) == list(self_checks.REWRITES)
    assert {verdicts["float16"] for verdicts in findings["self_checks"].values()} == {"passed"}


@pytest.mark.simulated
def test_a_failed_self_check_needs_the_user_and_the_unrepaired_faults_follow():
    result = command("doctor", check=False, MPSSIM_WRONG="expm1", MPSSIM_TORCH="2.13")
    assert result.returncode == 1
    assert "36 of 39 pass" in result.stdout and re.search("memory budget +19.2 GiB", result.stdout)
    assert "The self-check of loss fails" in result.stdout.split("\n\n")[1]
    faults = result.stdout.split("\n\n")[2]
    assert re.search(r"conv2d .*torch 2\.14 fixes it.*/192212", faults)
    assert not re.search("Sampling|Causal|bmm|virtual", faults)  # repaired, of another release, or of another chip


def test_harmful_variables_are_named_and_the_user_is_not():
    harmful = {"PYTORCH_MPS_HIGH_WATERMARK_RATIO": "0.0", "MPSFIX_PAD": "sometimes", "MPSFIX_LIMIT": "8GB"}
    private = {"HOME": "/data/someone", "LOGNAME": "someone", "MPSFIX_SPILL_DIR": "/data/someone/someone-spill"}
    result = command("doctor", check=False, without_mps=True, **harmful, **private)
    needs = result.stdout.split("\n\n")[1]
    assert result.returncode == 1
    assert all(name in needs for name in harmful)
    assert "~/<user>-spill" in result.stdout
    assert "someone" not in result.stdout


@pytest.mark.simulated
def test_the_machine_and_its_problems_come_first():
    result = command("doctor", check=False, without_mps=True, MPSFIX_SKIP="loss")
    machine, problems, details = result.stdout.split("\n\n")
    assert result.returncode == 1
    assert machine.startswith("machine") and "of RAM" in machine
    assert problems.startswith("Problems:\n- MPS cannot be used")
    assert re.search(r"skipped fixes +loss\n", details) and "governor" not in details


@pytest.mark.parametrize("words", [["doctor"], ["patch", "list"]])
def test_a_reader_that_has_left_gives_no_traceback(words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = subprocess.run([sys.executable, "-m", "mpsfix", *words], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_release_that_is_not_supported_is_named():
    versions = dict.fromkeys(libraries.SUPPORTED) | {"torch": "2.0.1", "transformers": "6.0.0", "trl": "1.14.2"}
    assert [line.split()[:2] for line in libraries.problems(versions)] == [["torch", "2.0.1"], ["accelerate", "is"]]
    newer, older = libraries.remarks(versions)
    assert newer.startswith("transformers 6.0.0 is newer") and older.startswith("trl 1.14.2 is older")


def test_macos_14_needs_a_torch_before_2_15():
    cases = ("2.15.0", (14, 7)), ("2.14.1", (14, 7)), ("2.16.0", (15, 0)), ("2.16.0", None)
    assert [bool(libraries.why_torch_is_too_new(*case)) for case in cases] == [True, False, False, False]
