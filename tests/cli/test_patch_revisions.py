"""Whoever applied a diff of an earlier release can check, upgrade and revert it."""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import mpssim
from checkouts import DIFFS, contents, copy_installed, patch, patch_in_process
from mpsfix.cli.diffs import catalog

# The start of each diff's SHA-256 in release 0.1.0.
RELEASED = {
    "accelerate-0.23.0-cache-release": "c1948e9e9ed6",
    "accelerate-float64-batches": "b4af33f629dc",
    "accelerate-free-memory-order": "97e5ae213a3e",
    "accelerate-retry-traceback": "676069f7d8e3",
    "torch-checkpoint-generator": "7ada0604c3a1",
    "transformers-4.30.2-device-dispatch": "77de5dc1dad9",
    "transformers-4.34.0-memory-tracker": "68d5f3e1abf5",
    "transformers-accelerate-use-cpu": "f1fd07637f1d",
    "transformers-checkpoint-generator": "c14b1440d3e1",
    "transformers-evaluation-cache-release": "25d1ae585a5a",
    "transformers-evaluation-concatenation": "0511e375d035",
    "transformers-memory-tracker": "3bebb1bfef05",
    "transformers-pad-to-multiple": "02b322692ad7",
    "transformers-pin-memory": "fa9b63a63fef",
}
OF_TRANSFORMERS = [name for name in RELEASED if DIFFS[name].base == "5.27.1"]


def released(name):
    revisions = (DIFFS[name].path, *DIFFS[name].earlier)
    (found,) = (path for path in revisions if hashlib.sha256(path.read_bytes()).hexdigest().startswith(RELEASED[name]))
    return found


def apply_released(*names):
    for name in names:
        git = ["git", "apply", "--exclude=tests/*", released(name)]
        subprocess.run(git, cwd="checkout", env={**os.environ, "GIT_DIR": os.devnull}, check=True)


def copy_context(name):
    """For a release that is not installed: files that hold just what the diff expects of them."""
    sections = re.split(r"^diff --git a/(\S+) .*\n", released(name).read_text(), flags=re.MULTILINE)
    for file, text in zip(sections[1::2], sections[2::2], strict=True):
        if not file.startswith("tests/"):
            path = Path("checkout", file)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(re.findall(r"^[- ](.*\n)", text[text.index("@@") :], re.MULTILINE)))
    next(Path("checkout").rglob(DIFFS[name].project)).joinpath("__init__.py").touch()
    Path("checkout/tests/trainer").mkdir(parents=True)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_diff_is_recognised_upgraded_and_reverted(name):
    diff = DIFFS[name]
    copy_context(name) if diff.needless_since or diff.project == "torch" else copy_installed(diff.project)
    before = contents()
    assert patch_in_process("apply", name) == f"{name}: applied\n"
    current = contents()
    patch_in_process("revert", name)

    apply_released(name)
    assert patch_in_process("revert", name) == f"{name}: reverted\n"
    assert contents() == before

    apply_released(name)
    was_revised = released(name) != diff.path
    assert patch_in_process("check", name).startswith(f"{name}: {'an earlier revision is ' * was_revised}applied")
    assert patch_in_process("apply", name) == f"{name}: {'upgraded' if was_revised else 'already applied'}\n"
    assert contents() == current


@pytest.mark.parametrize("beside_new_diffs", [False, True])
def test_the_whole_released_set_is_upgraded_and_reverted(beside_new_diffs):
    copy_installed("transformers")
    before = contents()
    patch_in_process("apply")
    current = contents()
    patch_in_process("revert")
    for action, expected in (("revert", before), ("apply", current)):
        apply_released(*OF_TRANSFORMERS)
        if beside_new_diffs:
            patch_in_process("apply", "transformers-worker-start-method", "transformers-ergo-rotary-angles")
        patch(action)
        assert contents() == expected


def test_an_upgrade_that_does_not_fit_changes_nothing_and_can_still_be_reverted():
    copy_installed("transformers")
    parser = Path("checkout/src/transformers/hf_argparser.py")  # which only the current revision changes
    parser.write_text(parser.read_text().replace("field.default is True", "field.default"))
    before = contents()
    apply_released(*OF_TRANSFORMERS)
    applied = contents()
    for action in ("check", "apply"):
        result = patch(action, check=False)
        assert result.returncode == 1
        assert f"{parser} does not match" in result.stdout + result.stderr
    assert contents() == applied
    assert patch("revert").stdout.count(": reverted") == len(OF_TRANSFORMERS)
    assert ": reverted" not in patch_in_process("revert")
    assert contents() == before


def test_every_earlier_revision_belongs_to_a_diff():
    folder = next(iter(DIFFS.values())).path.parent
    assert set(folder.glob("earlier/*")) == {path for diff in catalog.load() for path in diff.earlier}


def load_from_checkout(name):
    spec = importlib.util.spec_from_file_location(f"transformers.{name}", f"checkout/src/transformers/{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("release", "option"),
    [("2.12", "eval_accumulation_steps"), ("2.13", "batch_eval_metrics"), ("2.16", "eval_accumulation_steps")],
)
def test_the_evaluation_release_frees_buffers_and_compiles_no_more_than_stock(release, option, monkeypatch):
    class Model(torch.nn.Linear):
        def forward(self, x):
            torch.empty(2**26, dtype=torch.uint8, device=x.device)
            return {"logits": x @ self.weight}

    def evaluate():
        with monkeypatch.context() as context:
            utilities = load_from_checkout("trainer_pt_utils")
            # The simulated device imitates other releases, but torch's version stays.
            utilities.is_torch_greater_or_equal = lambda version: Version(release) >= Version(version)
            context.setitem(sys.modules, utilities.__name__, utilities)
            trainer = load_from_checkout("trainer").Trainer
        args = transformers.TrainingArguments(
            "out", per_device_eval_batch_size=2, dataloader_pin_memory=False, **{option: 1}
        )
        run = trainer(Model(4, 4), args, compute_metrics=lambda predictions, compute_result=True: {})
        mpssim.reset(release)
        run.evaluate([{"x": [1.0] * 4}] * 40)
        return mpssim.stats().compiles, mpssim.stats().reserved

    name = "transformers-evaluation-cache-release"
    copy_installed("transformers")
    stock_compiles, stock_reserved = evaluate()
    apply_released(name)
    earlier_compiles, _ = evaluate()
    patch_in_process("apply", name)
    compiles, reserved = evaluate()

    assert compiles == stock_compiles > 0
    assert reserved < 2**26 <= stock_reserved
    drops_graphs = Version(release) >= Version("2.13")
    assert earlier_compiles == stock_compiles * (20 if drops_graphs else 1)
