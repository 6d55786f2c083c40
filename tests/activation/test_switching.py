import copy
import inspect
import os
import pickle
import sys

import accelerate
import pytest
import torch
import transformers
from transformers import Trainer

import mpsfix
import support

pytestmark = pytest.mark.every_stack


def everything_patchable():
    prefixes = ("accelerate", "transformers", "peft", "torch.utils.checkpoint", "torch.mps", "torch.autograd")
    modules = [module for name, module in sys.modules.items() if name.startswith(prefixes)]
    classes = [value for module in modules for value in vars(module).values() if type(value) is type]
    found = {(id(owner), name): value for owner in (*modules, *classes) for name, value in vars(owner).items()}
    cached = {key: value for key, value in found.items() if type(value).__name__ == "cached_property"}
    found |= {(key, "func"): value.func for key, value in cached.items() if hasattr(value, "func")}
    return found | {"putenv": os.putenv, "excepthook": sys.excepthook}


def changed_since(before):
    now = everything_patchable()
    changed = [key for key in now.keys() | before.keys() if now.get(key) is not before.get(key)]
    return [key for key in changed if key[1] != "next_id"]  # torch's count of hooks ever registered


def test_disable_restores_every_original(tmp_path):
    mpsfix.configure(timeline=tmp_path / "run.jsonl", log_memory=True, memory_limit="4GB")
    mpsfix.enable()  # whatever this imports for the first time must not count as a change
    mpsfix.disable()
    before, variables = everything_patchable(), dict(os.environ)
    mpsfix.enable()
    assert len(changed_since(before)) > 30
    mpsfix.disable()
    assert changed_since(before) == []
    assert dict(os.environ) == variables


def test_enabling_twice_wraps_once():
    mpsfix.enable()
    before = everything_patchable()
    mpsfix.enable()
    assert changed_since(before) == []


def test_a_name_taken_while_enabled_is_stock_after_disable():
    mpsfix.enable()
    from accelerate.utils import send_to_device

    mpsfix.disable()
    with pytest.raises(TypeError, match="float64"):
        send_to_device(torch.ones(1, dtype=torch.float64), "mps")


def test_a_refused_setting_changes_nothing():
    mpsfix.enable()
    mpsfix.configure(skip="padding")
    with pytest.raises(mpsfix.MpsfixError, match="MPSFIX_DEVICE"):
        mpsfix.configure(skip=None, device="cuda")
    assert mpsfix.status()["padding"].state == "skipped"
    mpsfix.configure(skip=None)
    assert mpsfix.status()["padding"].state == "active"


def test_status_prints_as_a_table():
    mpsfix.enable()
    mpsfix.configure(skip="growth")
    rows = [line.split(maxsplit=2) for line in str(mpsfix.status()).splitlines()]
    assert rows[0] == ["fix", "state", "why"]
    assert ["growth", "skipped", "named in MPSFIX_SKIP"] in rows


def test_patched_things_pickle_copy_and_keep_their_signatures():
    def patched():
        return Trainer.train, accelerate.utils.send_to_device, accelerate.utils.memory.should_reduce_batch_size

    stock = [inspect.signature(function) for function in patched()]
    mpsfix.enable()
    assert [inspect.signature(function) for function in patched()] == stock
    for function in patched():
        assert pickle.loads(pickle.dumps(function)) == copy.deepcopy(function) == function
    batch = transformers.BatchEncoding({"a": torch.ones(1, dtype=torch.float64)})
    assert pickle.loads(pickle.dumps(batch.to))("mps")["a"].dtype == torch.float32
    model = support.classifier().to("mps").eval()
    ids = support.tokens(1, 5).to("mps")
    assert torch.equal(model(ids).logits, copy.deepcopy(model)(ids).logits)


def test_compiled_code_can_call_a_patched_function():
    def step(batch):
        return accelerate.utils.send_to_device(batch, "mps")["x"] + 1

    def compiled():
        torch._dynamo.reset()
        return torch.compile(step, backend="eager", fullgraph=support.ACCELERATE >= (1,))({"x": torch.ones(1)}).item()

    assert support.stock_and_fixed(compiled) == (2, 2)
