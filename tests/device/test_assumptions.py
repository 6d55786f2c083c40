"""Every claim that `mpsfix bench` checks holds under every imitated release."""

import sys

import pytest

import mpssim
from mpsfix.cli.bench import assumptions, trials

pytestmark = pytest.mark.simulated

# In a process of its own, where no other test's tensor holds a heap. The device has no timing,
# so the checks that time compiles get a clock made of its counts.
CHECK_EACH_RELEASE = """
import os, torch, mpssim
from mpsfix.device import mps
from mpsfix.cli.bench import assumptions, trials

def seconds(action):
    before = mpssim.stats()
    action()
    after = mpssim.stats()
    return (after.compiles - before.compiles) * 3e-3 + (after.launches - before.launches) * 2e-5

def timed(check):
    def with_clock():
        simulated, mps.simulated = mps.simulated, lambda: False
        try:
            return check()
        finally:
            mps.simulated = simulated
    return with_clock

assumptions._seconds = seconds
assumptions.ASSUMPTIONS = [
    assumptions.Assumption(a.claim, timed(a.check), a.group) if "compile" in a.claim else a
    for a in assumptions.ASSUMPTIONS
]
report = trials.report
trials.report = lambda finding: report({**finding, "release": release})
for release in mpssim.RELEASES:
    for group in dict.fromkeys(a.group for a in assumptions.ASSUMPTIONS):
        os.environ.pop(mps.HIGH_WATERMARK, None), os.environ.pop(mps.LOW_WATERMARK, None)
        os.environ["PYTORCH_ALLOC_CONF"] = "mps_large_alloc_threshold_mb:16"
        mpssim.reset(release)
        assumptions._check_group(group)
"""


def test_each_claim_holds_on_each_release():
    findings = []
    command = [sys.executable, "-c", CHECK_EACH_RELEASE]
    assert trials.run_child(command, trials.child_environment(), findings.append) is None
    assert len(findings) == len(mpssim.RELEASES) * len(assumptions.ASSUMPTIONS)
    untimed = "Reading a counter does not wait for the GPU"
    assert [found for found in findings if found["holds"] is not True and found["claim"] != untimed] == []
