"""The rules that the simulated device cannot reach: it has no memory outside the driver, and no memory pressure."""

import itertools
from dataclasses import dataclass, field

from mpsfix.device import releases
from mpsfix.repairs.release_policy import ReleasePolicy

GIB = 2**30


@dataclass
class Machine:
    cache: int = 2 * GIB
    graphs: int = 0
    can_drop_graphs: bool = True
    pressure: bool = False
    releases: list = field(default_factory=list)

    def live_bytes(self):
        return GIB

    def driver_bytes(self):
        return GIB + self.cache

    def release(self):
        return releases.named("2.13" if self.can_drop_graphs else "2.12")

    def release_buffers(self):
        self.releases.append("buffers")

    def release_everything(self):
        self.releases.append("graphs")
        self.graphs = 0

    def ram_bytes(self):
        return 16 * GIB

    def footprint_bytes(self):
        return self.driver_bytes() + self.graphs

    def short_of_memory(self):
        return self.pressure


def releases_of(machine, each_step=lambda step: None, lengths=range(10, 50)):
    policy = ReleasePolicy(machine, machine)
    for step, length in zip(range(400), itertools.cycle(lengths)):
        policy.before_call({"input_ids": (4, length)})
        each_step(step)
    return machine.releases


def compiling(machine):
    return lambda step: setattr(machine, "graphs", machine.graphs + GIB // 100)


def test_a_steady_cache_is_left_alone():
    assert releases_of(Machine()) == []


def test_graphs_go_when_the_footprint_grows_and_the_driver_does_not():
    machine = Machine()
    assert releases_of(machine, compiling(machine)) == ["graphs"] * 3


def test_a_torch_that_cannot_drop_graphs_is_not_asked_to():
    machine = Machine(can_drop_graphs=False)
    assert releases_of(machine, compiling(machine)) == []


def test_a_release_that_gains_nothing_is_not_repeated():
    machine = Machine()
    assert releases_of(machine, lambda step: step == 50 and setattr(machine, "cache", 5 * GIB)) == ["buffers"]


def test_pressure_that_no_release_cures_is_answered_ever_more_rarely():
    assert 1 <= len(releases_of(Machine(pressure=True))) <= 4


def test_fixed_shapes_never_release():
    machine = Machine(pressure=True)
    assert releases_of(machine, compiling(machine), lengths=[32]) == []
