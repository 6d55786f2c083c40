"""A program whose code could tell lazy logits from a plain tensor gets plain ones. Other programs keep the saving."""

import importlib
import runpy
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import mpsfix
import support
from loss.models import batch, compare, llama

HEADER = "import torch\nfrom torch import Tensor, nn\n"
#: Each defines `read`, which must treat the logits as it treats any tensor.
TELLING = {
    "is": "def read(x): return x / 2 if type(x) is torch.Tensor else x",
    "__class__": "def read(x): return x / 2 if x.__class__ == Tensor else x",
    "in two steps": "def read(x):\n kind = type(x)\n return x / 2 if kind in (list, Tensor) else x",
    "a table": "HANDLERS = {Tensor: torch.neg}\ndef read(x): return HANDLERS.get(type(x), torch.clone)(x)",
    "another name": "from torch import Tensor as Array\ndef read(x): return x / 2 if type(x) is Array else x",
    "the type's name": "def read(x): return x / 2 if type(x).__name__ == 'Tensor' else x",
    "another's type": "def read(x): return x / 2 if type(x) is type(torch.ones(1)) else x",
    "in a method": "class A:\n def f(self, x): return x * (type(x) is Tensor)\nread = A().f",
    "a table on an object": """
        class Reader:
            def __init__(self): self.kinds = (Tensor, list)
            def read(self, x): return x * (type(x) in self.kinds)
        read = Reader().read
    """,
    "as an argument": "def is_a(x, kind): return type(x) is kind\ndef read(x): return x * is_a(x, Tensor)",
    "a visitor": """
        def visit_Tensor(x): return x / 2
        def read(x): return globals().get("visit_" + type(x).__name__, torch.clone)(x)
    """,
    "_make_subclass": "class Own(Tensor): pass\ndef read(x): return Tensor._make_subclass(Own, x).as_subclass(Tensor)",
    "a global in one graph": """
        kept = []
        def read(x):
            kept[:] = [x]
            return torch.compile(lambda: kept[0] / 2, fullgraph=True, backend="eager")()
    """,
}
HARMLESS = """
    def initialize(module: nn.Module, scale: Tensor) -> Tensor:
        return type(module) == nn.Linear or module.__class__.__name__.startswith("Conv")

    def check(x):
        if not isinstance(x, Tensor):
            raise TypeError(f"not a Tensor: {type(x)}")
        print(type(x), x.type(torch.float32).device.type)

    def move(batch: dict[str, Tensor] | list[Tensor]):
        logging.info("%s", type(batch).__name__)
        return batch.to("mps") if isinstance(batch, (Tensor, str)) else type(batch)(map(move, batch))

    def describe(model, value):
        name, zeros = model.__class__.__name__, torch.Tensor([0])
        return torch.compile(model, fullgraph=False) if type(value) is str else dict(type="torch", name=name)

    class Options:
        def __eq__(self, other):
            return type(self) is type(other)
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    def load(source):
        Path("helpers.py").write_text(HEADER + textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module("helpers")

    monkeypatch.syspath_prepend(tmp_path)
    yield load
    getattr(sys.modules.pop("helpers"), "kept", []).clear()  # torch.compile keeps a module's globals alive


@pytest.mark.parametrize("case", TELLING)
def test_code_in_a_module_of_the_program(case, module):
    def program():
        with torch.no_grad():
            return [read(llama()(**batch()).logits)]

    read = module(TELLING[case]).read
    assert "losses_in_chunks" not in compare(program).figures
    assert "helpers.py:" in support.notes("loss")


def test_code_in_the_running_script(tmp_path):
    (script := tmp_path / "train.py").write_text(f"{HEADER}logits = call()\nis_plain = type(logits) is Tensor\n")
    mpsfix.enable()
    assert runpy.run_path(str(script), {"call": lambda: llama()(**batch()).logits})["is_plain"]


def test_a_module_that_is_imported_after_the_call(module, tmp_path):
    Path("helpers.py").write_text(HEADER + TELLING["is"])
    (script := tmp_path / "train.py").write_text("logits = call()\nfrom helpers import read\nhalf = read(logits)\n")
    importlib.invalidate_caches()
    compare(lambda: [runpy.run_path(str(script), {"call": lambda: llama()(**batch()).logits})["half"]])


@pytest.mark.parametrize(
    ("helpers", "test"),
    [
        ("KINDS = (Tensor, list)", "type(call()) in KINDS"),
        ("def is_a(x, kind): return type(x) is kind", "is_a(call(), Tensor)"),
    ],
)
def test_a_type_test_that_is_spread_over_two_files(helpers, test, module, tmp_path):
    module(helpers)
    (script := tmp_path / "train.py").write_text(f"from helpers import *\nis_plain = {test}\n")
    mpsfix.enable()
    assert runpy.run_path(str(script), {"call": lambda: llama()(**batch()).logits})["is_plain"]


def test_code_without_a_source(tmp_path):
    mpsfix.enable()
    names = {"call": lambda: llama()(**batch()).logits}
    exec(compile(f"{HEADER}is_plain = type(call()) is Tensor", str(tmp_path / "absent.py"), "exec"), names)
    assert names["is_plain"]


def test_an_installed_package_counts_if_the_program_names_it(module, tmp_path_factory, monkeypatch):
    (folder := tmp_path_factory.mktemp("site-packages")).joinpath("metrics_kit.py").write_text(HEADER + TELLING["is"])
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "metrics_kit", importlib.import_module("metrics_kit"))
    mpsfix.enable()
    assert type(llama()(**batch()).logits) is not torch.Tensor
    module("from metrics_kit import read")
    assert type(llama()(**batch()).logits) is torch.Tensor
    del sys.modules["metrics_kit"]


@pytest.mark.usefixtures("leanest_loss")
def test_other_uses_of_type_keep_the_saving(module):
    module(HARMLESS)
    compare(lambda: [llama()(**batch()).loss]).assert_lean()


def test_trainer_keeps_the_saving_since_it_drops_the_logits(module):
    module(TELLING["is"])
    mpsfix.enable()
    support.trainer(llama(), support.text_rows([48] * 8), max_steps=1).train()
    assert mpsfix.status()["loss"].figures["losses_in_chunks"] == 1


def test_a_later_cell_of_a_notebook():
    support.python("""
        from IPython.core.interactiveshell import InteractiveShell

        for cell in (
            "import mpsfix, torch; from loss.models import batch, llama",
            "outputs = llama(vocab_size=32000)(**batch())",
            "import types; record = types.SimpleNamespace(scores=outputs.logits[:, 1:])",
            "assert mpsfix.status()['loss'].figures['losses_in_chunks'] == 1",
            "assert type(outputs.logits) is type(record.scores) is torch.Tensor",
        ):
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """)


def test_at_pythons_own_prompt(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    mpsfix.enable()
    assert type(llama()(**batch()).logits) is torch.Tensor and "prompt" in support.notes("loss")
