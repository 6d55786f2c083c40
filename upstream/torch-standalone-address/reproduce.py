"""torchrun --standalone leaves its address to be looked up from the machine's name, which many Macs cannot resolve.

Fails with: the machine's name
"""

import unittest
from unittest import mock

from torch.distributed import run


class StandaloneTest(unittest.TestCase):
    def test_the_address_needs_no_lookup(self):
        with mock.patch.object(run, "elastic_launch") as launch:
            run.run(run.parse_args(["--standalone", "train.py"]))
        self.assertEqual(launch.call_args.kwargs["config"].local_addr, "127.0.0.1", "it takes the machine's name")


if __name__ == "__main__":
    unittest.main()
