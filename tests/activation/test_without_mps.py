import pytest

from support import ROOT, python

pytestmark = pytest.mark.simulated

RUN = f"""
    import os, sys, numpy, torch, transformers
    sys.path.insert(0, {str(ROOT / "tests")!r})
    import support
    rows = support.text_rows(range(5, 21))
    run = support.trainer(support.language_model(), rows, per_device_train_batch_size=2)
    run.train()
    print("@", support.weights(run.model).tolist(), run.predict(rows).predictions.sum())
    print("@", sorted(name for name in os.environ if name.startswith("PYTORCH")))
    libraries = [module for name, module in sys.modules.items() if name.startswith(("accelerate", "transformers"))]
    owners = [os, sys, torch.utils.checkpoint, *libraries]
    owners += [value for module in libraries for value in vars(module).values() if type(value) is type]
    def ours(value):
        file = value.__code__.co_filename if type(value) is type(ours) else ""
        return type(value).__module__.startswith("mpsfix") or f"{{os.sep}}mpsfix{{os.sep}}fixes" in file
    print("@", [name for owner in owners for name, value in list(vars(owner).items()) if ours(value)])
"""


def test_nothing_differs_from_stock():
    stock, ours = (python(RUN, without_mps=True, MPSFIX=value) for value in "01")
    results = [[line for line in result.stdout.splitlines() if line.startswith("@")] for result in (stock, ours)]
    assert results[0] == results[1]
    assert results[1][-1] == "@ []"
    assert "mpsfix:" not in ours.stderr


def test_forcing_mps_says_why_it_cannot():
    result = python(
        "import mpsfix, accelerate; accelerate.Accelerator()", without_mps=True, check=False, MPSFIX_DEVICE="mps"
    )
    assert "MPSFIX_DEVICE=mps cannot be met: this is Linux, and MPS needs a Mac" in result.stderr
