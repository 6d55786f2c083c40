"""Drawn programs give stock's results in no more memory. PROGRAMS=2000 runs more than the usual sample."""

import os

import pytest

import mpsfix
from differential.compare import differences
from differential.other_models import OtherProgram
from differential.programs import Program

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 60))))
def test_a_drawn_program(seed):
    program = Program.draw(seed)
    assert not (found := differences(program)), f"{program}: {found}"


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 60)) // 2))
def test_a_drawn_program_of_another_model(seed):
    program = OtherProgram.draw(seed)
    assert not (found := differences(program)), f"{program}: {found}"


@pytest.mark.parametrize("caller", ["prepared", "accelerate", "lightning", "plain_trainer", "loop"])
def test_each_caller_of_another_model_gets_the_rewrites(caller):
    model = "diffusers" if caller == "loop" else "stages"
    assert differences(OtherProgram(model, "lora", caller, "float32", "2.16", 0, ())) == []
    used = {"loss": "losses_in_chunks", "fit": "layers_recomputed", "lean": "calls"}
    assert all(mpsfix.status()[fix].figures[name] for fix, name in used.items())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_checkpoints_are_skipped_in_spare_memory(tuning, dtype):
    assert differences(Program("llama", tuning, "plain_trainer", dtype, "2.16", 10, ("Checkpoints",), 35)) == []
    assert mpsfix.status()["checkpoint_skipping"].figures["layers_skipped"]


def test_every_rewrite_is_forced_on():
    program = Program("llama", "frozen layers", "plain_trainer", "float32", "2.16", 0, (), 35)
    assert differences(program) == []
    used = {
        "loss": ["losses_in_chunks"],
        "attention": ["calls_in_blocks"],
        "fit": ["layers_recomputed", "frozen_inputs_freed"],
        "padding": ["padded_positions"],
        "unpadding": ["positions_skipped"],
        "lean": ["calls"],
    }
    assert all(mpsfix.status()[fix].figures[name] for fix, names in used.items() for name in names)


@pytest.mark.parametrize("model", ["llama", "qwen3", "gemma3", "gpt2", "bert"])
def test_accumulated_batches_are_merged_where_memory_is_spare(model):
    assert differences(Program(model, "full", "plain_trainer", "float32", "2.16", 30, (), 35, accumulation=3)) == []
    assert mpsfix.status()["merging"].figures["merged_calls"]


@pytest.mark.parametrize("budget", [0, 30])
def test_a_hybrid_gets_its_rewrites(budget):
    assert differences(Program("qwen3.5", "lora", "plain_trainer", "float32", "2.16", budget, (), 35)) == []
    assert mpsfix.status()["scans"].figures["calls"] and mpsfix.status()["unpadding"].figures["positions_skipped"]
