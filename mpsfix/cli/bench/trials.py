"""The ways of running a workload, and how each is started in a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

#: This variable tells a child the file descriptor of the pipe to its parent.
_PIPE_VARIABLE = "PIPE_TO_MPSFIX"
StepFigures = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    label: str
    with_mpsfix: bool = False
    on_cpu: bool = False
    empty_cache_steps: int | None = None
    multiple_of: int = 1
    workload: str = "stories"
    #: This names one of `jobs.JOBS`, which then takes the workload's place.
    job: str | None = None
    steps: int = 200
    seed: int = 0
    seconds: float | None = None
    #: The run takes this many steps, however long they last.
    fewest_steps: int = 1
    #: Whether the run stops before the machine swaps.
    guarded: bool = False
    checkpointing: bool = False
    #: These are the values of MPSFIX_SKIP and MPSFIX_MEMORY_LIMIT.
    skip: str = ""
    memory_limit: str = ""


STOCK = Trial("stock")
WORKAROUNDS = (
    Trial("empty the cache every 10 steps", empty_cache_steps=10),
    Trial("empty the cache every step", empty_cache_steps=1),
    Trial("pad to multiples of 64", multiple_of=64),
    Trial("pad to 64 and empty every step", multiple_of=64, empty_cache_steps=1),
)
MPSFIX = Trial("mpsfix", with_mpsfix=True)
CHECKPOINTING = Trial("checkpoint every layer", checkpointing=True)
WITHOUT_ONE_REWRITE = tuple(
    Trial(f"mpsfix without {name}", with_mpsfix=True, skip=name)
    for name in ("padding", "unpadding", "lean", "loss", "attention", "fit")
)
#: This limit is too low for these workloads, so `fit` has to recompute.
WITHIN_A_LIMIT = Trial("mpsfix within 1 GB", with_mpsfix=True, memory_limit="1GB")
LORA_WORKLOADS = ("lora", "tuning")
CPU = Trial("CPU", on_cpu=True)


def ways_to_run(workload: str) -> tuple[Trial, ...]:
    """Live tensors fill the memory in a LoRA, and the cache in the others, so their workarounds differ."""
    if workload in LORA_WORKLOADS:
        return STOCK, CHECKPOINTING, MPSFIX, *WITHOUT_ONE_REWRITE, WITHIN_A_LIMIT, CPU
    return STOCK, *WORKAROUNDS, MPSFIX, *WITHOUT_ONE_REWRITE, CPU


@dataclass
class TrialResult:
    steps: list[StepFigures] = dataclasses.field(default_factory=list)
    #: Why it ended before its last step.
    stopped: str | None = None
    failed: bool = False


def report(message: Mapping[str, Any]) -> None:
    """Sends a message from a child to the `on_report` of its parent."""
    with Connection(os.dup(int(os.environ[_PIPE_VARIABLE]))) as pipe:
        pipe.send(dict(message))


def child_environment(with_mpsfix: bool = False) -> dict[str, str]:
    """Returns this process's variables without the user's settings, which would change the stock run."""
    ours = ("MPSFIX", "PYTORCH_MPS_", "ACCELERATE_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return {**kept, "MPSFIX": str(int(with_mpsfix)), "HF_HUB_OFFLINE": "1"}


def run_child(
    command: Sequence[str], environment: Mapping[str, str], on_report: Callable[[dict[str, Any]], object]
) -> str | None:
    """Returns the reason if the child fails."""
    receiver, sender = Pipe(duplex=False)
    variables, passed = {**environment, _PIPE_VARIABLE: str(sender.fileno())}, [sender.fileno()]
    with (
        receiver,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=errors, pass_fds=passed) as child,
    ):
        sender.close()
        try:
            with contextlib.suppress(EOFError):
                while True:
                    on_report(receiver.recv())
        except BaseException:
            child.kill()
            raise
        if child.wait() == 0:
            return None
        errors.seek(0)
        lines = [line for line in errors.read().splitlines() if "Error" in line.partition(":")[0]]
        return lines[-1].strip() if lines else f"exit status {child.returncode}"


def run(
    trial: Trial,
    on_step: Callable[[], object] = lambda: None,
    program: Sequence[str] = ("-m", "mpsfix.cli.bench.training"),
    variables: Mapping[str, str] | None = None,
) -> TrialResult:
    outcome = TrialResult()

    def on_report(message: dict[str, Any]) -> None:
        if "stopped" in message:
            outcome.stopped = message["stopped"]
        else:
            outcome.steps.append(message)
            on_step()

    command = [sys.executable, *program, json.dumps(dataclasses.asdict(trial))]
    settings = {"MPSFIX_SKIP": trial.skip, "MPSFIX_MEMORY_LIMIT": trial.memory_limit}
    environment = child_environment(trial.with_mpsfix) | {name: value for name, value in settings.items() if value}
    if failure := run_child(command, {**environment, **(variables or {})}, on_report):
        outcome.stopped, outcome.failed = failure, True
    return outcome


def loss_difference(outcome: TrialResult, reference: TrialResult) -> float | None:
    """Returns the largest difference of the losses, over the steps that both ran."""
    pairs = zip(outcome.steps, reference.steps, strict=False)
    return max((abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs), default=None)


def time_ratio(outcome: TrialResult, reference: TrialResult, warm_up: int = 1) -> float | None:
    """Compares the steps that both ran, since batches differ in length. The first are left out, as they start up."""
    pairs = list(zip(outcome.steps, reference.steps, strict=False))[warm_up:]
    ours, theirs = (math.fsum(pair[side]["seconds"] for pair in pairs) for side in (0, 1))
    return ours / theirs if pairs else None
