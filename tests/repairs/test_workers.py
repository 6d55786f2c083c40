import multiprocessing
import os
import random
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from accelerate import Accelerator
from torch.utils import data
from torch.utils.data import DataLoader

import mpsfix
import support

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def as_on_macos():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def with_process(rows):
    return rows, os.getpid()


class HoldsModel:
    def __init__(self):
        self.model = torch.nn.Linear(1, 1).to("mps")

    def __call__(self, rows):
        return with_process(rows)


@pytest.mark.parametrize("generator", [lambda: None, lambda: torch.Generator().manual_seed(3)])
def test_a_local_collator_loads_the_rows_that_workers_would(as_on_macos, generator, said):
    def epochs(**options):
        torch.manual_seed(0)
        loader = DataLoader(range(8), 4, True, collate_fn=lambda rows: rows, generator=generator(), **options)
        return [list(loader), list(loader)]

    with pytest.raises(Exception, match="local object"):
        epochs(num_workers=1)
    expected = epochs()
    mpsfix.enable()
    assert epochs(num_workers=2, timeout=5, prefetch_factor=3) == epochs(num_workers=1) == expected
    assert len(said("main process")) == 1
    assert not multiprocessing.active_children()


def test_persistent_workers_on_a_stream_of_rows(as_on_macos):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    mpsfix.enable()
    loader = DataLoader(Stream(), 4, num_workers=1, persistent_workers=True)
    assert [batch.tolist() for _ in range(2) for batch in loader] == [[0, 1, 2, 3]] * 2
    assert [batch.tolist() for batch in Accelerator().prepare(loader)] == [[0, 1, 2, 3]]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_collator_that_holds_something_on_mps(method):
    mpsfix.enable()
    collator = HoldsModel()
    collator.class_weights = torch.ones(2, device="mps")
    ((rows, process),) = DataLoader([1], num_workers=1, collate_fn=collator, multiprocessing_context=method)
    assert rows == [1] and (process != os.getpid()) == (method == "fork")


def test_a_loader_that_needs_its_workers_keeps_its_error(as_on_macos, said):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(4))

    mpsfix.enable()
    for loader in (DataLoader(Stream(), num_workers=2), DataLoader([1], num_workers=1, worker_init_fn=lambda _: None)):
        with pytest.raises(Exception, match="local object"):
            iter(loader)
    assert said("would not call `worker_init_fn`") and said("IterableDataset")


def test_a_worker_init_fn_that_only_seeds_is_not_needed(as_on_macos):
    def seed_worker(_):
        random.seed(torch.initial_seed() % 2**32)

    mpsfix.enable()
    assert list(DataLoader([1], num_workers=1, worker_init_fn=seed_worker)) == [1]


def test_rows_in_a_tensor_on_mps_are_not_read_by_a_fork(said):
    mpsfix.enable()
    rows = data.Subset(data.TensorDataset(torch.arange(4, device="mps")), [1, 2])
    ((batch,),) = DataLoader(rows, 2, num_workers=1, multiprocessing_context="fork", timeout=20)
    assert batch.tolist() == [1, 2] and said("a forked process")


def test_a_collator_from_a_notebook(as_on_macos, monkeypatch, said):
    notebook = ModuleType("__main__")
    exec("def collate(rows): return rows", vars(notebook))
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    mpsfix.enable()
    assert list(DataLoader([1], num_workers=1, collate_fn=notebook.collate)) == [[1]]
    assert said("notebook")


@pytest.mark.every_stack
def test_trainer_with_one_worker(as_on_macos):
    def train():
        collator = {"data_collator": lambda rows: support.collate(rows)}
        rows = support.text_rows([4] * 8)
        support.trainer(support.language_model(), rows, with_trainer=collator, dataloader_num_workers=1).train()

    with pytest.raises(Exception, match="local object"):
        train()
    mpsfix.enable()
    train()


CPU_PROGRAM = """
import os, sys, torch, mpssim
from torch.utils.data import DataLoader
def collate(rows): return os.getpid()
def in_a_worker(method):
    return list(DataLoader([1], num_workers=1, collate_fn=collate, multiprocessing_context=method)) != [os.getpid()]
"""
WORK_ON_THE_CPU = """
torch.manual_seed(0), torch.cuda.manual_seed_all(0), torch.cuda.empty_cache(), torch.cuda.max_memory_allocated()
layer = torch.nn.Linear(1, 1).to("cuda" if torch.cuda.is_available() else "cpu", torch.float64)
torch.save(layer.state_dict(), "layer.pt"), torch.load("layer.pt"), layer.bias.detach().numpy()
try:
    torch.zeros("a mistake")
except TypeError:
    print(in_a_worker("fork"), in_a_worker("spawn"), mpssim.metal_started())
"""


@pytest.mark.simulated
def test_a_script_without_a_main_guard_runs_once_and_metal_is_not_started():
    Path("script.py").write_text(CPU_PROGRAM + WORK_ON_THE_CPU)
    result = support.run(sys.executable, "script.py", MPSFIX="1")
    assert result.stdout == "True False False\n"
    assert "Add `if __name__" in result.stderr


@pytest.mark.simulated
def test_workers_that_can_start_do():
    Path("script.py").write_text(CPU_PROGRAM + 'if __name__ == "__main__": print(in_a_worker("spawn"))')
    assert support.run(sys.executable, "script.py", MPSFIX="1").stdout == "True\n"


def test_shuffling_under_a_default_device():
    orders = [
        lambda: DataLoader(range(8), None, shuffle=True),
        lambda: DataLoader(range(8), None, shuffle=True, generator=torch.Generator().manual_seed(0)),
        lambda: data.WeightedRandomSampler([1.0] * 8, 8, replacement=False, generator=torch.Generator()),
        lambda: data.DistributedSampler(range(8), 1, 0),
        lambda: data.ConcatDataset(data.random_split(range(8), [5, 3])),
    ]
    with torch.device("mps"):
        for rows in orders:
            with pytest.raises((RuntimeError, TypeError), match=r"generator|float64"):
                list(rows())
        mpsfix.enable()
        assert [sorted(rows()) for rows in orders] == [list(range(8))] * len(orders)
        assert torch.randperm(3, generator=torch.Generator()).is_mps


@pytest.mark.every_stack
def test_trainer_under_a_default_device():
    mpsfix.enable()
    with torch.device("mps"):
        assert support.trainer().train().global_step == 2
