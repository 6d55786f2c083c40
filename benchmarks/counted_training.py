"""A trial that also reports the simulated device's counters."""

import mpssim
from mpsfix.cli.bench import training

training.main(lambda: mpssim.stats()._asdict())
