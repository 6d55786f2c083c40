import pytest

from support import ROOT, python

pytestmark = pytest.mark.simulated

RUN = f"""
    import os, sys, numpy, torch, transformers
    sys.path.insert(0, {str(ROOT / "tests")!r})
    import snapshot, support
    rows = support.text_rows(range(5, 21))
    run = support.trainer(support.language_model(), rows, per_device_train_batch_size=2)
    run.train()
    print("@", support.weights(run.model).tolist(), run.predict(rows).predictions.sum())
    print("@", sorted(name for name in os.environ if name.startswith("PYTORCH")))
    print("@", snapshot.made_by_mpsfix())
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
