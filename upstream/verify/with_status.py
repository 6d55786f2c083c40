"""Runs reproducers under mpsfix, then prints the state of the patch that matches each diff."""

import json
import runpy
import sys
import unittest

import mpsfix
from mpsfix.fixes import FIXES

suite = unittest.TestSuite()
for path in sys.argv[1:]:
    for value in runpy.run_path(path).values():
        if isinstance(value, type) and issubclass(value, unittest.TestCase):
            suite.addTests(unittest.defaultTestLoader.loadTestsFromTestCase(value))
result = unittest.TextTestRunner().run(suite)

status = mpsfix.status()
parts = [(fix, part) for fix in FIXES for part in fix.parts]
states = {
    diff: status[fix.name].parts.get(part.name, status[fix.name]).state for fix, part in parts for diff in part.diffs
}
print(f"\n{json.dumps(states)}")
sys.exit(not (result.wasSuccessful() and result.testsRun))
