"""Each kind of install, in an environment of its own outside the checkout. The editable one is every other test."""

import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, run

UV = ROOT / ".venv/bin/uv"


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_variable_the_command_and_the_diffs_arrive(kind, tmp_path):
    source = tmp_path / "source"
    for name in ("mpsfix", "patches"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if kind == "wheel":
        run(UV, "build", source, "--out-dir", "dist")  # by way of the source distribution
        (what,) = Path("dist").glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
            run("git", "-C", source, *words.split())
        what = f"git+{source.as_uri()}"
    run(UV, "venv", "--python", sys.executable, "fresh")
    run(UV, "pip", "install", "--python", "fresh", what)
    shutil.rmtree(source)

    question = "import sys; print('mpsfix' in sys.modules)"
    answers = [run("fresh/bin/python", "-c", question, without_mps=True, MPSFIX=value).stdout for value in ("1", "")]
    assert answers == ["True\n", "False\n"]
    listed = run("fresh/bin/mpsfix", "patch", "list", without_mps=True).stdout
    assert all(diff.stem in listed for diff in (ROOT / "patches").glob("*.patch"))
    doctor = run("fresh/bin/mpsfix", "doctor", without_mps=True, check=False)
    assert doctor.returncode == 1
    assert "torch is not installed" in doctor.stdout
