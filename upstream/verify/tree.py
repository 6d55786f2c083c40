"""A release unpacked into a git repository, where diffs go in and out and programs run against it."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from mpsfix.diffs.catalog import Diff
from upstream.verify import bases
from upstream.verify.bases import Base, output

_GIT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_IDENTITY = ("-c", "user.name=mpsfix", "-c", "user.email=mpsfix@example.invalid")


def files_of(diffs: Sequence[Diff]) -> list[str]:
    # Outside any repository, or git would leave out the files that are not below the current folder.
    counts = output("git", "apply", "--numstat", *(diff.path for diff in diffs), cwd=None, GIT_DIR=os.devnull)
    return sorted({line.split("\t")[-1] for line in counts.splitlines()})


class Tree:
    def __init__(self, base: Base, diffs: Sequence[Diff]) -> None:
        self.base = base
        self.folder = bases.CACHE / f"{base.project}-{base.version}"
        self._files = files_of(diffs)
        bases.unpack(base, self.folder)
        self._git("init")
        self._git("add", "--force", *(name for name in self._files if (self.folder / name).exists()))
        self._git("commit", "--allow-empty", "--message", str(base))
        self._git("tag", "base")

    def _git(self, *arguments: str | Path) -> None:
        output("git", *_IDENTITY, *arguments, cwd=self.folder, **_GIT)

    def apply_only(self, *diffs: Diff) -> None:
        self._git("reset", "--hard", "base")
        try:
            for diff in diffs:
                self._git("am", diff.path)
        except RuntimeError:
            self._git("am", "--abort")
            raise
        finally:  # Python's check of compiled files cannot tell two edits of one size within a second
            for file in (self.folder / name for name in self._files):
                for compiled in file.parent.glob(f"__pycache__/{file.stem}.*"):
                    compiled.unlink()

    def ruff(self, files: Sequence[str]) -> None:
        ruff = (bases.UV, "tool", "run", f"ruff@{self.base.ruff}")
        options = ("--no-cache", *(self.base.ruff_options or ["--config=pyproject.toml"]))
        output(*ruff, "check", *options, *files, cwd=self.folder)
        if not self.base.ruff.startswith("0.0."):  # which has no formatter
            output(*ruff, "format", "--check", *options, *files, cwd=self.folder)

    def run(self, *arguments: str | Path, with_mpsfix: bool = False) -> subprocess.CompletedProcess[str]:
        """Python, with this tree in place of the installed package."""
        with tempfile.TemporaryDirectory() as scratch:
            source = self._over_installed(Path(scratch)) if self.base.wheel else self.folder / "src"
            environment = {name: value for name, value in os.environ.items() if not name.startswith("MPSFIX")}
            environment |= {"MPSFIX": str(int(with_mpsfix)), "MPSFIX_STRICT": "1", "HF_HUB_OFFLINE": "1"}
            environment["PYTHONPATH"] = os.pathsep.join([str(source), *filter(None, [os.environ.get("PYTHONPATH")])])
            command = [self.base.python, *arguments]
            return subprocess.run(
                command, cwd=scratch, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )

    def _over_installed(self, scratch: Path) -> Path:
        """The wheel is for macOS, so its diffs run on the installed release: a twin of links, changed alike."""
        spec = importlib.util.find_spec(self.base.project)
        assert spec and spec.origin
        installed, twin = Path(spec.origin).parent, scratch / "twin"
        for name in self._files:
            folder = twin
            for part in Path(name).parts[:-1]:
                folder = folder / part
                if folder.is_symlink() or not folder.exists():
                    folder.unlink(missing_ok=True)
                    folder.mkdir(parents=True)
                    for entry in (installed.parent / folder.relative_to(twin)).iterdir():
                        if entry.name != "__pycache__":
                            (folder / entry.name).symlink_to(entry)
            (twin / name).unlink()
            shutil.copy(installed.parent / name, twin / name)
        change = output("git", "diff", "-U1", "base", cwd=self.folder, **_GIT)
        (scratch / "change").write_text(change)
        output("git", "apply", "--allow-empty", scratch / "change", cwd=twin, GIT_DIR=os.devnull)
        return twin

    def test_results(self, tests: Sequence[str], with_mpsfix: bool = False) -> dict[str, str]:
        """Each test's outcome: passed, failed or skipped."""
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch, "report.xml")
            options = ("-p", "no:cacheprovider", f"--junitxml={report}", f"--rootdir={self.folder}")
            own_settings = ("-c", self.folder / "pyproject.toml", f"--confcutdir={self.folder}")
            paths = (self.folder / test for test in tests)
            result = self.run("-m", "pytest", *options, *own_settings, *paths, with_mpsfix=with_mpsfix)
            if result.returncode not in (0, 1):
                raise RuntimeError(result.stdout)
            cases = list(ElementTree.parse(report).iter("testcase"))
        return {f"{case.get('classname')}.{case.get('name')}": _outcome(case) for case in cases}


def _outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
