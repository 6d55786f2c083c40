"""A trial that also reports the simulated device's counters, for each allocator."""

import mpssim
from mpsfix.bench import training

training.main(lambda: {allocator: mpssim.stats(allocator)._asdict() for allocator in mpssim.ALLOCATORS})
